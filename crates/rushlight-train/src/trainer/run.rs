//! The training loop.
//!
//! What a run leaves on disk is written in one order: a step's metrics, then its checkpoint, then
//! the model. Whenever the run is killed, the newest checkpoint therefore has all its metrics, and
//! is enough to make the rest again.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use rushlight::comm::{DataParallel, ReduceOp};
use rushlight::{Result, Tensor};

use super::bad_steps::BadSteps;
use super::examiner::{Examiner, Halt};
use super::profiling::ProfileWindow;
use super::progress::Progress;
use super::rewarding::Rewarded;
use super::saving::Saving;
use super::selection::{Evaluated, Standing};
use super::votes::{Ballot, Decisions};
use super::{Job, START_AGAIN};
use crate::errors::invalid;
use crate::feed::Feed;
use crate::order::Order;
use crate::run_folder::RunFolder;
use crate::settings::Stepping;
use crate::speed::{Stopwatch, Work};
use crate::step::{InFlight, Outcome, Stepper};
use crate::task::{Set, StepInput};
use crate::{Event, GradedAnswer, Metrics, Speed, Status};

/// The first steps compile and tune, so they are waited for and left out of the steady speed.
const SETTLING_STEPS: usize = 2;
const DEFAULT_TIME_BETWEEN_SAVES: Duration = Duration::from_secs(600);
/// After so many steps, a run of GRPO that has learned nothing says so.
const PATIENCE_WITHOUT_REWARD: usize = 10;
const UNREWARDED: &str =
    "no two answers to a prompt have had different rewards, so there is nothing to learn from";
const TO_GET_REWARDED: &str = "Check the grader with `eval`; if the model is never right, start a new run with easier prompts or a higher --max-tokens or --generations, or tune it on some answers first.";

/// A run that has taken its last step, or was interrupted.
pub(super) struct Completed {
    pub progress: Progress,
    pub speed: Option<Speed>,
    pub status: Status,
    /// Whether it had finished before, and its checkpoints are deleted.
    pub is_tidied: bool,
    /// Why no model was saved: it has diverged, its answers could not be graded, or its rewards never differed.
    pub failure: Option<String>,
}

/// What the host knows of a step before the device has ended it.
struct Started {
    step: usize,
    lr: f64,
    work: Work,
    rewarded: Option<Rewarded>,
}

/// Where the steps' batches come from.
enum Inputs {
    /// A worker makes them ahead.
    Fed(Feed),
    /// They are of the model's answers to each step's prompts.
    Written(Order),
}

pub(super) struct Run<'a> {
    job: &'a Job<'a>,
    on_event: &'a mut dyn FnMut(Event<'_>),
    stepper: Stepper<'a>,
    saving: Saving<'a>,
    examiner: Examiner<'a>,
    /// Why the last evaluation or step was given up. The run then saves and stops, and a resume makes up for it.
    halt: Option<Halt>,
    decisions: Decisions,
    bad_steps: BadSteps,
    last_save: Instant,
    stopwatch: Stopwatch,
    speed: Option<Speed>,
    /// The evaluation of the starting weights, until the first step takes it into the progress.
    before: Standing,
    progress: Option<Progress>,
    /// Whether this process has added a step or an evaluation to the progress.
    has_advanced: bool,
    /// The last step that the device was given. Only that one can be saved.
    submitted: usize,
}

