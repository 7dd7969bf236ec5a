//! Sets a run up, from its settings or from a checkpoint.

mod answering;
mod bad_steps;
mod card;
mod comparison;
mod description;
mod divergence;
mod examiner;
mod passes;
mod planning;
mod profiling;
mod progress;
mod ranks;
mod reference;
mod reporting;
mod rewarding;
mod room;
mod run;
mod saving;
mod selection;
mod stored;
#[cfg(test)]
mod tests;
mod validation;
mod version_1;
mod vigil;
mod votes;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use rushlight::comm::Communicator;
use rushlight::nn::Module;
use rushlight::{DType, Device, Result, Sharding};
use rushlight_models::{ModelFiles, Room};

pub(crate) use self::planning::plan_ahead;
use self::planning::{Loaded, Planning};
use self::progress::Progress;
use self::ranks::Ranks;
use self::run::{Completed, Run};
use self::selection::{Cadence, PASSES_IN_A_STEP, PASSES_IN_AN_ANSWER, Standing};
use self::stored::Stage;
pub use self::stored::StoredRun;
use crate::data::Prompt;
use crate::errors::invalid;
use crate::memory::Choice;
use crate::objective::erased::{AnyObjective, erase};
use crate::order::Order;
use crate::passes::{Packer, Share};
use crate::report::Report;
use crate::run_folder::RunFolder;
use crate::task::{Model, Recipe, Set, Setup, Unsplit, check_fp8};
use crate::{Event, Metrics, Objective, Speed, Status, Summary, Task, TrainSettings, trace_file};

const START_AGAIN: &str = "start again in another --out, with a lower --lr or sound weights";

