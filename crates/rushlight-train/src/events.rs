//! What a run reports while it works.

use std::path::Path;

use rushlight::profile::Profile;
use rushlight_models::Download;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::measures::null_as_nan;
use crate::{Evaluation, Measure, MemoryPlan, Speed, Task, Unit};

/// Before the name of a measure in the metrics.
const VALIDATION: &str = "val_";

/// Progress of [`train`](crate::train) or [`evaluate`](crate::evaluate).
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// A table, or a folder of images, is about to be read.
    #[non_exhaustive]
    Reading {
        /// Its file or folder.
        path: &'a Path,
        /// What its rows were taken for, such as `chats in "messages"`.
        layout: &'a str,
        /// What a model makes of them.
        task: Task,
    },
    /// Something about the data that is worth knowing, and is no fault.
    #[non_exhaustive]
    Remark {
        /// Its file or folder.
        path: &'a Path,
        /// Such as `training on set/train.csv; leaving out set/test.csv`.
        remark: &'a str,
    },
    /// A file of a data set is coming from the hub.
    #[non_exhaustive]
    Downloading {
        /// How far it is.
        download: Download<'a>,
    },
    /// Large data has been tokenized this far.
    #[non_exhaustive]
    Tokenizing {
        /// Tokens so far.
        tokens: usize,
    },
    /// This many images have been decoded, to find broken ones before the work begins.
    #[non_exhaustive]
    CheckingImages {
        /// Images so far.
        done: usize,
        /// Images in all.
        total: usize,
    },
    /// The run has found how it fits its device. The weights are read next.
    #[non_exhaustive]
    Planned {
        /// What it has chosen.
        plan: &'a MemoryPlan,
    },
    /// The data and the model are loaded, and the first step is next.
    #[non_exhaustive]
    Started {
        /// The model's size.
        parameters: usize,
        /// How many of those parameters are trained.
        trainable: usize,
        /// The number of a classifier's labels.
        classes: Option<usize>,
        /// What is scored: `tokens`, `words`, `examples`, `pairs` or `prompts`.
        scored_noun: &'static str,
        /// What the speed counts.
        unit: Unit,
        /// How many items are scored in one epoch.
        train_scored: usize,
        /// The same in one evaluation.
        validation_scored: usize,
        /// Optimizer steps in the run.
        steps: usize,
        /// How many of them a resumed run has behind it.
        done: usize,
        /// Rows in one step.
        rows: usize,
        /// The most tokens in a row. Images have none.
        seq: Option<usize>,
    },
    /// Before the first step, the starting weights score the answers that preferences are about.
    #[non_exhaustive]
    Scoring {
        /// Rows so far.
        done: usize,
        /// Rows in all.
        total: usize,
    },
    /// Before the first step, the sizes of the run's passes are compiled.
    #[non_exhaustive]
    Compiling {
        /// Sizes so far.
        done: usize,
        /// Sizes in all.
        total: usize,
    },
    /// The starting weights have been evaluated.
    #[non_exhaustive]
    Baseline {
        /// On the validation data.
        evaluation: &'a Evaluation,
    },
    /// A resumed run has made the evaluation that its last step lacked.
    #[non_exhaustive]
    CaughtUp {
        /// That step.
        step: usize,
        /// On the validation data.
        evaluation: &'a Evaluation,
    },
    /// A step has ended. Steps are reported in order, while the device works on later ones.
    #[non_exhaustive]
    Step {
        /// Its line of `metrics.jsonl`.
        metrics: &'a Metrics,
        /// The evaluation after it, if there was one.
        evaluation: Option<&'a Evaluation>,
        /// The run's speed so far.
        speed: Speed,
    },
    /// An evaluation or a prediction has come this far.
    #[non_exhaustive]
    Evaluating {
        /// Rows finished.
        done: usize,
        /// Rows in all.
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
    /// The mean over the step's scored tokens or examples, before the update.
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
    /// Those of the step, such as `reward`, and those of the validation, such as `val_accuracy`.
    #[serde(flatten)]
    measures: Map<String, Value>,
    /// How many items those measures are of.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub val_examples: Option<usize>,
    /// Whether the step changed no weight, because its loss or gradient was not finite.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub skipped: bool,
}

impl Metrics {
    pub(crate) fn new(step: usize, loss: f32, lr: f64, grad_norm: f32, skipped: bool) -> Self {
        Self {
            step,
            loss,
            lr,
            grad_norm,
            val_loss: None,
            measures: Map::new(),
            val_examples: None,
            skipped,
        }
    }

    pub(crate) fn add_figures(&mut self, figures: &[Measure]) {
        self.measures.extend(figures.iter().map(|it| (it.name.clone(), it.value.into())));
    }

    pub(crate) fn set_validation(&mut self, evaluation: &Evaluation) {
        self.val_loss = evaluation.has_loss().then_some(evaluation.loss);
        let measures = evaluation.measures.iter();
        self.measures
            .extend(measures.map(|it| (format!("{VALIDATION}{}", it.name), it.value.into())));
        self.val_examples = (!evaluation.measures.is_empty())
            .then_some(evaluation.graded.unwrap_or(evaluation.scored));
    }

    /// Whether it has the figures of an evaluation that was finite.
    pub(crate) fn is_validated(&self) -> bool {
        self.val_loss.is_some() || self.measures().any(|(name, _)| name == "grade")
    }

    /// What the task says of the step's own rows beside the loss, such as their `reward`.
    pub fn figures(&self) -> impl Iterator<Item = (&str, f64)> {
        let own = self.measures.iter().filter(|(name, _)| !name.starts_with(VALIDATION));
        own.filter_map(|(name, value)| Some((&**name, value.as_f64()?)))
    }

    /// The measures on the validation data that are defined, where it was evaluated.
    pub fn measures(&self) -> impl Iterator<Item = (&str, f64)> {
        self.measures
            .iter()
            .filter_map(|(name, value)| name.strip_prefix(VALIDATION).zip(value.as_f64()))
    }
}
