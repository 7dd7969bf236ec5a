//! The run that a folder holds, from which a resume takes what it leaves unsaid.

use std::io::ErrorKind;
use std::path::Path;

use rushlight::checkpoint::Saved;
use rushlight::comm::Communicator;
use rushlight::{Device, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::description::{Description, device_name, not_ours};
use super::ranks::Ranks;
use super::version_1;
use crate::errors::{cannot, invalid};
use crate::run_folder::{CHECKPOINTS, DESCRIPTION, RunFolder, is_run_folder, read_whole};
use crate::settings::fill;
use crate::{Bits, Computing, Conditions, Fitting, Guidance, Precision, TrainSettings};

/// The run in a folder, as its newest checkpoint or else its `run.json` describes it.
///
/// [`train`](crate::train) reads this itself. A program needs it only to learn the run's model or
/// settings beforehand.
///
/// ```no_run
/// use rushlight_models::ModelFiles;
/// use rushlight_train::{StoredRun, TrainSettings, train};
///
/// let mut settings = TrainSettings::default();
/// (settings.out, settings.resume) = (Some("run".into()), true);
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
        let stored = ranks.on_first(|| Self::read(settings.out()?))?;
        // A whole command starts a run that saved nothing afresh, and owes it no setting.
        let is_whole = !settings.data.is_empty();
        Ok(stored.filter(|run| run.stage != Stage::Started || !is_whole))
    }

    /// The run that `model` is, or is the result or a checkpoint of.
    pub(crate) fn of_model(model: &Path) -> Result<Option<Self>> {
        let Ok(path) = model.canonicalize() else { return Ok(None) };
        let levels = match path.file_name().and_then(|name| name.to_str()) {
            _ if path.is_file() => 2,
            Some("model" | "adapter") if !is_run_folder(&path) => 1,
            _ => 0,
        };
        match path.ancestors().nth(levels) {
            Some(folder) if folder.join(DESCRIPTION).exists() => Self::read(folder),
            _ => Ok(None),
        }
    }

    pub(crate) fn guidance(&self) -> &Guidance {
        &self.description.settings.guidance
    }

    /// The description of its starting model.
    pub(crate) fn start(&self) -> &Value {
        &self.description.start
    }

    /// The model that it started from, as the reference of its result.
    pub(crate) fn reference(&self) -> Result<&Path> {
        let Description { model, settings, .. } = &self.description;
        let cause = match model {
            _ if settings.shaping.from_scratch => "was never saved",
            Some(path) if !is_gone(path) => return Ok(path),
            _ => "is not there",
        };
        Err(invalid(format_args!(
            "the model that the run of {} started from {cause}; name one with --reference",
            self.file
        )))
    }

    fn read(folder: &Path) -> Result<Option<Self>> {
        if let Some(saved) = Saved::newest(folder.join(CHECKPOINTS))? {
            let description = Description::of_checkpoint(&saved)?;
            let file = saved.path.display().to_string();
            return Ok(Some(Self { description, stage: Stage::Saved, file }));
        }
        let file = folder.join(DESCRIPTION);
        let bytes = match read_whole(&file) {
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
        self.input(self.description.model.as_deref(), "--model")
    }

    /// Gives `settings` the run's value of all that they leave unsaid, for training on `device`.
    pub fn fill_in(&self, settings: &mut TrainSettings, device: Option<&Device>) -> Result<()> {
        let stored = &self.description.settings;
        self.fill_in_data(settings)?;
        self.fill_in_conditions(&mut settings.conditions);
        self.fill_in_dtype(&mut settings.computing, device);
        settings.computing.memory = settings.computing.memory.or(stored.computing.memory);
        fill(&mut settings.shaping, &stored.shaping);
        self.fill_in_guidance(&mut settings.guidance)?;
        fill(&mut settings.habits, &stored.habits);
        settings.grading.fill(&stored.grading);
        fill(&mut settings.sampling, &stored.sampling);
        fill(&mut settings.fitting, &self.fitting());
        Ok(())
    }

    fn fill_in_data(&self, settings: &mut TrainSettings) -> Result<()> {
        let stored = &self.description.settings;
        if settings.data.is_empty() {
            self.input(stored.data.first().map(|it| &**it), "--data")?;
            stored.data.iter().try_for_each(|path| self.input(Some(path), "--data").map(drop))?;
            settings.data.clone_from(&stored.data);
        }
        if settings.val_data.is_none() && settings.val_fraction.is_none() {
            settings.val_fraction = stored.val_fraction;
            if stored.val_data.is_some() || self.description.lacks_val_data {
                settings.val_data =
                    Some(self.input(stored.val_data.as_deref(), "--val-data")?.to_owned());
            }
        }
        // JSON cannot hold every path.
        let template = settings.reading.chat_template.take();
        fill(&mut settings.reading, &stored.reading);
        settings.reading.chat_template = template.or(settings.reading.chat_template.take());
        Ok(())
    }

    fn fill_in_guidance(&self, guidance: &mut Guidance) -> Result<()> {
        let stored = self.guidance();
        if guidance.teacher.is_none() && stored.teacher.is_some() {
            guidance.teacher = Some(self.input(stored.teacher.as_deref(), "--teacher")?.to_owned());
        }
        guidance.beta = guidance.beta.or(stored.beta);
        guidance.teacher_bits = guidance.teacher_bits.or(stored.teacher_bits);
        Ok(())
    }

    fn fill_in_conditions(&self, conditions: &mut Conditions) {
        let Description { settings, batch, rows, .. } = &self.description;
        if conditions.steps.is_none() && conditions.epochs.is_none() {
            (conditions.steps, conditions.epochs) =
                (settings.conditions.steps, settings.conditions.epochs);
        }
        // The two share out a step's rows, so another batch does not go with the stored accumulation.
        if conditions.batch.get_or_insert(*batch) == batch {
            conditions.accumulate.get_or_insert(rows / batch);
        }
    }

    /// A dtype that was left to one device is left to another one too, which may lack it.
    fn fill_in_dtype(&self, computing: &mut Computing, device: Option<&Device>) {
        let Description { dtype, dtype_left_to, .. } = &self.description;
        let is_needed = match (dtype_left_to, device) {
            (Some(chooser), Some(device)) => {
                *chooser == device_name(device)
                    && *dtype != device.info().fastest_dtype().to_string()
            }
            _ => true,
        };
        if is_needed && computing.dtype.is_none() {
            computing.dtype = Precision::deserialize(json!(dtype)).ok();
        }
    }

    /// With the LoRA and the bits that the model had, where the settings left those to it.
    fn fitting(&self) -> Fitting {
        let (mut fitting, config) =
            (self.description.settings.fitting.clone(), &self.description.start["config"]);
        let lora = &config["lora"];
        fitting.lora = lora["rank"].as_u64().map(|rank| rank as usize);
        (fitting.lora_alpha, fitting.lora_dropout) =
            (lora["alpha"].as_f64(), lora["dropout"].as_f64());
        fitting.lora_targets = Vec::deserialize(&lora["targets"]).unwrap_or_default();
        fitting.bits = (config["bits"] == 4).then_some(Bits::Four);
        fitting
    }

    /// A stored path, or an error that asks for `flag` in its place.
    fn input<'a>(&self, path: Option<&'a Path>, flag: &str) -> Result<&'a Path> {
        let Some(path) = path else {
            return Err(invalid(format_args!(
                "{} does not say what the run's {flag} was; give it again",
                self.file
            )));
        };
        if is_gone(path) {
            return Err(invalid(format_args!(
                "the run's {flag} was {}, which is gone; say with {flag} where it is",
                path.display()
            )));
        }
        Ok(path)
    }
}

/// A stored path is absolute, unless it names something on the hub.
fn is_gone(path: &Path) -> bool {
    path.is_absolute() && !path.exists()
}

impl Description {
    pub(super) fn of_checkpoint(saved: &Saved) -> Result<Self> {
        if saved.settings.get("version").is_some() {
            return Self::parse(&saved.settings, &saved.path);
        }
        version_1::migrate(saved)
            .map_err(|error| not_ours(&saved.path, error))?
            .checked(&saved.path)
    }

    /// Writes `run.json`, which outlasts the checkpoints.
    pub(super) fn store(&self, stage: Stage, folder: &RunFolder) -> Result<()> {
        let mut stored = json!(self);
        stored["stage"] = json!(stage);
        folder.write_description(&format!("{stored:#}\n"))
    }
}