impl<'a> Run<'a> {
    /// Takes up the run at its newest checkpoint, or at its start.
    pub fn start(
        job: &'a Job<'a>,
        folder: Option<&'a mut RunFolder>,
        on_event: &'a mut dyn FnMut(Event<'_>),
    ) -> Result<Self> {
        let parallel = job.ranks.0.map(|comm| DataParallel::new(comm, job.model.changing()));
        let (sharded, stepping) =
            (job.settings.habits.sharded(job.ranks.size()), Stepping::of(job.settings, job.dtype));
        let mut stepper = Stepper::among(
            parallel.transpose()?,
            sharded,
            &job.model,
            stepping,
            job.choice.optimizer,
        )?
        .updates_apart(job.packer.updates_apart());
        let mut saving = Saving::new(job, folder)?;
        let progress = saving.resume(stepper.state())?;
        if let Some(position) = progress.as_ref().and_then(|progress| progress.loss_scale) {
            stepper.restore_scale(position)?;
        }
        let done = progress.as_ref().map_or(0, |progress| progress.last.step);
        saving.prepare(done, progress.as_ref().is_some_and(|it| it.is_finished(job)))?;
        on_event(job.started(done)?);
        let (last_save, stopwatch) = (Instant::now(), Stopwatch::start(job.model.device()));
        Ok(Self {
            job,
            on_event,
            stepper,
            saving,
            examiner: Examiner::new(job),
            halt: None,
            decisions: Decisions::default(),
            bad_steps: BadSteps::default(),
            last_save,
            stopwatch,
            speed: None,
            before: Standing::default(),
            progress,
            has_advanced: false,
            submitted: done,
        })
    }

    /// Trains to the last step, the end of its patience or an interrupt, and saves. `None` means
    /// that it was interrupted before its first step.
    pub fn complete(mut self) -> Result<Option<Completed>> {
        let trained = self.catch_up().and_then(|()| self.train());
        if self.job.ranks.size() > 1 {
            // The other ranks may have no part in a save any more.
            trained.clone()?;
        }
        let is_finished = self.is_finished() && self.halt.is_none();
        // Its memory serves the copies that are saved.
        self.job.model.device().release_scratch();
        // A failed evaluation or save must not cost the steps since the last checkpoint.
        let can_save = self.has_advanced && self.done() == self.submitted;
        let saved = match &mut self.progress {
            Some(progress) if can_save => self.stepper.scale_position().and_then(|position| {
                progress.loss_scale = position;
                self.saving.save_and_wait(progress, self.stepper.state(), self.on_event)
            }),
            _ => Ok(()),
        };
        // A disk that has no room for a checkpoint may still have room for the model.
        let is_unrewarded =
            is_finished && self.progress.as_ref().is_some_and(|it| it.is_unrewarded);
        let divergence =
            if is_finished && !is_unrewarded { self.save_unless_diverged()? } else { None };
        trained.and(saved)?;
        let status = match divergence {
            Some(_) => Status::Diverged,
            None if is_unrewarded => Status::Unrewarded,
            None if is_finished => Status::Finished,
            None => Status::Interrupted,
        };
        let done = self.done();
        let failure = match self.halt {
            Some(Halt::Failed(problem)) if done == 0 => return Err(invalid(problem)),
            Some(Halt::Failed(problem)) => Some(format!(
                "{problem}\nStep {done} is saved. Mend the cause, and continue with --resume."
            )),
            _ if is_unrewarded => Some(format!(
                "no model was saved: in {done} steps, {UNREWARDED}. {TO_GET_REWARDED}"
            )),
            _ => divergence.map(|sign| {
                format!("the run has diverged, so its model was not saved: {sign}; {START_AGAIN}")
            }),
        };
        let speed = self.speed;
        Ok(self.progress.map(|progress| Completed {
            progress,
            speed,
            status,
            failure,
            is_tidied: false,
        }))
    }

    /// Saves the result, or else returns what shows that the run has diverged.
    fn save_unless_diverged(&mut self) -> Result<Option<String>> {
        let (job, progress) = (self.job, self.progress.as_ref().expect("it is finished"));
        let final_loss = self.saving.final_loss(progress.last.step)?;
        if let Some(sign) = job.divergence(progress, final_loss, self.on_event)? {
            return Ok(Some(sign));
        }
        job.model.device().release_scratch();
        self.saving.save_model(progress, self.on_event)?;
        self.examiner.finish()?;
        self.show_selected_answers()?;
        Ok(None)
    }

    /// Has the selected weights, which the model now holds, answer if no grader has asked them to.
    fn show_selected_answers(&mut self) -> Result<()> {
        if self.job.settings.grading.is_on() {
            return Ok(());
        }
        let answers = self.job.answers_to_show()?;
        let Progress { standing, last, .. } = self.progress.as_mut().expect("it is finished");
        standing.give_selected(answers, self.job.settings.habits.select(), last.step);
        Ok(())
    }

    fn done(&self) -> usize {
        self.progress.as_ref().map_or(0, |progress| progress.last.step)
    }

    fn is_finished(&self) -> bool {
        self.progress.as_ref().is_some_and(|progress| progress.is_finished(self.job))
    }

    fn train(&mut self) -> Result<()> {
        let (job, done) = (self.job, self.done());
        if self.halt.is_some() {
            return Ok(());
        }
        if self.is_finished() {
            if job.settings.profile.is_some() {
                log::warn!("no profile: the run has no step left to take");
            }
            return Ok(());
        }
        job.compile_ahead(&mut self.stepper, self.on_event)?;
        if done == 0
            && let Some(set) = &job.validation
        {
            let Some(Evaluated { evaluation, mut answers, graded, .. }) = self.evaluate(set, 0)?
            else {
                return Ok(());
            };
            (self.on_event)(Event::Baseline { evaluation: &evaluation });
            if !job.settings.grading.is_on() {
                answers = job.answers_to_show()?;
            }
            (self.before.before, self.before.answers_before) = (Some(evaluation), answers);
            self.before.graded = graded;
        }
        let trace = if job.ranks.is_first() { job.settings.profile.as_deref() } else { None };
        let mut window = ProfileWindow::new(trace, done + 1..=job.recipe.steps);
        // A profile of the whole run also has the first batches' copies.
        window.before(done + 1, &job.model)?;
        let inputs = if job.training.has_loss() {
            Inputs::Fed(job.feed_after(done))
        } else {
            Inputs::Written(job.order())
        };
        self.take_steps(inputs, &mut window)?;
        window.finish(self.done(), self.on_event)
    }

    /// `None` means that the run is to halt.
    fn input_of(
        &mut self,
        step: usize,
        inputs: &mut Inputs,
    ) -> Result<Option<(StepInput, Option<Rewarded>)>> {
        let order = match inputs {
            Inputs::Fed(feed) => return Ok(Some((feed.take()?, None))),
            Inputs::Written(order) => order,
        };
        let prompts = self.job.training.rows.prompts().expect("its rows are prompts");
        let written =
            self.job.write_step(prompts, (step, order.rows(step - 1)), &mut self.examiner)?;
        Ok(self.unless_halted(written).map(|(input, rewarded)| (input, Some(rewarded))))
    }

    /// Starts a step. Its result is followed by the sums of its outputs over all ranks.
    fn submit(
        stepper: &mut Stepper<'_>,
        job: &Job<'_>,
        mut input: StepInput,
        lr: f64,
    ) -> Result<Vec<Tensor>> {
        job.prepare(&mut input)?;
        let mut result = vec![stepper.step(input, lr)?];
        match (stepper.take_output_sums()?, job.ranks.0) {
            (Some(own), Some(comm)) => {
                result.push(comm.all_reduce(&own, ReduceOp::Sum)?.ordered()?)
            }
            (own, _) => result.extend(own),
        }
        Ok(result)
    }

    fn take_steps(&mut self, mut inputs: Inputs, window: &mut ProfileWindow<'_>) -> Result<()> {
        let (job, settings, steps) = (self.job, self.job.settings, self.job.recipe.steps);
        let (mut in_flight, schedule) =
            (InFlight::new(), settings.shaping.rates(job.recipe.lr, steps));
        for (step, taken) in (self.done() + 1..=steps).zip(1..) {
            if taken <= SETTLING_STEPS + 1 {
                self.stopwatch = Stopwatch::start(job.model.device());
            }
            window.before(step, &job.model)?;
            let Some((input, rewarded)) = self.input_of(step, &mut inputs)? else {
                return self.saving.check();
            };
            let work = rewarded.as_ref().map_or_else(|| input.work(), |rewarded| rewarded.work);
            let lr = schedule.lr(step - 1);
            self.submitted = step;
            let is_interrupted = || settings.interrupt.load(Ordering::Relaxed);
            let is_save_due = settings.habits.save_every.is_none()
                && job.ranks.is_first()
                && self.last_save.elapsed() >= DEFAULT_TIME_BETWEEN_SAVES;
            if is_save_due {
                self.last_save = Instant::now();
            }
            let ballot = Ballot { stops: is_interrupted(), saves: is_save_due, work };
            let votes = job.ranks.0.map(|comm| ballot.cast(comm)).transpose()?;
            job.ranks.seed_step(settings.shaping.seed(), step);
            let result = self.stopwatch.time(step, || {
                let mut result = Self::submit(&mut self.stepper, job, input, lr)?;
                result.extend(votes.map(|votes| votes.ordered()).transpose()?);
                Ok(if result.len() == 1 { result.remove(0) } else { Tensor::cat(&result, 0) })
            })?;
            in_flight.push(result.read()?, Started { step, lr, work, rewarded });

            let (saved, is_alone) = (self.saving.check(), job.ranks.0.is_none());
            let (is_asked_to_stop, is_asked_to_save) = if is_alone {
                (saved.is_err() || is_interrupted(), is_save_due)
            } else {
                saved.clone()?;
                if let Some((result, started)) = in_flight.pop_earlier() {
                    self.record(&started, &Outcome::wait(result)?)?;
                }
                (self.decisions.stop_after == Some(step), self.decisions.save_after == Some(step))
            };
            let stops = is_asked_to_stop || step == steps;
            let saves = is_asked_to_save
                || settings.habits.save_every.is_some_and(|every| step.is_multiple_of(every));
            // A checkpoint must not hold a step after one that turns out to stop the run.
            let wait = stops
                || saves
                || taken <= SETTLING_STEPS
                || matches!(inputs, Inputs::Written(_))
                || job.validation_after(step).is_some()
                || window.ends_with(step);
            while let Some((result, started)) = in_flight.pop(wait) {
                self.record(&started, &Outcome::wait(result)?)?;
            }
            if window.ends_with(step) {
                let start = Instant::now();
                window.finish(step, self.on_event)?;
                self.stopwatch.exclude(start.elapsed());
            }
            if stops
                || self.halt.is_some()
                || self.is_finished()
                || (is_alone && wait && is_interrupted())
            {
                return saved;
            }
            if saves && let Some(progress) = &mut self.progress {
                progress.loss_scale = self.stepper.scale_position()?;
                self.saving.save(progress, self.stepper.state())?;
                // A run that is killed then still says how it stood.
                let summary = job.summary(progress, self.speed, Status::Interrupted);
                if let Err(error) = self.saving.in_folder(|folder| summary.write(folder)) {
                    log::warn!("{error}");
                }
            }
        }
        Ok(())
    }

    /// Evaluates after a step that has ended, where that is due, and reports it.
    fn record(&mut self, started: &Started, outcome: &Outcome) -> Result<()> {
        let (&Started { step, lr, .. }, &Outcome { loss, grad_norm, applied, .. }) =
            (started, outcome);
        let (objective, rewarded) = (&self.job.training.objective, started.rewarded.as_ref());
        let (sums, votes) = outcome.appended.split_at(objective.summed_outputs());
        let work = self.decisions.count(step, votes).unwrap_or(started.work);
        let skips_bad_steps = self.job.settings.habits.skip_bad_steps;
        let speed = *self.speed.insert(self.stopwatch.lap(work, rewarded.map(|it| it.writing)));
        let earlier = self.progress.as_ref().map_or(0, |progress| progress.skipped_steps);
        let skipped_steps = earlier + usize::from(!applied);
        self.bad_steps.judge(self.job, step, outcome, skipped_steps)?;
        let start = Instant::now();
        let attempt = self.job.validation_after(step).map(|set| self.evaluate(set, step));
        let evaluated = attempt.as_ref().and_then(|attempt| attempt.as_ref().ok()?.as_ref());
        let evaluation = evaluated.map(|evaluated| &evaluated.evaluation);
        let mut last = Metrics::new(step, loss, lr, grad_norm, !applied);
        last.add_figures(rewarded.map_or(&[], |rewarded| &rewarded.figures));
        if !sums.is_empty() {
            last.add_figures(
                &objective.summarize(&Vec::from_iter(sums.iter().copied().map(f64::from))),
            );
        }
        if let Some(evaluation) = evaluation {
            last.set_validation(evaluation);
        }
        if last.val_loss.is_some_and(|loss| !loss.is_finite()) && !skips_bad_steps {
            return Err(invalid(format_args!(
                "the validation loss after step {step} is not finite; {}",
                self.job.remedy()
            )));
        }
        self.saving.in_folder(|folder| folder.append(&last))?;
        (self.on_event)(Event::Step { metrics: &last, evaluation, speed });
        let was_unrewarded = self.progress.as_ref().is_none_or(|progress| progress.is_unrewarded);
        let is_unrewarded = was_unrewarded && rewarded.is_some_and(|rewarded| rewarded.is_even);
        if is_unrewarded && step == PATIENCE_WITHOUT_REWARD && self.job.ranks.is_first() {
            log::warn!("in {step} steps, {UNREWARDED}. {TO_GET_REWARDED}");
        }
        let (first, mut standing) = match self.progress.take() {
            Some(Progress { first, standing, .. }) => (first, standing),
            None => (None, std::mem::take(&mut self.before)),
        };
        if let Some(evaluated) = evaluated {
            self.saving.weigh(evaluated.clone(), &mut standing)?;
        }
        if let Some(rewarded) = rewarded
            && self.job.validation.is_none()
        {
            GradedAnswer::keep(&mut standing.graded, rewarded.shown.clone());
        }
        let first = first.or_else(|| applied.then(|| last.clone()));
        self.progress = Some(Progress {
            first,
            last,
            skipped_steps,
            loss_scale: None,
            is_unrewarded,
            standing,
        });
        self.has_advanced = true;
        let Some(attempt) = attempt else { return Ok(()) };
        self.stopwatch.exclude(start.elapsed());
        attempt.map(drop)
    }

    /// Evaluates the last step of a resumed run if that is due and the run before did not: its
    /// evaluation failed or was interrupted, or it was meant to be longer.
    fn catch_up(&mut self) -> Result<()> {
        let (job, step) = (self.job, self.done());
        let Some(Progress { standing, .. }) =
            self.progress.as_ref().filter(|it| !it.last.is_validated())
        else {
            return Ok(());
        };
        // A loss that was not finite is stored as none, and must not spend the patience twice.
        let was_evaluated = standing.latest.as_ref().is_some_and(|latest| latest.step == step);
        let due = if self.is_finished() {
            job.validation.as_ref()
        } else if was_evaluated {
            None
        } else {
            job.validation_after(step)
        };
        let Some(set) = due else { return Ok(()) };
        let Some(evaluated) = self.evaluate(set, step)? else { return Ok(()) };
        (self.on_event)(Event::CaughtUp { step, evaluation: &evaluated.evaluation });
        let Progress { last, standing, .. } = self.progress.as_mut().expect("it was resumed");
        last.set_validation(&evaluated.evaluation);
        self.saving.weigh(evaluated, standing)?;
        self.has_advanced = true;
        self.saving.in_folder(|folder| folder.amend(last))
    }

    /// `None` means that the run is to halt.
    fn evaluate(&mut self, set: &Set, step: usize) -> Result<Option<Evaluated>> {
        let evaluated = self.examiner.evaluate(set, step, self.on_event)?;
        Ok(self.unless_halted(evaluated))
    }

    /// What was `attempted`, unless it was given up. The run then halts.
    fn unless_halted<T>(&mut self, attempted: std::result::Result<T, Halt>) -> Option<T> {
        match attempted {
            Ok(result) => Some(result),
            Err(halt) => {
                self.halt = Some(halt);
                None
            }
        }
    }
}
