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
use rushlight_models::{ModelConfig, ModelFiles};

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

/// The data of a run, and the config of its model.
pub(crate) struct Setup {
    pub config: ModelConfig,
    pub preprocessor: Preprocessor,
    pub training: Box<dyn Examples>,
    pub validation: Option<Box<dyn Examples>>,
    pub recipe: Recipe,
    pub dtype: DType,
    /// If the model learns answers: whether they are in a chat template.
    pub is_templated: Option<bool>,
}

impl Setup {
    /// It reads no weights.
    pub fn read(
        files: &ModelFiles,
        settings: &TrainSettings,
        device: &Device,
        on_event: &mut dyn FnMut(Event<'_>),
    ) -> Result<Self> {
        check_fp8(settings.fp8, dtype_or_default(settings.dtype, device), device)?;
        let mut reader = Reader::for_run(files, settings)?;
        let split = Split::read(&mut reader, settings, on_event)?;
        Ok(Self::of(reader, split, settings, device))
    }

    pub fn of(reader: Reader<'_>, split: Split, settings: &TrainSettings, device: &Device) -> Self {
        let Split { training, validation, is_chats } = split;
        let dtype = dtype_or_default(settings.dtype, device);
        let recipe = Recipe::new(settings, &reader, training.count());
        let mut config = for_training(reader.config, settings.lora.as_ref(), dtype);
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
        let (preprocessor, is_templated) =
            (reader.preprocessor, is_chats.then_some(reader.is_templated));
        Self { config, preprocessor, training, validation, recipe, dtype, is_templated }
    }
}

/// Each id of each row, and whether it is scored.
fn tokens(examples: &dyn Examples) -> impl Iterator<Item = (u32, bool)> {
    (0..examples.count()).flat_map(|row| match examples.content(row) {
        Content::Tokens(tokens) => tokens,
        Content::Image(_) => Vec::new(),
    })
}
