//! Optimizers, gradient accumulation, learning-rate schedules and weight averaging.

mod accumulator;
mod adam;
mod average;
mod group;
mod loss_scale;
mod member;
mod muon;
mod optimizer;
mod rule;
mod schedule;
mod sgd;

pub use accumulator::Accumulator;
pub use adam::{Adam, AdamRule, AdamW};
pub use average::WeightAverage;
pub use group::Group;
pub use loss_scale::LossScale;
pub use muon::{Muon, MuonRule};
pub use optimizer::{Optimizer, StepReport};
pub use rule::{StepSettings, UpdateRule};
pub use schedule::Schedule;
pub use sgd::{Sgd, SgdRule};

#[track_caller]
fn non_negative(setting: &str, value: f64) -> f64 {
    assert!(
        value.is_finite() && value >= 0.0,
        "{setting} must be finite and at least 0, not {value}"
    );
    value
}

#[track_caller]
fn below_one(setting: &str, value: f64) -> f64 {
    assert!((0.0..1.0).contains(&value), "{setting} must be at least 0 and below 1, not {value}");
    value
}
