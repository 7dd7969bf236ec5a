//! Sets a run up, from its settings or from a checkpoint.

mod bad_steps;
mod comparison;
mod description;
mod divergence;
mod passes;
mod planning;
mod profiling;
mod ranks;
mod reporting;
mod room;
mod run;
mod saving;
mod stored;
#[cfg(test)]
mod tests;
mod validation;
mod version_1;
mod votes;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use rushlight::comm::Communicator;
use rushlight::nn::Module;
use rushlight::{DType, Device, Result};
use rushlight_models::{ModelFiles, Room};

use self::planning::Planning;
pub(crate) use self::planning::plan_alone;
use self::ranks::Ranks;
use self::run::{Completed, Progress, Run};
use self::stored::Stage;
pub use self::stored::StoredRun;
use crate::errors::invalid;
use crate::memory::{Choice, Planned};
use crate::order::Order;
use crate::report::Report;
use crate::run_folder::RunFolder;
use crate::task::{Examples, Model, Packer, Recipe, Setup};
use crate::{Event, Length, Metrics, Speed, TrainSettings, trace_file};

const START_AGAIN: &str = "start again in another --out, with a lower --lr or sound weights";

/// How a run ended.
#[must_use]
pub enum Ended {
    /// Every step is taken and the model is saved.
    Finished(Box<Trained>),
    /// [`TrainSettings::interrupt`] was set, and [`TrainSettings::resume`] continues from here.
    #[non_exhaustive]
    Interrupted {
        /// The last step, of which a checkpoint is saved.
        step: usize,
    },
}

/// A finished run.
#[non_exhaustive]
pub struct Trained {
    pub(crate) model: Model,
    report: Option<Report>,
    /// The Hugging Face folder that the model was saved in, or its adapter if it was not merged.
    pub folder: PathBuf,
    /// The last step's metrics.
    pub last: Metrics,
    /// How many steps were passed over because they were not finite.
    pub skipped_steps: usize,
    /// The steady speed, unless a resumed run had no step left to take.
    pub speed: Option<Speed>,
}

