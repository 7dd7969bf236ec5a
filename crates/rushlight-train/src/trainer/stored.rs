//! The run that a folder holds, from which a resume takes what it leaves unsaid.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use rushlight::checkpoint::Saved;
use rushlight::comm::Communicator;
use rushlight::nn::Lora;
use rushlight::{DType, Device, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::description::{Description, device_name, not_ours};
use super::ranks::Ranks;
use crate::errors::{cannot, invalid};
use crate::run_folder::{CHECKPOINTS, DESCRIPTION, RunFolder};
use crate::settings::Warmup;
use crate::{Reading, TrainSettings, Validation};

/// The run in a folder, as its newest checkpoint or else its `run.json` describes it.
///
/// [`train`](crate::train) reads this itself. A program needs it only to learn the run's model or
/// settings beforehand.
///
/// ```no_run
/// use rushlight_models::ModelFiles;
/// use rushlight_train::{StoredRun, TrainSettings, train};
///
/// let mut settings = TrainSettings::new("", "run");
/// settings.resume = true;
/// if let Some(run) = StoredRun::to_resume(&settings, None)? {
///     let model = ModelFiles::open(run.model()?, |_download| {})?;
///     let ended = train(&model, &settings, &rushlight::Device::best()?, |_event| {})?;
/// }
/// # Ok::<(), rushlight::Error>(())
/// ```
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct StoredRun {
    pub(super) description: Description,
    pub(super) stage: Stage,
    /// Where it was read.
    pub(super) file: String,
}

/// How far a run has come, as `run.json` has it.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Stage {
    /// It has saved nothing, so another run may take its place.
    Started,
    /// It has saved a checkpoint.
    Saved,
    /// `model/` holds its result.
    Finished,
}

impl StoredRun {
    /// The run that `settings` would resume, if they say to and there is one. All ranks of `comm`
    /// call this together, and rank 0 alone reads the folder.
    pub fn to_resume(
        settings: &TrainSettings,
        comm: Option<&Communicator>,
    ) -> Result<Option<Self>> {
        let ranks = Ranks(comm);
        ranks.agree_to_resume(settings.resume)?;
        if !settings.resume {
            return Ok(None);
        }
        let stored = ranks.on_first(|| Self::read(&settings.out))?;
        // A whole command starts a run that saved nothing afresh, and owes it no setting.
        let is_whole = !settings.data.as_os_str().is_empty();
        Ok(stored.filter(|run| run.stage != Stage::Started || !is_whole))
    }

