//! What a run stores of itself, in each checkpoint and in `run.json`, so that it can be taken up
//! again and is taken for no other.

use std::ops::Not;
use std::path::{Path, PathBuf};

use rushlight::{Device, Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Job;
use crate::errors::invalid;
use crate::passes::Division;
use crate::{Conditions, Guidance, Shaping, TrainSettings};

pub(super) const VERSION: u64 = 2;

#[derive(Clone, Debug, Deserialize, Serialize)]
pub(super) struct Description {
    pub version: u64,
    /// Where the model was. Version 1 stored no path.
    pub model: Option<PathBuf>,
    /// With the defaults filled in, so that the run outlasts a change of them.
    pub settings: TrainSettings,
    /// The model's config, with any LoRA, and the checksum of its starting weights.
    pub start: Value,
    /// Of the training rows and the validation rows.
    pub fingerprint: Value,
    pub batch: usize,
    /// Rows in one step. A run that ran out of memory goes on with a smaller batch.
    pub rows: usize,
    pub steps: usize,
    pub ranks: usize,
    /// As `--dtype` calls it.
    pub dtype: String,
    /// The device that the dtype was left to, unless it was asked for.
    pub dtype_left_to: Option<String>,
    pub division: Division,
    /// True of a checkpoint of version 1.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub had_padded_passes: bool,
    /// True of such a run with validation data of its own, whose path was not stored.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub lacks_val_data: bool,
}

impl Description {
    /// Reads what stands in `file`.
    pub fn parse(stored: &Value, file: &Path) -> Result<Self> {
        if let Some(newer) = stored["version"].as_u64().filter(|&version| version > VERSION) {
            let message = format!(
                "{} describes its run in version {newer}, and this version of Rushlight reads up \
                 to version {VERSION}: upgrade Rushlight",
                file.display()
            );
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        Self::deserialize(stored).map_err(|error| not_ours(file, error))?.checked(file)
    }

    pub fn checked(self, file: &Path) -> Result<Self> {
        if self.batch == 0 {
            return Err(not_ours(file, "its batch is 0"));
        }
        Ok(self)
    }

    /// All that decides the result, beside the data.
    pub fn shaping(&self) -> Value {
        let mut shaping = json!(self.settings.shaping);
        shaping["model"] = self.start.clone();
        shaping["batch times accumulate"] = self.rows.into();
        shaping
    }

    /// All that makes one grade comparable with another, but for what a failure may force to change.
    pub fn grading(&self) -> Value {
        let TrainSettings { grading, sampling, .. } = &self.settings;
        let mut settings = if grading.is_on() { json!(sampling) } else { json!({}) };
        settings["max_tokens"] = Value::Null;
        settings["grader"] =
            if grading.is_own() { json!("a command") } else { json!(grading.grader) };
        settings
    }

    /// What may change at the price of other bits.
    pub fn conditions(&self) -> Value {
        json!({"steps": self.steps, "batch": self.batch, "ranks": self.ranks, "dtype": self.dtype})
    }
}

pub(super) fn not_ours(file: &Path, cause: impl std::fmt::Display) -> Error {
    invalid(format_args!("{} was not saved by this trainer: {cause}", file.display()))
}

/// As a checkpoint names it.
pub(super) fn device_name(device: &Device) -> String {
    format!("{}: {}", device.info().backend(), device.info().name())
}

impl Job<'_> {
    pub(super) fn describe(&self) -> Description {
        let (computing, recipe) = (self.settings.computing, &self.recipe);
        Description {
            version: VERSION,
            model: self.files.map(|files| lasting(files.name())),
            settings: self.settings_in_full(),
            start: self.model.describe(),
            fingerprint: json!({
                "training": self.training.rows.fingerprint,
                "validation": self.validation.as_ref().map(|set| &set.rows.fingerprint),
            }),
            batch: recipe.batch,
            rows: recipe.rows,
            steps: recipe.steps,
            ranks: self.ranks.size(),
            dtype: computing.precision(self.dtype),
            dtype_left_to: computing
                .chosen_dtype()
                .is_none()
                .then(|| device_name(self.model.device())),
            division: self.choice.division,
            had_padded_passes: false,
            lacks_val_data: false,
        }
    }

    /// Without those that belong to one start of the run.
    fn settings_in_full(&self) -> TrainSettings {
        let (given, recipe) = (self.settings, &self.recipe);
        let prompts = self.training.rows.prompts();
        let mut reading = given.reading.clone();
        reading.chat_template = reading.chat_template.as_deref().map(lasting);
        reading.date = self.model.tokenizer().and_then(|tokenizer| tokenizer.chat_date());
        // That of an objective which was handed to `train_with` need not be in the settings.
        let own_beta = self.model.describe()["objective"]["beta"].as_f64();
        let beta = self.task.and_then(|task| given.guidance.beta(task));
        TrainSettings {
            data: given.data.iter().map(|path| lasting(path)).collect(),
            val_data: given.val_data.as_deref().map(lasting),
            out: None,
            resume: false,
            profile: None,
            conditions: Conditions {
                steps: recipe.epochs.is_none().then_some(recipe.steps),
                epochs: recipe.epochs,
                batch: Some(recipe.batch),
                accumulate: Some(recipe.rows / recipe.batch),
            },
            shaping: Shaping {
                seq: recipe.seq,
                lr: Some(recipe.lr),
                dropout: recipe.dropout,
                generations: prompts.map(|prompts| prompts.generations),
                ..given.shaping.with_defaults()
            },
            habits: given.habits.with_defaults(),
            guidance: Guidance {
                beta: beta.map(|beta| own_beta.unwrap_or(beta)),
                teacher: given.guidance.teacher.as_deref().map(lasting),
                ..given.guidance.clone()
            },
            sampling: match prompts {
                Some(prompts) => prompts.sampling.clone(),
                None if given.grading.is_on() => given.sampling.with_defaults(),
                None => given.sampling.clone(),
            },
            reading,
            ..given.clone()
        }
    }

    /// All that ranks must have in common to take the same steps at the same moments.
    pub(super) fn common_ground(&self) -> Value {
        let description = self.describe();
        json!({
            "version": env!("CARGO_PKG_VERSION"),
            "settings": description.shaping(),
            "data": description.fingerprint,
            "conditions": description.conditions(),
            "habits": description.settings.habits,
            "evaluations": self.cadence,
            "grading": description.grading(),
            "prompts": self.prompts.len(),
        })
    }
}

/// A path that holds in any working directory, and that JSON can hold. A hub id stays as it is.
fn lasting(path: &Path) -> PathBuf {
    let absolute = if path.exists() { std::path::absolute(path).ok() } else { None };
    absolute.as_deref().unwrap_or(path).to_string_lossy().into_owned().into()
}
