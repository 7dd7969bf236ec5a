//! `summary.json`: how a run ended, and what it gained.

use std::io;
use std::path::Path;

use rushlight::{Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::errors::{cannot, invalid};
use crate::measures::{null_as_nan, shown};
use crate::run_folder::{RunFolder, SUMMARY, read_whole, write_whole};
use crate::{AnsweredPrompt, Confusion, GradedAnswer, LabelFigures, Task};

pub(crate) const VERSION: u64 = 1;

/// A run's `summary.json`.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[non_exhaustive]
pub struct Summary {
    /// That of the format.
    pub version: u64,
    /// Says so if the selected weights are worse on the validation data than those that the run started from.
    pub warning: Option<String>,
    /// How the run ended.
    pub status: Status,
    /// Unless the objective was the user's own.
    pub task: Option<Task>,
    /// The Hugging Face model that it started from.
    pub model: Option<String>,
    /// What it trained on.
    pub data: String,
    /// The steps that it was to take.
    pub steps: usize,
    /// The last that it took.
    pub last_step: usize,
    /// How many were passed over because they were not finite.
    pub skipped_steps: usize,
    /// The training loss of the last step.
    #[serde(deserialize_with = "null_as_nan")]
    pub last_loss: f32,
    /// The step whose weights are the result.
    pub selected_step: usize,
    /// The [figures](crate::Evaluation::figures) on the validation data before the first step.
    pub before: Option<Map<String, Value>>,
    /// The same at the selected step.
    pub selected: Option<Map<String, Value>>,
    /// The steady speed.
    pub speed: Option<SpeedFigures>,
    /// The memory on the device.
    pub memory: Option<MemoryFigures>,
    /// Each label's figures at the selected step.
    pub labels: Vec<LabelFigures>,
    /// The most common mistakes at that step.
    pub confusions: Vec<Confusion>,
    /// A few validation prompts of a run on chats or completions, with the model's answers.
    #[serde(default)]
    pub answers: Vec<AnsweredPrompt>,
    /// A few graded answers from each of a few steps: to validation prompts, or else those that GRPO learned from.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub graded_answers: Vec<GradedAnswer>,
    /// It is equal for runs that were evaluated on the same tokens or images.
    pub validation_data: Option<Value>,
    /// Each flag's value with the defaults filled in, and where the run ran.
    pub settings: Map<String, Value>,
}

/// How a run ended.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Status {
    /// It took all its steps or ran out of patience, and saved its result.
    Finished,
    /// It can be resumed.
    #[default]
    Interrupted,
    /// It saved no result.
    Diverged,
    /// It saved no result, since its rewards never differed.
    Unrewarded,
}

/// A run's steady speed.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[non_exhaustive]
pub struct SpeedFigures {
    /// `tokens`, `images` or `rows`.
    pub unit: String,
    /// How many of those it trained on each second.
    #[serde(deserialize_with = "null_as_nan")]
    pub per_second: f64,
    /// The mean time of a step.
    pub step_ms: f64,
    /// For GRPO, the part of that in which the answers were written.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub writing_ms: Option<f64>,
}

/// A run's memory.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[non_exhaustive]
pub struct MemoryFigures {
    /// The most that its tensors and plans took on the device.
    pub peak_bytes: u64,
}

impl Summary {
    /// That of the run in `folder`, if it has written one.
    pub fn read(folder: impl AsRef<Path>) -> Result<Option<Self>> {
        let path = folder.as_ref().join(SUMMARY);
        let bytes = match read_whole(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            read => read.map_err(|error| cannot("read", &path, error))?,
        };
        let damaged = |error| {
            invalid(format_args!("{} is not the summary of a run: {error}", path.display()))
        };
        let stored: Value = serde_json::from_slice(&bytes).map_err(damaged)?;
        if let Some(newer) = stored["version"].as_u64().filter(|&version| version > VERSION) {
            let message =
                format!("{} has version {newer}, not {VERSION}; upgrade Rushlight", path.display());
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        Self::deserialize(stored).map(Some).map_err(damaged)
    }

    pub(crate) fn write(&self, folder: &RunFolder) -> Result<()> {
        let text = serde_json::to_string_pretty(self).expect("its keys are texts");
        write_whole(&folder.path().join(SUMMARY), &(text + "\n"))
    }

    /// Each validation figure's name, with its value before the first step and at the selected one.
    pub fn gains(&self) -> Vec<(&str, [Option<String>; 2])> {
        let both = [&self.before, &self.selected];
        let names = both.into_iter().flatten().next().into_iter().flatten();
        // The rest are counts, and GRPO's validation has no loss.
        let is_figure = |(name, value): &(&String, &Value)| {
            !(value.is_u64() || (*name == "loss" && self.task == Some(Task::Grpo)))
        };
        let names = names.filter(is_figure).map(|(name, _)| name.as_str());
        let value = |figures: &Option<Map<String, Value>>, name| {
            Some(shown(name, figures.as_ref()?.get(name)?.as_f64().unwrap_or(f64::NAN)))
        };
        names.map(|name| (name, both.map(|figures| value(figures, name)))).collect()
    }
}
