//! What a step needs of the settings, which a benchmark gives without a run's others.

use rushlight::{DType, autocast, autocast_fp8};

use super::TrainSettings;

/// The settings of a step.
#[derive(Clone, Copy)]
pub(crate) struct Stepping {
    pub weight_decay: f64,
    pub clip: f64,
    pub dtype: DType,
    pub is_fp8: bool,
}

impl Stepping {
    pub fn of(settings: &TrainSettings, dtype: DType) -> Self {
        let (weight_decay, clip) = (settings.shaping.weight_decay(), settings.shaping.clip());
        Self { weight_decay, clip, dtype, is_fp8: settings.computing.is_fp8() }
    }

    pub fn in_precision<T>(self, record: impl FnOnce() -> T) -> T {
        if self.is_fp8 { autocast_fp8(record) } else { autocast(self.dtype, record) }
    }
}