/// How a run ended.
#[must_use]
pub enum Ended {
    /// Every step is taken, or the patience is spent, and the model is saved.
    Finished(Box<Trained>),
    /// [`TrainSettings::interrupt`] was set, and [`TrainSettings::resume`] continues from here.
    #[non_exhaustive]
    Interrupted {
        /// The last step, of which a checkpoint is saved, or 0 if this start was still scoring or grading with the starting weights.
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
    /// What `summary.json` says, such as the selected step and its validation figures.
    pub summary: Summary,
    /// The steady speed, unless a resumed run had no step left to take.
    pub speed: Option<Speed>,
}

impl Trained {
    /// The model with the selected weights, if `M` is its objective's [type](Objective::Model) and
    /// they were not sharded.
    pub fn model<M: std::any::Any>(&self) -> Option<&M> {
        if self.model.is_sharded() { None } else { self.model.as_own() }
    }
}

/// Trains a model on the data, and writes `metrics.jsonl`, `tensorboard/`, `checkpoints/`, `model/`,
/// `summary.json` and `report.html` to the run's folder.
///
/// A folder that already holds a run is refused, unless the settings say to resume it. A step whose
/// loss or gradient is not finite changes no weight and ends the run with an error, unless the
/// settings say to pass over it. A run that has diverged by its end is an error and saves no model.
pub fn train(
    model: &ModelFiles,
    settings: &TrainSettings,
    device: &Device,
    mut on_event: impl FnMut(Event<'_>),
) -> Result<Ended> {
    let ended = train_as(Ranks(None), None, Some(model), settings, device, &mut on_event)?;
    Ok(ended.expect("the only rank is the first"))
}

/// [`train`] with an objective of your own. `model` is the Hugging Face model that it starts from, if any.
///
/// An objective is not given the settings, so those that only a task reads are refused: a teacher,
/// its bits, the generations, and any `beta` but the one that it [describes](Objective::describe), as
/// [`Dpo`](crate::objectives::Dpo) does. If yours has a use for one, take that out of the settings.
pub fn train_with(
    objective: impl Objective,
    model: Option<&ModelFiles>,
    settings: &TrainSettings,
    device: &Device,
    mut on_event: impl FnMut(Event<'_>),
) -> Result<Ended> {
    refuse_ignored(settings, objective.describe()["beta"].as_f64())?;
    let ended =
        train_as(Ranks(None), Some(erase(objective)), model, settings, device, &mut on_event)?;
    Ok(ended.expect("the only rank is the first"))
}

/// Refuses the settings that would not reach an objective that is made already, with `own_beta`.
fn refuse_ignored(settings: &TrainSettings, own_beta: Option<f64>) -> Result<()> {
    let guidance = &settings.guidance;
    let flags = [
        ("--beta", guidance.beta.is_some() && guidance.beta != own_beta),
        ("--teacher", guidance.teacher.is_some()),
        ("--teacher-bits", guidance.teacher_bits.is_some()),
        ("--generations", settings.shaping.generations.is_some()),
    ];
    match flags.iter().find(|(_, is_ignored)| *is_ignored) {
        Some((flag, _)) => Err(invalid(format_args!(
            "{flag} would be ignored, since the objective that train_with is given has its own settings; leave it out"
        ))),
        None => Ok(()),
    }
}

/// [`train`] as one of the ranks of `comm`, who all call this with the same model, data and settings.
///
/// Each takes its share of every step's rows. Rank 0 alone uses the run's folder, but for the shares
/// of a checkpoint under [`Habits::shard_weights`](crate::Habits::shard_weights). The others return `None` from a finished run. An interrupt of any rank stops all. `comm` is closed at the
/// end, or aborted.
pub fn train_among(
    comm: &Communicator,
    model: &ModelFiles,
    settings: &TrainSettings,
    mut on_event: impl FnMut(Event<'_>),
) -> Result<Option<Ended>> {
    comm.start();
    comm.set_interrupt(Some(settings.interrupt.clone()));
    let ended =
        train_as(Ranks(Some(comm)), None, Some(model), settings, comm.device(), &mut on_event);
    let ended = ended.inspect_err(|error| comm.abort(error.clone()))?;
    comm.close()?;
    Ok(ended)
}

fn train_as(
    ranks: Ranks<'_>,
    objective: Option<Box<dyn AnyObjective>>,
    model: Option<&ModelFiles>,
    settings: &TrainSettings,
    device: &Device,
    on_event: &mut dyn FnMut(Event<'_>),
) -> Result<Option<Ended>> {
    // The cheap checks come first, so that a mistake is found before the weights are downloaded.
    settings.check()?;
    let mut folder = if ranks.is_first() {
        Some(RunFolder::claim(settings.out()?, settings.resume)?)
    } else {
        None
    };
    let stored = StoredRun::to_resume(settings, ranks.0)?;
    let settings = &completed(settings, stored.as_ref(), device)?;
    if let Some(folder) = &folder {
        folder.check_apart(model, settings)?;
        if let Some(trace) = &settings.profile {
            trace_file::check(trace, device)?;
        }
    }
    let dtype = settings.computing.dtype_on(device);
    check_fp8(settings.computing.is_fp8(), dtype, device)?;
    ranks.agree_to_shard(&settings.habits)?;
    settings.check_sharding(ranks.size())?;
    let setup =
        Unsplit::read(objective, model, settings, on_event)?.split(settings, dtype, on_event)?;
    let mut job = Job::load(setup, model, settings, stored.as_ref(), ranks, device, on_event)?;
    ranks.agree(|| job.common_ground())?;
    ranks.check_batch_norm(&job.model, job.recipe.batch)?;
    let finished = ranks.on_first(|| {
        let tidied = folder.as_ref().filter(|folder| folder.count_checkpoints() == 0);
        let Some(folder) = tidied else { return Ok(None) };
        job.take_up_tidied(folder, stored.as_ref(), on_event)
    })?;
    let completed = match finished {
        Some(progress) => Completed {
            progress,
            speed: None,
            status: Status::Finished,
            failure: None,
            is_tidied: true,
        },
        None if job.score_for_reference(folder.as_ref(), stored.as_ref(), on_event)?.is_break() => {
            return Ok(Some(Ended::Interrupted { step: 0 }));
        }
        None => match Run::start(&job, folder.as_mut(), on_event).and_then(Run::complete)? {
            Some(completed) => completed,
            None => return Ok(Some(Ended::Interrupted { step: 0 })),
        },
    };
    let reported = folder.as_ref().map(|folder| job.report(folder, &completed));
    let Completed { progress: Progress { last, .. }, speed, status, failure, .. } = completed;
    if let Some(problem) = failure {
        // A rank that failed sooner could end rank 0 before it has written the report.
        ranks.on_first(|| Ok(()))?;
        return Err(invalid(problem));
    }
    if status == Status::Interrupted {
        return Ok(Some(Ended::Interrupted { step: last.step }));
    }
    let Some((folder, (summary, report))) = folder.zip(reported) else { return Ok(None) };
    let Job { model, .. } = job;
    model.eval();
    let folder = folder.result(settings.habits.no_merge);
    Ok(Some(Ended::Finished(Box::new(Trained { model, report, folder, last, summary, speed }))))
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
    files: Option<&'a ModelFiles>,
    settings: &'a TrainSettings,
    ranks: Ranks<'a>,
    task: Option<Task>,
    model: Model,
    training: Set,
    validation: Option<Set>,
    /// The validation prompts that the model answers: all with a grader, and else a few.
    prompts: Vec<Prompt>,
    recipe: Recipe,
    dtype: DType,
    cadence: Cadence,
    choice: Choice,
    packer: Packer,
    /// Those of the packer's sizes that the run's steps have.
    sizes: BTreeSet<Room>,
}

impl<'a> Job<'a> {
    fn load(
        mut setup: Setup,
        files: Option<&'a ModelFiles>,
        settings: &'a TrainSettings,
        stored: Option<&StoredRun>,
        ranks: Ranks<'a>,
        device: &Device,
        on_event: &mut dyn FnMut(Event<'_>),
    ) -> Result<Self> {
        let (recipe, conditions) = (&mut setup.recipe, &settings.conditions);
        // Version 1 stored only its steps. If they are the default epochs', it evaluated after each.
        if let Some(steps) = stored.map(|run| run.description.steps)
            && conditions.steps.or(conditions.epochs).is_none()
            && steps != recipe.steps
        {
            (recipe.steps, recipe.epochs) = (steps, None);
        }
        let (steps, warmup) = (recipe.steps, settings.shaping.warmup().steps_in(recipe.steps));
        if warmup >= steps {
            log::warn!(
                "the run's {steps} steps end within its warm-up of {warmup}, before --lr is reached"
            );
        }
        let validation_rows = setup.validation.as_ref().map_or(0, |set| set.count());
        if settings.habits.patience.is_some() && validation_rows == 0 {
            return Err(invalid(
                "--patience counts evaluations, and the run has no validation data",
            ));
        }
        let graded = if settings.grading.is_on() { setup.prompts.len() } else { 0 };
        let cost = match setup.training.rows.prompts() {
            // Its steps write answers too, several to each prompt.
            Some(prompts) => (graded * PASSES_IN_A_STEP).div_ceil(prompts.generations),
            None => validation_rows + graded * PASSES_IN_AN_ANSWER,
        };
        let cadence =
            Cadence::new(settings.habits.eval_every, recipe, setup.training.count(), cost);

        if ranks.sharding(&settings.habits).is_some() {
            // Rank 0 cannot answer alone.
            setup.prompts.clear();
        }
        let planning = Planning {
            setup: &setup,
            settings,
            stored,
            ranks,
            share: ranks.share(&settings.habits),
        };
        let Loaded { mut model, choice, packer, sizes } = planning.load(files, device, on_event)?;
        let Setup {
            task,
            preprocessor,
            training,
            validation,
            prompts,
            recipe,
            dtype,
            is_templated,
            ..
        } = setup;
        model.preprocessor = preprocessor;
        if settings.fitting.lora.is_some() {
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
            task,
            model,
            training,
            validation,
            prompts,
            recipe,
            dtype,
            cadence,
            choice,
            packer,
            sizes,
        })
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
        if finished.is_none_or(|run| run.description.steps != self.recipe.steps) {
            return Err(folder.cannot_resume());
        }
        let result = folder.result(self.settings.habits.no_merge);
        // A run that ran out of patience ended sooner.
        let summary =
            Summary::read(folder.path()).ok().flatten().filter(|it| it.status == Status::Finished);
        let steps = summary.map_or(self.recipe.steps, |summary| summary.last_step);
        let (last, skipped_steps) = folder.finished(steps, &result)?;
        if stored.is_some_and(|run| {
            run.description.settings.habits.select() != self.settings.habits.select()
        }) {
            return Err(invalid(
                "the run's checkpoints are deleted, so it has no other weights to --select",
            ));
        }
        if !changes.is_empty() {
            log::warn!("the run is finished, so this changes nothing: {}", changes.join("; "));
        }
        if !self.model.is_sharded() {
            self.model.reload(self.files, &result, self.dtype)?;
        }
        on_event(self.started(steps)?);
        Ok(Some(Progress {
            first: None,
            last,
            skipped_steps,
            loss_scale: None,
            is_unrewarded: false,
            standing: Standing::default(),
        }))
    }

    fn started(&self, done: usize) -> Result<Event<'static>> {
        let classes = self.training.label_names().len();
        Ok(Event::Started {
            parameters: self.model.num_parameters()?,
            trainable: self.model.trainable()?,
            classes: (classes > 0).then_some(classes),
            scored_noun: self.training.scored_noun(),
            unit: self.training.unit(),
            train_scored: self.training.scored(),
            validation_scored: self.validation.as_ref().map_or(0, |examples| examples.scored()),
            steps: self.recipe.steps,
            done,
            rows: self.recipe.rows,
            seq: self.recipe.seq,
        })
    }

    fn sharding(&self) -> Option<&'a Sharding> {
        self.ranks.sharding(&self.settings.habits)
    }

    fn share(&self) -> Share {
        self.ranks.share(&self.settings.habits)
    }

    fn order(&self) -> Order {
        Order::of(self.training.count(), self.recipe.rows, self.settings)
    }

    /// The rows to evaluate on after `step`, if that is due.
    fn validation_after(&self, step: usize) -> Option<&Set> {
        let set = self.validation.as_ref()?;
        (step == self.recipe.steps || self.cadence.is_due_after(step)).then_some(set)
    }
}