    fn read(folder: &Path) -> Result<Option<Self>> {
        if let Some(saved) = Saved::newest(folder.join(CHECKPOINTS))? {
            let description = Description::of_checkpoint(&saved)?;
            let file = saved.path.display().to_string();
            return Ok(Some(Self { description, stage: Stage::Saved, file }));
        }
        let file = folder.join(DESCRIPTION);
        let bytes = match fs::read(&file) {
            Ok(bytes) => bytes,
            Err(error)
                if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) =>
            {
                return Ok(None);
            }
            Err(error) => return Err(cannot("read", &file, error)),
        };
        let stored: Value =
            serde_json::from_slice(&bytes).map_err(|error| not_ours(&file, error))?;
        let description = Description::parse(&stored, &file)?;
        let stage = Stage::deserialize(&stored["stage"]).map_err(|error| not_ours(&file, error))?;
        Ok(Some(Self { description, stage, file: file.display().to_string() }))
    }

    /// The folder or the hub id of the model that the run started from.
    pub fn model(&self) -> Result<&Path> {
        self.input(self.description.inputs.model.as_deref(), "--model")
    }

    /// Gives `settings` the run's value of all that they leave as [`TrainSettings::new`] set it,
    /// for training on `device`. What is set afterwards counts as meant, even if it is a default.
    pub fn fill_in(&self, settings: &mut TrainSettings, device: Option<&Device>) -> Result<()> {
        self.fill_in_data(settings)?;
        if settings.is_filled_in {
            return Ok(());
        }
        settings.is_filled_in = true;
        self.fill_in_batch(settings);
        self.fill_in_dtype(settings, device);
        let Description { shaping, conditions, habits, .. } = &self.description;
        let unsaid = TrainSettings::new("", "");
        settings.length = settings.length.or(conditions.length);
        settings.seq = settings.seq.or(shaping.seq);
        settings.lr = settings.lr.or(Some(shaping.lr));
        settings.dropout = settings.dropout.or(shaping.dropout);
        fill(&mut settings.decay, unsaid.decay, shaping.schedule);
        fill(&mut settings.weight_decay, unsaid.weight_decay, shaping.weight_decay);
        fill(&mut settings.clip, unsaid.clip, shaping.clip);
        fill(&mut settings.seed, unsaid.seed, shaping.seed);
        fill(&mut settings.shuffle, unsaid.shuffle, shaping.shuffle);
        fill(&mut settings.from_scratch, unsaid.from_scratch, shaping.from_scratch);
        if settings.warmup.is_none() && settings.warmup_share == unsaid.warmup_share {
            match shaping.warmup {
                Warmup::Steps(steps) => settings.warmup = Some(steps),
                Warmup::Share(share) => settings.warmup_share = share,
            }
        }
        self.fill_in_lora(settings);
        settings.four_bits |= shaping.model["config"]["bits"] == 4;

        settings.eval_every = settings.eval_every.or(habits.eval_every);
        settings.save_every = settings.save_every.or(habits.save_every);
        settings.memory = settings.memory.or(habits.memory);
        settings.recompute = settings.recompute.or(habits.recompute);
        fill(&mut settings.keep, unsaid.keep, habits.keep.unwrap_or(unsaid.keep));
        settings.merge = settings.merge.or(habits.merge);
        settings.skip_bad_steps |= habits.skip_bad_steps;
        settings.shard_optimizer |= habits.shard_optimizer;
        Ok(())
    }

    fn fill_in_data(&self, settings: &mut TrainSettings) -> Result<()> {
        let inputs = &self.description.inputs;
        if settings.data.as_os_str().is_empty() {
            settings.data = self.input(inputs.data.as_deref(), "--data")?.to_owned();
        }
        if settings.validation == Validation::Auto {
            settings.validation = match &inputs.validation {
                Some(Validation::Data(path)) => {
                    Validation::Data(self.input(Some(path), "--val-data")?.to_owned())
                }
                Some(share) => share.clone(),
                None => return Err(self.lacks("--val-data")),
            };
        }
        // JSON cannot hold every path.
        let template: Option<PathBuf> = settings.reading.chat_template.take();
        let mut reading = json!(inputs.reading);
        overlay(&mut reading, json!(settings.reading));
        settings.reading = Reading::deserialize(reading).expect("both were readings");
        settings.reading.chat_template = template.or(settings.reading.chat_template.take());
        Ok(())
    }

    /// The two share out a step's rows, so one that is changed does not go with the other as stored.
    fn fill_in_batch(&self, settings: &mut TrainSettings) {
        let batch = self.description.conditions.batch;
        let accumulate = self.description.shaping.rows / batch;
        let keeps_batch = settings.batch.is_none_or(|given| given == batch);
        if keeps_batch && [1, accumulate].contains(&settings.accumulate) {
            (settings.batch, settings.accumulate) = (Some(batch), accumulate);
        }
    }

    /// A dtype that was left to one device is left to another one too, which may lack it.
    fn fill_in_dtype(&self, settings: &mut TrainSettings, device: Option<&Device>) {
        let conditions = &self.description.conditions;
        let is_fp8 = conditions.dtype == "fp8";
        let named = [DType::F32, DType::BF16, DType::F16]
            .into_iter()
            .find(|dtype| dtype.to_string() == conditions.dtype);
        let dtype = if is_fp8 { Some(DType::BF16) } else { named };
        let is_needed = match (&conditions.dtype_left_to, device) {
            (Some(chooser), Some(device)) => {
                *chooser == device_name(device) && dtype != Some(device.info().fastest_dtype())
            }
            _ => true,
        };
        if is_needed && settings.dtype.is_none() && !settings.fp8 {
            (settings.dtype, settings.fp8) = (dtype, is_fp8);
        }
    }

    fn fill_in_lora(&self, settings: &mut TrainSettings) {
        #[derive(Deserialize)]
        struct Stored {
            rank: usize,
            alpha: f64,
            dropout: f64,
            targets: Vec<String>,
        }
        let stored = Stored::deserialize(&self.description.shaping.model["config"]["lora"]);
        let Ok(stored) = stored else { return };
        let lora = settings.lora.get_or_insert_with(|| Lora::new(stored.rank));
        let unsaid = Lora::new(lora.rank);
        lora.alpha = lora.chosen_alpha().unwrap_or(stored.alpha);
        fill(&mut lora.dropout, unsaid.dropout, stored.dropout);
        fill(&mut lora.targets, unsaid.targets, stored.targets);
    }

    /// A stored path, or an error that asks for `flag` in its place.
    fn input<'a>(&self, path: Option<&'a Path>, flag: &str) -> Result<&'a Path> {
        let path = path.ok_or_else(|| self.lacks(flag))?;
        if path.is_absolute() && !path.exists() {
            return Err(invalid(format_args!(
                "the run's {flag} was {}, which is gone; say with {flag} where it is",
                path.display()
            )));
        }
        Ok(path)
    }

    fn lacks(&self, flag: &str) -> rushlight::Error {
        invalid(format_args!("{} does not say what the run's {flag} was; give it again", self.file))
    }
}

impl Description {
    /// Writes `run.json`, which outlasts the checkpoints.
    pub(super) fn store(&self, stage: Stage, folder: &RunFolder) -> Result<()> {
        let mut stored = json!(self);
        stored["stage"] = json!(stage);
        folder.write_description(&format!("{stored:#}\n"))
    }
}

fn fill<T: PartialEq>(setting: &mut T, unsaid: T, stored: T) {
    if *setting == unsaid {
        *setting = stored;
    }
}

/// Writes all of `given` that is not null, false or empty over `stored`.
fn overlay(stored: &mut Value, given: Value) {
    match given {
        Value::Null | Value::Bool(false) => {}
        Value::Array(items) if items.is_empty() => {}
        Value::Object(fields) if stored.is_object() => {
            fields.into_iter().for_each(|(key, value)| overlay(&mut stored[key], value));
        }
        said => *stored = said,
    }
}
