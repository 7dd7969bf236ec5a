//! What an evaluation or a prediction is asked to do.

use std::path::PathBuf;

use rushlight::{DType, Device};

use crate::{Grading, Guidance, Reading, Sampling};

/// The settings of [`evaluate`](crate::evaluate) and [`predict`](crate::predict). Start from [`EvalSettings::new`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EvalSettings {
    /// Each is a text file, a table, a folder of either or `hf:OWNER/NAME`; for an image model, a folder for each class.
    pub data: Vec<PathBuf>,
    /// How the data is read.
    pub reading: Reading,
    /// The rows whose tokens bound a pass, which changes only rounding. The default is as in training.
    pub batch: Option<usize>,
    /// Tokens in a row, with the same default as in training.
    pub seq: Option<usize>,
    /// The type to compute in. By default, the one that the device prefers.
    pub dtype: Option<DType>,
    /// Rounds the linear layers of the model's blocks to NF4 as they load.
    pub four_bits: bool,
    /// How a language model answers. Its `top_k` also has a classifier list so many of the likeliest labels.
    pub sampling: Sampling,
    /// The same seed gives the same answers.
    pub seed: u64,
    /// Has [`evaluate`](crate::evaluate) grade a language model's answers.
    pub grading: Grading,
    /// The teacher to measure the divergence from, or the β of preferences. A run's model has its run's.
    pub guidance: Guidance,
    /// The model that the rewards of preferences are relative to. By default, the one that the model's
    /// run started from, or else an adapter's base.
    pub reference: Option<PathBuf>,
}

impl EvalSettings {
    /// The default settings for evaluating on `data`.
    pub fn new(data: impl Into<PathBuf>) -> Self {
        Self {
            data: vec![data.into()],
            reading: Reading::default(),
            batch: None,
            seq: None,
            dtype: None,
            four_bits: false,
            sampling: Sampling::default(),
            seed: 0,
            grading: Grading::default(),
            guidance: Guidance::default(),
            reference: None,
        }
    }

    pub(super) fn dtype_on(&self, device: &Device) -> DType {
        self.dtype.unwrap_or_else(|| device.info().fastest_dtype())
    }
}
