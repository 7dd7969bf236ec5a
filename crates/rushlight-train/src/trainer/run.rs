//! The training loop.
//!
//! What a run leaves on disk is written in one order: a step's metrics, then its checkpoint, then
//! the model. Whenever the run is killed, the newest checkpoint therefore has all its metrics, and
//! is enough to make the rest again.

use std::sync::atomic::Ordering;
use std::thread;
use std::time::{Duration, Instant};

use rushlight::Result;
use rushlight::checkpoint::{Checkpoints, Resumed};
use serde::{Deserialize, Serialize};

use super::Job;
use super::profiling::ProfileWindow;
use crate::errors::invalid;
use crate::evaluate::mean_loss;
use crate::feed::Feed;
use crate::run_folder::RunFolder;
use crate::speed::Stopwatch;
use crate::step::{InFlight, Outcome, Stepper};
use crate::{Event, Metrics, Speed};

/// The first steps compile and tune, so they are waited for and left out of the steady speed.
const SETTLING_STEPS: usize = 2;
const DEFAULT_TIME_BETWEEN_SAVES: Duration = Duration::from_secs(600);
const START_AGAIN: &str = "start again in another --out, with a lower --lr or sound weights";

/// How far a run has come. The step's number is the whole position in the data.
#[derive(Deserialize, Serialize)]
pub(super) struct Progress {
    pub last: Metrics,
    pub skipped_steps: usize,
}

/// What the host knows of a step before the device has ended it.
struct Started {
    step: usize,
    lr: f64,
    tokens: usize,
    scored: usize,
}

pub(super) struct Run<'a> {
    job: &'a Job<'a>,
    folder: &'a mut RunFolder,
    on_event: &'a mut dyn FnMut(Event<'_>),
    stepper: Stepper<'a>,
    checkpoints: Checkpoints,
    last_save: Instant,
    stopwatch: Stopwatch,
    speed: Option<Speed>,
    progress: Option<Progress>,
    /// The last step that the device was given. Only that one can be saved.
    submitted: usize,
}

