//! What a training run is asked to do.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use rushlight::nn::Lora;
use rushlight::optim::Schedule;
use rushlight::{DType, Result};
use serde::{Deserialize, Serialize};

use crate::Reading;
use crate::errors::{invalid, require_positive};

/// The settings of [`train`](crate::train). Start from [`TrainSettings::new`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TrainSettings {
    /// A text file, a table, or a folder of either; for an image model, a folder for each class.
    pub data: PathBuf,
    /// How the data is read.
    pub reading: Reading,
    /// The run's folder, which gets `metrics.jsonl`, `checkpoints/` and `model/`.
    pub out: PathBuf,
    /// How long to train. By default one epoch. A classifier takes three, or up to 20 to reach 200 steps.
    pub length: Option<Length>,
    /// Rows in a batch, over all ranks. No pass is larger than a batch. By default 8, or 32 for a classifier.
    pub batch: Option<usize>,
    /// Batches in one step. 1 by default.
    pub accumulate: usize,
    /// The most tokens in a row. By default 256 of plain text, and otherwise the model's context.
    /// A longer chat is cut only if this is set.
    pub seq: Option<usize>,
    /// The peak learning rate. The default suits the task and the model.
    pub lr: Option<f64>,
    /// How the learning rate falls after the warm-up. Cosine by default.
    pub decay: Decay,
    /// Steps over which the learning rate rises. By default [`warmup_share`](Self::warmup_share) sets them.
    pub warmup: Option<usize>,
    /// The warm-up as a share of the run's steps, rounded down. 0.05 by default.
    pub warmup_share: f64,
    /// AdamW's decay of parameters with two or more dimensions. 0.01 by default.
    pub weight_decay: f64,
    /// The bound on the gradient's global norm, or 0 for none. 1 by default.
    pub clip: f64,
    /// Overrides every dropout rate in the model's config.
    pub dropout: Option<f64>,
    /// Seeds the data's order, dropout and fresh weights.
    pub seed: u64,
    /// Whether each epoch takes the rows in a random order. On by default.
    pub shuffle: bool,
    /// Starts from random weights, so that only the model's config and tokenizer are read.
    pub from_scratch: bool,
    /// Trains only adapters, and writes `adapter/` beside the merged `model/`. The other weights are
    /// held and saved in [`dtype`](Self::dtype).
    pub lora: Option<Lora>,
    /// Holds the frozen weights of the blocks' linear layers in NF4. It needs [`lora`](Self::lora).
    pub four_bits: bool,
    /// With [`lora`](Self::lora), whether to write the merged `model/`. By default it is written,
    /// and a run that already has one always keeps it current.
    pub merge: Option<bool>,
    /// Whether each block's activations are computed again for the backward pass, which saves memory
    /// and costs time. By default, as many blocks are as the memory makes necessary.
    pub recompute: Option<bool>,
    /// The most bytes that the process takes on the device, as its driver counts them. The device
    /// keeps [that limit](rushlight::Device::limit_buffers). By default the run plans within what is free.
    pub memory: Option<u64>,
    /// The data to evaluate on.
    pub validation: Validation,
    /// Steps between evaluations; the last step is always evaluated. By default, a run that is
    /// measured in epochs evaluates after each.
    pub eval_every: Option<usize>,
    /// Passes over a step whose loss or gradient is not finite, instead of stopping.
    pub skip_bad_steps: bool,
    /// The type to compute in; trained weights stay f32. By default, the device's fastest.
    /// In f16 the loss is [scaled](rushlight::optim::LossScale).
    pub dtype: Option<DType>,
    /// Trains with [`autocast_fp8`](rushlight::autocast_fp8), which needs bf16 and an NVIDIA GPU of
    /// compute capability 8.9 or more. Evaluation stays in bf16.
    pub fp8: bool,
    /// Among several ranks, has each keep only its share of the optimizer's state (ZeRO stage 1).
    pub shard_optimizer: bool,
    /// Steps between checkpoints, or 0 for none on the way. By default there is one every ten
    /// minutes. A run that ends or is interrupted always saves one.
    pub save_every: Option<usize>,
    /// How many checkpoints stay. 2 by default.
    pub keep: usize,
    /// Continues the run in [`out`](Self::out), or starts it afresh if it has no checkpoint yet.
    ///
    /// What is left as [`TrainSettings::new`] set it, and an empty [`data`](Self::data), is then
    /// taken from that run. [`StoredRun`](crate::StoredRun) also knows its model.
    pub resume: bool,
    /// Profiles the run and writes the trace here: all of up to 25 steps, or else the 6th to the 25th.
    pub profile: Option<PathBuf>,
    /// Set this from another thread or a signal handler to make the run finish its step, save a
    /// checkpoint and return.
    pub interrupt: Arc<AtomicBool>,
    /// Whether a stored run's settings are in place, so that a default value here is meant.
    pub(crate) is_filled_in: bool,
}

