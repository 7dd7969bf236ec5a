//! Pairs a model with data. The trainer and the evaluation see every task alike: as a [`Model`]
//! and its [`Examples`].

mod batch;
mod chats;
mod groups;
mod images;
mod model;
mod packer;
mod pass_sizes;
mod reader;
mod recipe;
mod split;
mod test;
mod texts;
mod windows;

use rushlight::{DType, Device, Result};
use rushlight_models::ModelFiles;

pub(crate) use self::batch::{Batch, Content, Examples, StepInput, Work};
pub(crate) use self::model::{Model, Network};
pub(crate) use self::packer::{Bounds, Packer, PassRows, inference_groups};
pub(crate) use self::reader::{Preprocessor, Reader, Role};
pub(crate) use self::recipe::{
    Recipe, check_fp8, check_rows, check_shape, check_trainable, dtype_or_default, for_training,
};
pub(crate) use self::split::{Split, Unsplit};
pub(crate) use self::test::Test;
use crate::{Event, TrainSettings};

/// A model to train, and its data.
pub(crate) struct Setup {
    pub model: Model,
    pub training: Box<dyn Examples>,
    pub validation: Option<Box<dyn Examples>>,
    pub recipe: Recipe,
    pub dtype: DType,
}

impl Setup {
    /// Reads the data before the weights, and seeds the device before it draws any.
    pub fn load(
        files: &ModelFiles,
        settings: &TrainSettings,
        device: &Device,
        on_event: &mut dyn FnMut(Event<'_>),
    ) -> Result<Self> {
        let dtype = dtype_or_default(settings.dtype, device);
        check_fp8(settings.fp8, dtype, device)?;
        let mut reader = Reader::for_run(files, settings)?;
        let Split { training, validation, is_chats } =
            Split::read(&mut reader, settings, on_event)?;
        let recipe = Recipe::new(settings, &reader, training.count());

        let mut config =
            for_training(reader.config, settings.lora.as_ref(), settings.recompute, dtype);
        if let Some(probability) = settings.dropout {
            config = config.dropout(probability);
        }
        // A run of version 1 began without such rows, so its checkpoints have none.
        if let Some(tokenizer) = reader.preprocessor.tokenizer()
            && settings.lora.is_some()
            && !recipe::is_classifier(&config)
            && !settings.reading.is_version_1
        {
            config = config.learn_tokens(tokenizer, tokens(&*training));
        }
        device.seed(settings.seed);
        let weights = (!settings.from_scratch).then_some(files);
        let mut model = Model::new(&config, weights, device)?;
        model.preprocessor = Some(reader.preprocessor);
        if settings.lora.is_some() {
            model.keep_adapter_apart()?;
        }
        if is_chats {
            let example = validation.as_ref().unwrap_or(&training).content(0);
            model.learn_answers(example, reader.is_templated);
        }
        Ok(Self { model, training, validation, recipe, dtype })
    }
}

/// Each id of each row, and whether it is scored.
fn tokens(examples: &dyn Examples) -> impl Iterator<Item = (u32, bool)> {
    (0..examples.count()).flat_map(|row| match examples.content(row) {
        Content::Tokens(tokens) => tokens,
        Content::Image(_) => Vec::new(),
    })
}
