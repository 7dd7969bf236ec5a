//! A model's loss on text.

use std::path::PathBuf;

use rushlight::{DType, Device, Result};
use rushlight_models::{CausalLm, ModelConfig, ModelFiles, Tokenizer};

use crate::Event;
use crate::errors::invalid;
use crate::step::{InFlight, summed_loss};
use crate::windows::{BatchShape, DEFAULT_SEQ, Windows};

/// The settings of [`evaluate`]. Start from [`EvalSettings::new`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EvalSettings {
    /// A text file, or a folder of them.
    pub data: PathBuf,
    /// Rows in one forward pass, which does not change the result. 8 by default.
    pub batch: usize,
    /// Tokens in a row, with the same default as in training.
    pub seq: Option<usize>,
    /// The type to compute in. By default, the one that the device prefers.
    pub dtype: Option<DType>,
}

impl EvalSettings {
    /// The default settings for evaluating on `data`.
    pub fn new(data: impl Into<PathBuf>) -> Self {
        Self { data: data.into(), batch: 8, seq: None, dtype: None }
    }
}

/// How well a model predicts a text.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Evaluation {
    /// The mean cross-entropy of a token, in nats.
    pub loss: f64,
    /// How many tokens were predicted.
    pub tokens: usize,
}

impl Evaluation {
    /// The exponential of the loss.
    pub fn perplexity(&self) -> f64 {
        self.loss.exp()
    }
}

/// Loads a model and scores every token of the data but the first.
pub fn evaluate(
    model: &ModelFiles,
    settings: &EvalSettings,
    device: &Device,
    mut on_event: impl FnMut(Event<'_>),
) -> Result<Evaluation> {
    let config = ModelConfig::load(model)?;
    let shape = BatchShape::new(settings.batch, settings.seq, DEFAULT_SEQ, &config)?;
    let windows = Windows::read(&settings.data, &Tokenizer::load(model)?, &config, shape)?;
    let dtype = settings.dtype.unwrap_or_else(|| device.info().preferred_dtype());
    let loss = mean_loss(&CausalLm::load(&config, model, device)?, &windows, dtype, &mut on_event)?;
    if !loss.is_finite() {
        return Err(invalid(
            "the loss is not finite; the model's weights are damaged, or its training diverged",
        ));
    }
    Ok(Evaluation { loss, tokens: windows.scored() })
}

pub(crate) fn mean_loss(
    model: &CausalLm,
    windows: &Windows,
    dtype: DType,
    on_event: &mut dyn FnMut(Event<'_>),
) -> Result<f64> {
    let all: Vec<_> = (0..windows.count()).collect();
    let batches = windows.batches(&all, model.device());
    let total = batches.len();
    let mut in_flight = InFlight::new();
    let mut sum = 0.0;
    for (batch, number) in batches.zip(1..) {
        let loss = model.device().step(|| model.inference(dtype, || summed_loss(model, batch)))?;
        in_flight.push(loss.read()?, number);
        while let Some((loss, done)) = in_flight.pop(number == total) {
            sum += f64::from(loss.item::<f32>()?);
            on_event(Event::Evaluating { done, total });
        }
    }
    Ok(sum / windows.scored() as f64)
}
