//! A trained model, and the data to try it on.

use rushlight::{DType, Device, Result};
use rushlight_models::{ModelConfig, ModelFiles};

use super::{Examples, Model, Reader, Role, dtype_or_default, recipe};
use crate::data::Sets;
use crate::errors::invalid;
use crate::{EvalSettings, Event};

/// A model to evaluate or to predict with, and its data.
pub(crate) struct Test {
    pub model: Model,
    pub examples: Box<dyn Examples>,
    /// The rows whose tokens bound a pass.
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
        let mut data = reader.list(&settings.data)?;
        if role == Role::Evaluation {
            let sets = Sets::of(&data, reader.is_classifier()).for_evaluation(data);
            if !sets.test.entries.is_empty() {
                on_event(Event::Remark {
                    path: &settings.data,
                    remark: &sets.describe("evaluating on"),
                });
            }
            data = sets.validation;
        }
        let examples = reader.read(&data, role, on_event)?.whole();
        let dtype = dtype_or_default(settings.dtype, device);
        let config = reader.config.weights_dtype(dtype).four_bits(settings.four_bits);
        let model = Model::new(&config, Some(files), device)?;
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
