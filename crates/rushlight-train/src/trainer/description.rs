//! What a run stores of itself, in each checkpoint and in `run.json`, so that it can be taken up
//! again and is taken for no other.

use std::path::{Path, PathBuf};

use rushlight::checkpoint::Saved;
use rushlight::{Device, Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Job, version_1};
use crate::errors::invalid;
use crate::memory::Division;
use crate::settings::Warmup;
use crate::{Decay, Length, Reading, Validation};

pub(super) const VERSION: u64 = 2;

/// A run with its defaults filled in, so that it outlasts a change of them.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(super) struct Description {
    pub version: u64,
    pub inputs: Inputs,
    pub shaping: Shaping,
    /// Of the training rows and the validation rows.
    pub fingerprint: Value,
    pub conditions: Conditions,
    pub habits: Habits,
}

/// Where the model and the data were, and how the data was read. Only what comes of these is
/// compared. Version 1 stored no path.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(super) struct Inputs {
    pub model: Option<PathBuf>,
    pub data: Option<PathBuf>,
    pub validation: Option<Validation>,
    pub reading: Reading,
}

/// What decides the result, beside the data.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(super) struct Shaping {
    /// Its config, with any LoRA, and the checksum of its starting weights.
    pub model: Value,
    pub from_scratch: bool,
    /// Rows in one step. A run that ran out of memory goes on with a smaller batch.
    #[serde(rename = "batch times accumulate")]
    pub rows: usize,
    pub seq: Option<usize>,
    pub lr: f64,
    pub schedule: Decay,
    pub warmup: Warmup,
    pub weight_decay: f64,
    pub clip: f64,
    pub dropout: Option<f64>,
    pub seed: u64,
    pub shuffle: bool,
}

/// What may change, at the price of other bits.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(super) struct Conditions {
    pub steps: usize,
    /// Version 1 stored only the steps.
    pub length: Option<Length>,
    pub batch: usize,
    pub ranks: usize,
    /// As `--dtype` calls it.
    pub dtype: String,
    /// The device that the dtype was left to, unless it was asked for.
    pub dtype_left_to: Option<String>,
    #[serde(default)]
    pub division: Division,
    /// True of a checkpoint of version 1.
    #[serde(skip)]
    pub had_padded_passes: bool,
}

/// What may change freely.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub(super) struct Habits {
    pub eval_every: Option<usize>,
    pub save_every: Option<usize>,
    pub keep: Option<usize>,
    pub recompute: Option<bool>,
    pub memory: Option<u64>,
    pub merge: Option<bool>,
    pub skip_bad_steps: bool,
    pub shard_optimizer: bool,
}

impl Description {
    pub fn of_checkpoint(saved: &Saved) -> Result<Self> {
        if saved.settings.get("version").is_some() {
            return Self::parse(&saved.settings, &saved.path);
        }
        version_1::migrate(saved)
            .map_err(|error| not_ours(&saved.path, error))?
            .checked(&saved.path)
    }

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

    fn checked(self, file: &Path) -> Result<Self> {
        if self.conditions.batch == 0 {
            return Err(not_ours(file, "its batch is 0"));
        }
        Ok(self)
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
        let (settings, recipe) = (self.settings, &self.recipe);
        let mut reading = settings.reading.clone();
        reading.chat_template = reading.chat_template.as_deref().map(lasting);
        let tokenizer = self.model.preprocessor.as_ref().and_then(|it| it.tokenizer());
        reading.date = tokenizer.and_then(|tokenizer| tokenizer.chat_date());
        let validation = match &settings.validation {
            Validation::Data(path) => Validation::Data(lasting(path)),
            share => share.clone(),
        };
        let is_dtype_given = settings.dtype.is_some() || settings.fp8;
        Description {
            version: VERSION,
            inputs: Inputs {
                model: Some(lasting(self.files.name())),
                data: Some(lasting(&settings.data)),
                validation: Some(validation),
                reading,
            },
            shaping: Shaping {
                model: self.model.describe(),
                from_scratch: settings.from_scratch,
                rows: recipe.rows,
                seq: recipe.seq,
                lr: recipe.lr,
                schedule: settings.decay,
                warmup: settings.warmup(),
                weight_decay: settings.weight_decay,
                clip: settings.clip,
                dropout: settings.dropout,
                seed: settings.seed,
                shuffle: settings.shuffle,
            },
            fingerprint: json!({
                "training": self.training.fingerprint(),
                "validation": self.validation.as_ref().map(|examples| examples.fingerprint()),
            }),
            conditions: Conditions {
                steps: self.steps,
                length: Some(recipe.length),
                batch: recipe.batch,
                ranks: self.ranks.size(),
                dtype: self.precision(),
                dtype_left_to: (!is_dtype_given).then(|| device_name(self.model.device())),
                division: self.choice.division,
                had_padded_passes: false,
            },
            habits: Habits {
                eval_every: settings.eval_every,
                save_every: settings.save_every,
                keep: Some(settings.keep),
                recompute: settings.recompute,
                memory: settings.memory,
                merge: settings.merge,
                skip_bad_steps: settings.skip_bad_steps,
                shard_optimizer: settings.shard_optimizer,
            },
        }
    }

    /// All that ranks must have in common to take the same steps at the same moments.
    pub(super) fn common_ground(&self) -> Value {
        let Description { shaping, fingerprint, conditions, habits, .. } = self.describe();
        json!({
            "version": env!("CARGO_PKG_VERSION"),
            "settings": shaping,
            "data": fingerprint,
            "batch": conditions.batch,
            "steps": conditions.steps,
            "dtype": conditions.dtype,
            "eval_every": self.eval_every,
            "save_every": habits.save_every,
            "skip_bad_steps": habits.skip_bad_steps,
            "shard_optimizer": habits.shard_optimizer,
        })
    }
}

/// A path that holds in any working directory, and that JSON can hold. A hub id stays as it is.
fn lasting(path: &Path) -> PathBuf {
    let absolute = std::path::absolute(path).ok().filter(|_| path.exists());
    absolute.as_deref().unwrap_or(path).to_string_lossy().into_owned().into()
}