/// How long a run lasts.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Length {
    /// This many optimizer steps, repeating the data as needed.
    Steps(usize),
    /// This many passes over the data.
    Epochs(usize),
}

/// How the learning rate falls.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Decay {
    /// To zero, along half a cosine.
    Cosine,
    /// To zero, along a line.
    Linear,
    /// Not at all.
    Constant,
}

/// The data that a run is evaluated on, and does not train on.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Validation {
    /// 5% of the data, but at most 65,536 tokens of text or 1,000 rows.
    Auto,
    /// This share of the data: the end of a text, or scattered rows. With 0, nothing is evaluated.
    Fraction(f64),
    /// Another file or folder.
    Data(PathBuf),
}

/// A warm-up as it was asked for, since a share follows the run's length, which may change.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Warmup {
    Steps(usize),
    Share(f64),
}

impl Warmup {
    pub const DEFAULT_SHARE: f64 = 0.05;

    pub fn steps_in(self, run: usize) -> usize {
        match self {
            Self::Steps(steps) => steps,
            // The product's rounding must not cost a step.
            Self::Share(share) => (run as f64 * share * (1.0 + 1e-15)) as usize,
        }
    }
}

impl TrainSettings {
    /// The default settings for training on `data` into the folder `out`.
    pub fn new(data: impl Into<PathBuf>, out: impl Into<PathBuf>) -> Self {
        Self {
            data: data.into(),
            reading: Reading::default(),
            out: out.into(),
            length: None,
            batch: None,
            accumulate: 1,
            seq: None,
            lr: None,
            decay: Decay::Cosine,
            warmup: None,
            warmup_share: Warmup::DEFAULT_SHARE,
            weight_decay: 0.01,
            clip: 1.0,
            dropout: None,
            seed: 0,
            shuffle: true,
            from_scratch: false,
            lora: None,
            four_bits: false,
            merge: None,
            recompute: None,
            memory: None,
            validation: Validation::Auto,
            eval_every: None,
            skip_bad_steps: false,
            dtype: None,
            fp8: false,
            shard_optimizer: false,
            save_every: None,
            keep: 2,
            resume: false,
            profile: None,
            interrupt: Arc::default(),
            is_filled_in: false,
        }
    }

    pub(crate) fn check(&self) -> Result<()> {
        let (Length::Steps(length) | Length::Epochs(length)) =
            self.length.unwrap_or(Length::Epochs(1));
        require_positive(&[
            ("the run's length", length),
            ("accumulate", self.accumulate),
            ("keep", self.keep),
            ("eval_every", self.eval_every.unwrap_or(1)),
        ])?;
        if self.from_scratch && self.lora.is_some() {
            return Err(invalid("LoRA adapts trained weights, so it cannot start from scratch"));
        }
        let fraction = if let Validation::Fraction(share) = self.validation { share } else { 0.0 };
        for (name, value, limit) in [
            ("lr", self.lr.unwrap_or(0.0), f64::INFINITY),
            ("weight_decay", self.weight_decay, f64::INFINITY),
            ("clip", self.clip, f64::INFINITY),
            ("warmup_share", self.warmup_share, 1.0),
            ("dropout", self.dropout.unwrap_or(0.0), 1.0),
            ("the validation fraction", fraction, 1.0),
        ] {
            if !(0.0..limit).contains(&value) {
                return Err(invalid(format_args!(
                    "{name} is {value}, but must be at least 0 and below {limit}"
                )));
            }
        }
        Ok(())
    }

    pub(crate) fn schedule(&self, lr: f64, steps: usize) -> Schedule {
        let schedule = match self.decay {
            Decay::Cosine => Schedule::cosine(lr, steps),
            Decay::Linear => Schedule::linear(lr, steps),
            Decay::Constant => Schedule::constant(lr),
        };
        schedule.warmup(self.warmup().steps_in(steps))
    }

    pub(crate) fn no_merge(&self) -> bool {
        self.merge == Some(false)
    }

    pub(crate) fn warmup(&self) -> Warmup {
        self.warmup.map_or(Warmup::Share(self.warmup_share), Warmup::Steps)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_share_of_the_steps_is_rounded_down_exactly() {
        for percent in 0..100 {
            let warmup = Warmup::Share(percent as f64 / 100.0);
            assert!((0..3000).all(|run| warmup.steps_in(run) == run * percent / 100), "{percent}");
        }
    }
}
