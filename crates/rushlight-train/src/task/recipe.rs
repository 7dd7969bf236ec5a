//! The settings whose defaults depend on the task.

use rushlight::nn::Lora;
use rushlight::{DType, Device, Error, ErrorKind, Result};
use rushlight_models::{Fp8Layers, ModelConfig};

use crate::errors::invalid;
use crate::{Defaults, TrainSettings};

/// A new head needs some hundred steps, however few its examples are.
const WANTED_STEPS: usize = 200;
const FROM_SCRATCH_LR: f64 = 6e-4;

/// A run's settings with the defaults filled in.
pub(crate) struct Recipe {
    /// The rows whose tokens bound a pass.
    pub batch: usize,
    /// Rows in one step.
    pub rows: usize,
    /// The most tokens in a row. Images have none.
    pub seq: Option<usize>,
    pub lr: f64,
    /// What takes the place of the model's own rates.
    pub dropout: Option<f64>,
    pub steps: usize,
    /// Unless the run is measured in steps.
    pub epochs: Option<usize>,
    pub steps_in_epoch: usize,
}

impl Recipe {
    /// For training on `count` rows.
    pub fn new(
        settings: &TrainSettings,
        defaults: &Defaults,
        seq: Option<usize>,
        count: usize,
    ) -> Self {
        let (conditions, shaping) = (&settings.conditions, &settings.shaping);
        let batch = conditions.batch.unwrap_or(defaults.batch).max(1);
        let rows = batch.saturating_mul(conditions.accumulate.unwrap_or(1));
        let steps_in_epoch = count.div_ceil(rows);
        let usual = WANTED_STEPS
            .div_ceil(steps_in_epoch)
            .min(*defaults.epochs.end())
            .max(*defaults.epochs.start());
        let epochs = conditions.epochs.unwrap_or(usual.max(1));
        let lr = match settings.fitting.lora {
            _ if shaping.from_scratch => FROM_SCRATCH_LR,
            Some(_) => defaults.lora_lr,
            None => defaults.lr,
        };
        Self {
            batch,
            rows,
            seq,
            lr: shaping.lr.unwrap_or(lr),
            dropout: shaping.dropout.or(defaults.dropout),
            steps: conditions.steps.unwrap_or(epochs.saturating_mul(steps_in_epoch)),
            epochs: conditions.steps.is_none().then_some(epochs),
            steps_in_epoch,
        }
    }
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
        return Err(invalid(format_args!("fp8 goes with bf16, not with {dtype}")));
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

/// The frozen layers that a run holds in 8 bits, if it computes in fp8. `RUSHLIGHT_FP8_LAYERS=all` lets
/// a small model show what those do to the result.
pub(crate) fn fp8_layers(is_fp8: bool) -> Fp8Layers {
    match std::env::var_os("RUSHLIGHT_FP8_LAYERS") {
        _ if !is_fp8 => Fp8Layers::None,
        Some(which) if which == "all" => Fp8Layers::All,
        _ => Fp8Layers::Large,
    }
}
