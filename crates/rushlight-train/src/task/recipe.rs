//! The settings whose defaults depend on the task.

use rushlight::nn::Lora;
use rushlight::{DType, Device, Error, ErrorKind, Result};
use rushlight_models::{ModelConfig, ModelKind};

use super::Reader;
use crate::errors::{invalid, require_positive};
use crate::{Length, TrainSettings};

/// Long enough for a few paragraphs, and short enough for quick steps on a CPU.
pub(super) const WINDOW_SEQ: usize = 256;
/// Past this, even the ids would strain the host before the device could refuse their logits.
const MOST_TOKENS_IN_A_BATCH: usize = 1 << 26;
/// A new head needs some hundred steps, however few its examples are.
const CLASSIFIER_STEPS: usize = 200;
const CLASSIFIER_EPOCHS: (usize, usize) = (3, 20);

/// A run's settings with the defaults filled in.
pub(crate) struct Recipe {
    /// The rows whose tokens bound a pass.
    pub batch: usize,
    /// Rows in one step.
    pub rows: usize,
    /// The most tokens in a row. Images have none.
    pub seq: Option<usize>,
    pub lr: f64,
    pub length: Length,
}

impl Recipe {
    /// For training on `count` rows that `reader` has read.
    pub fn new(settings: &TrainSettings, reader: &Reader<'_>, count: usize) -> Self {
        let Reader { config, batch, seq, .. } = reader;
        let rows = batch.saturating_mul(settings.accumulate);
        let mut epochs = 1;
        if is_classifier(config) {
            let (least, most) = CLASSIFIER_EPOCHS;
            epochs = CLASSIFIER_STEPS.div_ceil(count.div_ceil(rows)).clamp(least, most);
        }
        let lr = settings.lr.unwrap_or_else(|| default_lr(settings, config));
        Self {
            batch: *batch,
            rows,
            seq: *seq,
            lr,
            length: settings.length.unwrap_or(Length::Epochs(epochs)),
        }
    }
}

pub(super) fn is_classifier(config: &ModelConfig) -> bool {
    config.kind() != ModelKind::CausalLm
}

pub(super) fn default_batch(config: &ModelConfig) -> usize {
    if is_classifier(config) { 32 } else { 8 }
}

fn default_lr(settings: &TrainSettings, config: &ModelConfig) -> f64 {
    match (config.kind(), settings.lora.is_some()) {
        _ if settings.from_scratch => 6e-4,
        (ModelKind::CausalLm, false) => 1e-4,
        (ModelKind::CausalLm, true) => 2e-4,
        (_, true) => 1e-3,
        (ModelKind::ImageClassifier, false) => 1e-4,
        // Wider encoders diverge at the rate that narrow ones need.
        _ => match config.hidden_size() {
            ..=512 => 2e-4,
            513..=768 => 5e-5,
            _ => 2e-5,
        },
    }
}

pub(crate) fn dtype_or_default(chosen: Option<DType>, device: &Device) -> DType {
    chosen.unwrap_or_else(|| device.info().fastest_dtype())
}

pub(crate) fn check_fp8(is_wanted: bool, dtype: DType, device: &Device) -> Result<()> {
    let info = device.info();
    if is_wanted && info.compute_capability() < Some((8, 9)) {
        let message = format!(
            "{} has no fp8, which needs CUDA and a GPU of compute capability 8.9 or more, such as an H100; use --dtype auto",
            info.id()
        );
        return Err(Error::new(ErrorKind::Unsupported, message));
    }
    if is_wanted && dtype != DType::BF16 {
        return Err(crate::errors::invalid(format_args!("fp8 goes with bf16, not with {dtype}")));
    }
    Ok(())
}

/// Fails if a model of `config` could be trained only with LoRA, and there is none.
pub(crate) fn check_trainable(config: &ModelConfig, lora: Option<&Lora>) -> Result<()> {
    if config.has_four_bits() && lora.is_none() {
        return Err(invalid(
            "the model's weights are in four bits, where they are frozen; add --lora RANK, with \
             its own rank if --model is an adapter. All weights train only from a dense or merged \
             model, without --bits",
        ));
    }
    Ok(())
}

/// The config of a model that is trained in `dtype`.
pub(crate) fn for_training(config: ModelConfig, lora: Option<&Lora>, dtype: DType) -> ModelConfig {
    match lora {
        Some(lora) => config.lora(lora.clone()).weights_dtype(dtype),
        None => config,
    }
}

/// Checks a batch's sizes against the model, and returns `seq`, or else as much of `default_seq` as
/// the context holds.
pub(crate) fn check_shape(
    rows: usize,
    seq: Option<usize>,
    default_seq: usize,
    config: &ModelConfig,
) -> Result<usize> {
    let context = config.context_length();
    let seq = seq.unwrap_or(default_seq.min(context));
    if seq > context {
        return Err(invalid(format_args!(
            "seq is {seq}, but the model's context holds {context} tokens; lower --seq to {context} or less"
        )));
    }
    check_rows(rows, seq).map(|()| seq)
}

pub(crate) fn check_rows(rows: usize, seq: usize) -> Result<()> {
    require_positive(&[("batch", rows), ("seq", seq)])?;
    if rows.saturating_mul(seq) > MOST_TOKENS_IN_A_BATCH {
        let message = format!("a batch of {rows} rows is too large for any device's memory");
        return Err(Error::new(ErrorKind::OutOfMemory, message));
    }
    Ok(())
}
