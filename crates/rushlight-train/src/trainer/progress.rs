//! What a checkpoint holds beside its tensors and the run's description.

use rushlight::Result;
use rushlight::checkpoint::Resumed;
use serde::{Deserialize, Serialize};

use super::Job;
use super::description::not_ours;
use super::selection::Standing;
use crate::Metrics;
use crate::errors::invalid;

/// How far a run has come. The step's number is the whole position in the data.
#[derive(Deserialize, Serialize)]
pub(super) struct Progress {
    /// The first step that was finite.
    pub first: Option<Metrics>,
    pub last: Metrics,
    pub skipped_steps: usize,
    /// In a checkpoint of a run in f16: the scale of the loss, and the steps since it changed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub loss_scale: Option<(f32, i32)>,
    /// Whether it is a run of GRPO in which no two answers to a prompt have had different rewards.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_unrewarded: bool,
    #[serde(default)]
    pub standing: Standing,
}

impl Progress {
    pub fn is_finished(&self, job: &Job<'_>) -> bool {
        self.last.step == job.recipe.steps || self.standing.is_out_of(job.settings.habits.patience)
    }

    pub fn of(resumed: &Resumed, steps: usize) -> Result<Self> {
        let (path, step) = (resumed.path().display(), resumed.step());
        if step > steps {
            return Err(invalid(format_args!(
                "{path} is of step {step}, but the run is to end after step {steps}; raise --steps or --epochs"
            )));
        }
        Self::deserialize(resumed.position()).map_err(|error| not_ours(resumed.path(), error))
    }
}