impl<'a> Run<'a> {
    /// Takes up the run at its newest checkpoint, or at its start.
    pub fn start(
        job: &'a Job<'a>,
        folder: &'a mut RunFolder,
        on_event: &'a mut dyn FnMut(Event<'_>),
    ) -> Result<Self> {
        let settings = job.settings;
        let stepper = Stepper::new(&job.model, settings.weight_decay, settings.clip, job.dtype)?;
        let mut checkpoints = job.checkpoints(&folder.checkpoints())?;
        let resumed = checkpoints.resume(&stepper.state())?;
        let progress = resumed.map(|resumed| Progress::of(&resumed, job.steps)).transpose()?;
        let done = progress.as_ref().map_or(0, |progress| progress.last.step);
        folder.rewind(progress.as_ref().map(|progress| &progress.last))?;
        on_event(job.started(done)?);
        let (last_save, stopwatch) = (Instant::now(), Stopwatch::start(job.model.device()));
        Ok(Self {
            job,
            folder,
            on_event,
            stepper,
            checkpoints,
            last_save,
            stopwatch,
            speed: None,
            progress,
            submitted: done,
        })
    }

    /// Trains to the last step or an interrupt, and saves.
    pub fn complete(mut self) -> Result<(Progress, Option<Speed>)> {
        let resumed_at = self.done();
        let trained =
            if resumed_at < self.job.steps { self.train() } else { self.evaluate_finished() };
        let is_finished = self.done() == self.job.steps;
        // A failed evaluation or save must not cost the steps since the last checkpoint.
        let can_save = self.done() > resumed_at && self.done() == self.submitted;
        let saved = if can_save { self.save_and_wait() } else { Ok(()) };
        // A disk that has no room for a checkpoint may still have room for the model.
        if is_finished {
            let Job { model, tokenizer, .. } = self.job;
            (self.on_event)(Event::Saving { folder: &self.folder.model() });
            self.folder.replace_model(|staging| model.save(tokenizer, staging))?;
        }
        trained.and(saved)?;
        let progress = self.progress.expect("a run takes a step before it stops");
        let has_diverged = progress.last.val_loss.is_some_and(|loss| !loss.is_finite())
            || progress.skipped_steps == progress.last.step;
        if is_finished && has_diverged {
            log::warn!("the saved model has diverged: its loss is not finite; {START_AGAIN}");
        }
        Ok((progress, self.speed))
    }

    fn done(&self) -> usize {
        self.progress.as_ref().map_or(0, |progress| progress.last.step)
    }

    fn train(&mut self) -> Result<()> {
        let (job, done) = (self.job, self.done());
        let mut window = ProfileWindow::new(job.settings.profile.as_deref(), done + 1..=job.steps);
        // A profile of the whole run also has the first batches' copies.
        window.before(done + 1, &job.model)?;
        thread::scope(|scope| {
            let feed = Feed::start(scope, job.model.device(), job.batches_after(done))?;
            self.take_steps(&feed, &mut window)
        })?;
        window.finish(self.done(), self.on_event)
    }

    fn take_steps(&mut self, feed: &Feed, window: &mut ProfileWindow<'_>) -> Result<()> {
        let (job, settings) = (self.job, self.job.settings);
        let (mut in_flight, schedule) = (InFlight::new(), settings.schedule(job.steps));
        for (step, taken) in (self.done() + 1..=job.steps).zip(1..) {
            if taken <= SETTLING_STEPS + 1 {
                self.stopwatch = Stopwatch::start(job.model.device());
            }
            window.before(step, &job.model)?;
            let batches = feed.take()?;
            let (lr, tokens) = (schedule.lr(step - 1), batches.len() * job.shape.tokens());
            let scored = batches.iter().map(|batch| batch.scored).sum();
            self.submitted = step;
            let result = self.stopwatch.time(step, || self.stepper.step(batches, lr))?;
            in_flight.push(result.read()?, Started { step, lr, tokens, scored });

            let saved = self.checkpoints.check();
            let stops =
                saved.is_err() || step == job.steps || settings.interrupt.load(Ordering::Relaxed);
            let saves = match settings.save_every {
                Some(every) => step.is_multiple_of(every),
                None => self.last_save.elapsed() >= DEFAULT_TIME_BETWEEN_SAVES,
            };
            // A checkpoint must not hold a step after one that turns out to stop the run.
            let wait = stops
                || saves
                || taken <= SETTLING_STEPS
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
            if stops || (wait && settings.interrupt.load(Ordering::Relaxed)) {
                return saved;
            }
            if saves {
                self.save()?;
            }
        }
        Ok(())
    }

    /// Evaluates after a step that has ended, where that is due, and reports it.
    fn record(&mut self, started: &Started, outcome: &Outcome) -> Result<()> {
        let (&Started { step, lr, .. }, &Outcome { loss, grad_norm, applied }) = (started, outcome);
        let skips_bad_steps = self.job.settings.skip_bad_steps;
        let speed = *self.speed.insert(self.stopwatch.lap(started.tokens, started.scored));
        let mut skipped_steps = self.progress.as_ref().map_or(0, |progress| progress.skipped_steps);
        if !applied {
            let problem = format!(
                "step {step} is not finite (loss {loss}, gradient norm {grad_norm}) and changed no weight"
            );
            if !skips_bad_steps {
                return Err(invalid(format_args!(
                    "{problem}; {START_AGAIN}, or add --resume --skip-bad-steps"
                )));
            }
            skipped_steps += 1;
            // Ever rarer, so that a run of bad steps does not flood the log.
            if skipped_steps.is_power_of_two() {
                log::warn!("{problem}; {skipped_steps} skipped so far");
            }
        }
        let evaluated = self.evaluate(step);
        let val_loss = evaluated.as_ref().ok().copied().flatten();
        if val_loss.is_some_and(|loss| !loss.is_finite()) && !skips_bad_steps {
            return Err(invalid(format_args!(
                "the validation loss after step {step} is not finite; {START_AGAIN}"
            )));
        }
        let last = Metrics { step, loss, lr, grad_norm, val_loss, skipped: !applied };
        self.folder.append(&last)?;
        (self.on_event)(Event::Step { metrics: &last, speed });
        self.progress = Some(Progress { last, skipped_steps });
        evaluated.map(drop)
    }

    /// The validation loss, if it is due after `step`. Its time is left out of the speed.
    fn evaluate(&mut self, step: usize) -> Result<Option<f64>> {
        let Some(windows) = self.job.validation_after(step) else { return Ok(None) };
        let start = Instant::now();
        let loss = mean_loss(&self.job.model, windows, self.job.dtype, self.on_event)?;
        self.stopwatch.exclude(start.elapsed());
        Ok(Some(loss))
    }

    /// Evaluates the last step of a resumed run if the run before did not: its evaluation failed,
    /// or it was meant to be longer.
    fn evaluate_finished(&mut self) -> Result<()> {
        if self.job.settings.profile.is_some() {
            log::warn!("no profile: the run has no step left to take");
        }
        let is_lacking =
            self.progress.as_ref().is_some_and(|progress| progress.last.val_loss.is_none());
        if is_lacking
            && let Some(loss) = self.evaluate(self.job.steps)?
            && let Some(Progress { last, .. }) = &mut self.progress
        {
            last.val_loss = Some(loss);
            self.folder.rewind(Some(last))?;
        }
        Ok(())
    }

    /// Starts a checkpoint of the last step, which is written while training goes on.
    fn save(&mut self) -> Result<()> {
        let position = serde_json::json!(self.progress);
        self.checkpoints.save(self.done(), &self.stepper.state(), position)?;
        self.last_save = Instant::now();
        // Syncing only now hides the wait behind the device's copies.
        self.folder.sync_metrics()
    }

    fn save_and_wait(&mut self) -> Result<()> {
        (self.on_event)(Event::Saving { folder: &self.folder.checkpoints() });
        if let Err(error) = self.checkpoints.wait() {
            log::warn!("{error}; trying again with step {}", self.done());
        }
        self.save()?;
        self.checkpoints.wait()
    }
}

impl Progress {
    fn of(resumed: &Resumed, steps: usize) -> Result<Self> {
        let (path, step) = (resumed.path().display(), resumed.step());
        if step > steps {
            return Err(invalid(format_args!(
                "{path} is of step {step}, but the run is to end after step {steps}; raise --steps or --epochs"
            )));
        }
        Self::deserialize(resumed.position())
            .map_err(|error| invalid(format_args!("{path} was not saved by this trainer: {error}")))
    }
}