/// Trains a model on the data, and writes `metrics.jsonl`, `tensorboard/`, `checkpoints/`, `model/`
/// and `report.html` to the run's folder.
///
/// A folder that already holds a run is refused, unless the settings say to resume it. A step whose
/// loss or gradient is not finite changes no weight and ends the run with an error, unless the
/// settings say to pass over it. A run that has diverged by its end is an error, and saves no model.
pub fn train(
    model: &ModelFiles,
    settings: &TrainSettings,
    device: &Device,
    mut on_event: impl FnMut(Event<'_>),
) -> Result<Ended> {
    let ended = train_as(Ranks(None), model, settings, device, &mut on_event)?;
    Ok(ended.expect("the only rank is the first"))
}

/// [`train`] as one of the ranks of `comm`, who all call this with the same model, data and settings.
///
/// Each takes its share of every step's rows. Rank 0 alone uses the run's folder, and the others
/// return `None` from a finished run. An interrupt of any rank stops all. `comm` is closed at the
/// end, or aborted.
pub fn train_among(
    comm: &Communicator,
    model: &ModelFiles,
    settings: &TrainSettings,
    mut on_event: impl FnMut(Event<'_>),
) -> Result<Option<Ended>> {
    comm.start();
    comm.set_interrupt(Some(settings.interrupt.clone()));
    let ended = train_as(Ranks(Some(comm)), model, settings, comm.device(), &mut on_event);
    let ended = ended.inspect_err(|error| comm.abort(error.clone()))?;
    comm.close().map(|()| ended)
}

fn train_as(
    ranks: Ranks<'_>,
    model: &ModelFiles,
    settings: &TrainSettings,
    device: &Device,
    mut on_event: &mut dyn FnMut(Event<'_>),
) -> Result<Option<Ended>> {
    // The cheap checks come first, so that a mistake is found before the weights are downloaded.
    settings.check()?;
    let claim = || RunFolder::claim(&settings.out, settings.resume);
    let mut folder = ranks.is_first().then(claim).transpose()?;
    let stored = StoredRun::to_resume(settings, ranks.0)?;
    let settings = &completed(settings, stored.as_ref(), device)?;
    if let Some(folder) = &folder {
        folder.check_apart(model, settings)?;
        if let Some(trace) = &settings.profile {
            trace_file::check(trace, device)?;
        }
    }
    let setup = Setup::read(model, settings, device, &mut on_event)?;
    let mut job = Job::load(setup, model, settings, stored.as_ref(), ranks, device, on_event)?;
    ranks.agree(|| job.common_ground())?;
    ranks.check_batch_norm(&job.model, job.recipe.batch)?;
    let finished = ranks.on_first(|| {
        let tidied = folder.as_ref().filter(|folder| folder.count_checkpoints() == 0);
        let Some(folder) = tidied else { return Ok(None) };
        job.take_up_tidied(folder, stored.as_ref(), on_event)
    })?;
    let Completed { progress, speed, divergence } = match finished {
        Some(progress) => Completed { progress, speed: None, divergence: None },
        None => Run::start(&job, folder.as_mut(), on_event).and_then(Run::complete)?,
    };
    let Progress { last, skipped_steps, .. } = progress;
    let report = folder.as_ref().and_then(|folder| job.report(folder, &last, speed));
    if let Some(sign) = divergence {
        // A rank that failed sooner could end rank 0 before it has written the report.
        ranks.on_first(|| Ok(()))?;
        return Err(invalid(format_args!(
            "the run has diverged, so its model was not saved: {sign}; {START_AGAIN}"
        )));
    }
    if last.step < job.steps {
        return Ok(Some(Ended::Interrupted { step: last.step }));
    }
    let Some(folder) = folder else { return Ok(None) };
    let Job { model, .. } = job;
    model.eval();
    let folder = folder.result(settings.no_merge());
    Ok(Some(Ended::Finished(Box::new(Trained {
        model,
        report,
        folder,
        last,
        skipped_steps,
        speed,
    }))))
}

/// `settings`, with what they leave to a `stored` run.
fn completed(
    settings: &TrainSettings,
    stored: Option<&StoredRun>,
    device: &Device,
) -> Result<TrainSettings> {
    let mut settings = settings.clone();
    if let Some(stored) = stored {
        stored.fill_in(&mut settings, Some(device))?;
        settings.check()?;
    }
    Ok(settings)
}

/// The model and the data of a run, and its settings with the defaults filled in.
struct Job<'a> {
    files: &'a ModelFiles,
    settings: &'a TrainSettings,
    ranks: Ranks<'a>,
    model: Model,
    training: Box<dyn Examples>,
    validation: Option<Box<dyn Examples>>,
    recipe: Recipe,
    dtype: DType,
    steps: usize,
    eval_every: usize,
    choice: Choice,
    packer: Packer,
    /// Those of the packer's sizes that the run's steps have.
    sizes: BTreeSet<Room>,
}

impl<'a> Job<'a> {
    fn load(
        mut setup: Setup,
        files: &'a ModelFiles,
        settings: &'a TrainSettings,
        stored: Option<&StoredRun>,
        ranks: Ranks<'a>,
        device: &Device,
        on_event: &mut dyn FnMut(Event<'_>),
    ) -> Result<Self> {
        let recipe = &mut setup.recipe;
        let epoch = setup.training.count().div_ceil(recipe.rows);
        let steps_and_interval = |length| match length {
            Length::Steps(steps) => (steps, steps),
            Length::Epochs(epochs) => (epochs.saturating_mul(epoch), epoch),
        };
        // Version 1 stored only its steps. If they are the default epochs', it evaluated after each.
        if let Some(steps) = stored.map(|run| run.description.conditions.steps)
            && settings.length.is_none()
            && steps != steps_and_interval(recipe.length).0
        {
            recipe.length = Length::Steps(steps);
        }
        let (steps, eval_every) = steps_and_interval(recipe.length);
        if let Some(warmup) = settings.warmup.filter(|&warmup| warmup >= steps) {
            log::warn!(
                "the run's {steps} steps end within its warm-up of {warmup}, before --lr is reached"
            );
        }
        let eval_every = settings.eval_every.unwrap_or(eval_every);

        let planning = Planning { setup: &setup, settings, stored, ranks };
        let (mut model, Planned { choice, packer, .. }, sizes) =
            planning.load(files, steps, device, on_event)?;
        let Setup { preprocessor, training, validation, recipe, dtype, is_templated, .. } = setup;
        model.preprocessor = Some(preprocessor);
        if settings.lora.is_some() {
            model.keep_adapter_apart()?;
        }
        if let Some(is_templated) = is_templated {
            model.learn_answers(validation.as_ref().unwrap_or(&training).content(0), is_templated);
        }
        model.train();
        Ok(Self {
            files,
            settings,
            ranks,
            model,
            training,
            validation,
            recipe,
            dtype,
            steps,
            eval_every,
            choice,
            packer,
            sizes,
        })
    }

    /// What `--dtype` calls it.
    fn precision(&self) -> String {
        if self.settings.fp8 { "fp8".into() } else { self.dtype.to_string() }
    }

    /// Where there is no checkpoint, refuses to pass for the run whose checkpoints were deleted, and
    /// takes its model if it had finished. `None` means that the run starts afresh.
    fn take_up_tidied(
        &mut self,
        folder: &RunFolder,
        stored: Option<&StoredRun>,
        on_event: &mut dyn FnMut(Event<'_>),
    ) -> Result<Option<Progress>> {
        let stored = stored.filter(|run| run.stage != Stage::Started);
        let mut changes = Vec::new();
        if let Some(run) = stored {
            changes = self.differences_from(&run.description)?.check(Path::new(&run.file))?;
        }
        if !folder.has_results() {
            return Ok(None);
        }
        let finished = stored.filter(|run| run.stage == Stage::Finished);
        if finished.is_none_or(|run| run.description.conditions.steps != self.steps) {
            return Err(folder.cannot_resume());
        }
        let result = folder.result(self.settings.no_merge());
        let (last, skipped_steps) = folder.finished(self.steps, &result)?;
        if !changes.is_empty() {
            log::warn!("the run is finished, so this changes nothing: {}", changes.join("; "));
        }
        self.model.reload(self.files, &result, self.dtype)?;
        on_event(self.started(self.steps)?);
        Ok(Some(Progress { first: None, last, skipped_steps, loss_scale: None }))
    }

    fn started(&self, done: usize) -> Result<Event<'static>> {
        Ok(Event::Started {
            parameters: self.model.num_parameters()?,
            trainable: self.model.trainable()?,
            classes: self.model.classes().map(<[_]>::len),
            train_scored: self.training.scored(),
            validation_scored: self.validation.as_ref().map_or(0, |examples| examples.scored()),
            steps: self.steps,
            done,
            rows: self.recipe.rows,
            seq: self.recipe.seq,
        })
    }

    fn order(&self) -> Order {
        Order::of(self.training.count(), self.recipe.rows, self.settings)
    }

    /// The rows to evaluate on after `step`, if that is due.
    fn validation_after(&self, step: usize) -> Option<&dyn Examples> {
        self.validation
            .as_deref()
            .filter(|_| step == self.steps || step.is_multiple_of(self.eval_every))
    }
}
