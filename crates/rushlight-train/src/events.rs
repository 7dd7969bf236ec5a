//! What a run reports while it works.

use std::path::Path;

use rushlight::profile::Profile;
use serde::{Deserialize, Deserializer, Serialize};

use crate::Speed;

/// Progress of [`train`](crate::train) or [`evaluate`](crate::evaluate).
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// The data and the model are loaded, and the first step is next.
    #[non_exhaustive]
    Started {
        /// The model's size.
        parameters: usize,
        /// Tokens predicted in one epoch.
        train_tokens: usize,
        /// Tokens predicted in one evaluation.
        validation_tokens: usize,
        /// Optimizer steps in the run.
        steps: usize,
        /// How many of them a resumed run has behind it.
        done: usize,
        /// Rows in one step.
        rows: usize,
        /// Tokens in a row.
        seq: usize,
    },
    /// A step has ended. Steps are reported in order, while the device works on later ones.
    #[non_exhaustive]
    Step {
        /// Its line of `metrics.jsonl`.
        metrics: &'a Metrics,
        /// The run's speed so far.
        speed: Speed,
    },
    /// An evaluation has come this far.
    #[non_exhaustive]
    Evaluating {
        /// Batches finished.
        done: usize,
        /// Batches in all.
        total: usize,
    },
    /// The steps of [`TrainSettings::profile`](crate::TrainSettings::profile) have ended.
    #[non_exhaustive]
    Profiled {
        /// Where their time went.
        profile: &'a Profile,
        /// The first of them.
        first: usize,
        /// The last of them.
        last: usize,
        /// Where the trace is, unless writing it failed with a warning.
        trace: Option<&'a Path>,
    },
    /// The run waits while its last checkpoint or its model is written.
    #[non_exhaustive]
    Saving {
        /// Where it goes.
        folder: &'a Path,
    },
}

/// One line of `metrics.jsonl`.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[non_exhaustive]
pub struct Metrics {
    /// The optimizer step, counted from 1.
    pub step: usize,
    /// The mean over the step's scored tokens, before the update.
    #[serde(deserialize_with = "null_as_nan")]
    pub loss: f32,
    /// The step's learning rate.
    pub lr: f64,
    /// The gradient's global norm, before clipping.
    #[serde(deserialize_with = "null_as_nan")]
    pub grad_norm: f32,
    /// The validation loss after the update, where it was evaluated.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub val_loss: Option<f64>,
    /// Whether the step changed no weight, because its loss or gradient was not finite.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub skipped: bool,
}

/// JSON has only `null` for a number that is not finite.
fn null_as_nan<'de, D: Deserializer<'de>>(deserializer: D) -> Result<f32, D::Error> {
    Ok(Option::deserialize(deserializer)?.unwrap_or(f32::NAN))
}
