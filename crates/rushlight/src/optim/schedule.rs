//! Learning rates by step.

use std::f64::consts::PI;

use super::non_negative;

/// A learning rate for each step, as the `get_*_schedule_with_warmup` functions of `transformers`
/// give it. A rate that is negative or not finite panics.
///
/// ```
/// let schedule = rushlight::optim::Schedule::linear(0.5, 30).warmup(10);
/// assert_eq!([0, 5, 10, 20, 30].map(|step| schedule.lr(step)), [0.0, 0.25, 0.5, 0.25, 0.0]);
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Schedule {
    decay: Decay,
    peak: f64,
    warmup: usize,
    total: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Decay {
    Constant,
    Linear,
    Cosine,
}

impl Schedule {
    #[track_caller]
    fn new(decay: Decay, peak: f64, total: usize) -> Schedule {
        Schedule { decay, peak: non_negative("a learning rate", peak), warmup: 0, total }
    }

    /// The same rate at every step.
    #[track_caller]
    pub fn constant(lr: f64) -> Schedule {
        Schedule::new(Decay::Constant, lr, 0)
    }

    /// A straight line from `lr` to 0 at step `total`, where it stays.
    #[track_caller]
    pub fn linear(lr: f64, total: usize) -> Schedule {
        Schedule::new(Decay::Linear, lr, total)
    }

    /// Half a cosine wave from `lr` to 0 at step `total`, where it stays.
    #[track_caller]
    pub fn cosine(lr: f64, total: usize) -> Schedule {
        Schedule::new(Decay::Cosine, lr, total)
    }

    /// Spends the first `steps` of the total on a straight rise from 0.
    pub fn warmup(self, steps: usize) -> Schedule {
        Schedule { warmup: steps, ..self }
    }

    /// The rate at `step`, counted from 0.
    pub fn lr(&self, step: usize) -> f64 {
        if step < self.warmup {
            return self.peak * (step as f64 / self.warmup as f64);
        }
        let progress = if step < self.total {
            (step - self.warmup) as f64 / (self.total - self.warmup) as f64
        } else {
            1.0
        };
        let share = match self.decay {
            Decay::Constant => 1.0,
            Decay::Linear => 1.0 - progress,
            Decay::Cosine => 0.5 * (1.0 + (PI * progress).cos()),
        };
        self.peak * share
    }

    /// What a checkpoint records: all but the number of steps, and that number, which may change.
    pub(crate) fn describe(&self) -> (serde_json::Value, usize) {
        let decay = match self.decay {
            Decay::Constant => "constant",
            Decay::Linear => "linear",
            Decay::Cosine => "cosine",
        };
        (serde_json::json!({ "decay": decay, "lr": self.peak, "warmup": self.warmup }), self.total)
    }
}
