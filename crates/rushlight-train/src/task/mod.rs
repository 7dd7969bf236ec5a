//! Pairs a model with data. The trainer and the evaluation see every task alike: as a [`Model`]
//! and its [`Examples`].

mod batch;
mod chats;
mod images;
mod model;
mod reader;
mod recipe;
mod split;
mod texts;
mod windows;

use rushlight::{DType, Device, Result};
use rushlight_models::{ModelConfig, ModelFiles};

pub(crate) use self::batch::{Batch, Content, Examples, StepInput, Work};
pub(crate) use self::model::{Model, Network};
use self::reader::Data;
pub(crate) use self::reader::{Preprocessor, Reader, Role};
pub(crate) use self::recipe::{
    Recipe, check_fp8, check_rows, check_shape, dtype_or_default, for_training,
};
pub(crate) use self::split::held_out;
use crate::errors::invalid;
use crate::{EvalSettings, Event, TrainSettings, Validation};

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
        let mut reader = Reader::new(files, &settings.reading, settings.batch, settings.seq)?;
        let data = reader.read(&settings.data, Role::Training, on_event)?;
        let is_chats = matches!(data, Data::Chats(_));
        let (training, validation) = match &settings.validation {
            Validation::Data(path) => {
                (data.whole(), Some(reader.read(path, Role::Evaluation, on_event)?.whole()))
            }
            Validation::Fraction(fraction) => split::split(data, Some(*fraction), &settings.data)?,
            Validation::Auto => split::split(data, None, &settings.data)?,
        };
        let recipe = Recipe::new(settings, &reader, training.count());

        let mut config =
            for_training(reader.config, settings.lora.as_ref(), settings.recompute, dtype);
        if let Some(probability) = settings.dropout {
            config = config.dropout(probability);
        }
        device.seed(settings.seed);
        let weights = (!settings.from_scratch).then_some(files);
        let mut model = Model::new(&config, weights, device)?;
        model.preprocessor = Some(reader.preprocessor);
        if settings.lora.is_some() {
            model.keep_adapter_apart()?;
        }
        if is_chats {
            model.learn_chats(validation.as_ref().unwrap_or(&training).content(0));
        }
        Ok(Self { model, training, validation, recipe, dtype })
    }
}

/// A model to evaluate or to predict with, and its data.
pub(crate) struct Test {
    pub model: Model,
    pub examples: Box<dyn Examples>,
    /// Rows in one forward pass.
    pub batch: usize,
    pub dtype: DType,
}

impl Test {
    pub fn load(
        role: Role,
        files: &ModelFiles,
        settings: &EvalSettings,
        device: &Device,
        on_event: &mut dyn FnMut(Event<'_>),
    ) -> Result<Self> {
        let mut reader = Reader::new(files, &settings.reading, settings.batch, settings.seq)?;
        check_is_trained(&reader.config, role)?;
        let examples = reader.read(&settings.data, role, on_event)?.whole();
        let dtype = dtype_or_default(settings.dtype, device);
        let model = Model::new(&reader.config.weights_dtype(dtype), Some(files), device)?;
        Ok(Self { model, examples, batch: reader.batch, dtype })
    }
}

fn check_is_trained(config: &ModelConfig, role: Role) -> Result<()> {
    match (recipe::is_classifier(config), config.label_names()) {
        (true, []) => Err(invalid(
            "the model has no labels yet; train it on labelled data, and give the run's model/ folder",
        )),
        (false, _) if role == Role::Prediction => {
            Err(invalid("the model writes text and has no labels to predict; use generate"))
        }
        _ => Ok(()),
    }
}
