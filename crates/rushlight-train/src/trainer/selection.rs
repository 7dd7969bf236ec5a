//! When a run evaluates, which of its evaluations is the best, and the weights that earned it.

use std::path::Path;
use std::thread::{self, JoinHandle};

use rushlight::nn::{StateDict, Stateful};
use rushlight::{Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};

use crate::task::Recipe;
use crate::{Evaluation, GradedAnswer, Select};

/// By default, evaluations take about one part in so many of the steps' time.
const SHARE_OF_TIME: usize = 10;
/// Forward passes that take about as long as one with its backward pass.
pub(super) const PASSES_IN_A_STEP: usize = 3;
/// Forward passes over a row that are taken to cost as much as answering it.
pub(super) const PASSES_IN_AN_ANSWER: usize = 10;
const MOST_EVALUATIONS: usize = 20;
/// Each evaluation also waits for the device, and may copy the weights.
const FEWEST_STEPS_BETWEEN: usize = 5;
/// Before the names of the best weights in a checkpoint.
const BEST: &str = "best.";

/// So many evenly spread evaluations in each period of so many steps, of which the last ends it.
#[derive(Clone, Copy, Debug, Serialize)]
pub(super) struct Cadence {
    period: usize,
    times: usize,
}

impl Cadence {
    /// It follows from counts and never from the clock, so that a resumed run selects the same weights.
    /// An evaluation costs as much as a forward pass over `validation_rows`.
    pub fn new(
        every: Option<usize>,
        recipe: &Recipe,
        training_rows: usize,
        validation_rows: usize,
    ) -> Self {
        if let Some(period) = every {
            return Self { period, times: 1 };
        }
        let trained = recipe.steps.saturating_mul(recipe.rows.min(training_rows));
        let affordable =
            trained.saturating_mul(PASSES_IN_A_STEP) / SHARE_OF_TIME / validation_rows.max(1);
        let count = affordable.min(recipe.steps / FEWEST_STEPS_BETWEEN).min(MOST_EVALUATIONS);
        match recipe.epochs {
            Some(epochs) => Self { period: recipe.steps_in_epoch, times: (count / epochs).max(1) },
            None => Self { period: recipe.steps, times: count.max(1) },
        }
    }

    pub fn is_due_after(self, step: usize) -> bool {
        let passed = |step: usize| step as u128 * self.times as u128 / self.period as u128;
        passed(step) > passed(step - 1)
    }
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub(super) struct Evaluated {
    pub step: usize,
    pub evaluation: Evaluation,
    /// To the prompts that the report shows, where they were written.
    #[serde(default)]
    pub answers: Vec<String>,
    /// The same with their grades, until a [`Standing`] takes them.
    #[serde(skip)]
    pub graded: Vec<GradedAnswer>,
}

/// What a run's evaluations have shown so far. Checkpoints hold it.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub(super) struct Standing {
    /// Of the starting weights, which are never selected.
    pub before: Option<Evaluation>,
    /// Their answers to the prompts that the report shows.
    pub answers_before: Vec<String>,
    pub best: Option<Evaluated>,
    pub latest: Option<Evaluated>,
    /// The evaluations since the last gain.
    pub since_best: usize,
    /// A few answers from each of a few steps.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub graded: Vec<GradedAnswer>,
}

impl Standing {
    /// Takes in an evaluation, and says whether it is the best so far. Of two that
    /// cannot be told apart that is the later, which has learned more, but is no gain.
    pub fn add(&mut self, mut evaluated: Evaluated) -> bool {
        GradedAnswer::keep(&mut self.graded, std::mem::take(&mut evaluated.graded));
        let evaluation = &evaluated.evaluation;
        let best = self.best.as_ref().map(|best| &best.evaluation);
        let is_best = evaluation.is_sound() && best.is_none_or(|it| !it.is_better_than(evaluation));
        let is_gain = is_best && best.is_none_or(|best| evaluation.is_better_than(best));
        self.latest = Some(evaluated);
        self.since_best = if is_gain { 0 } else { self.since_best + 1 };
        if is_best {
            self.best = self.latest.clone();
        }
        is_best
    }

    pub fn is_out_of(&self, patience: Option<usize>) -> bool {
        patience.is_some_and(|patience| self.since_best >= patience)
    }

    /// The evaluation of the weights that are the result of a run that ends after `step`, if they had one.
    pub fn selected(&self, select: Select, step: usize) -> Option<&Evaluated> {
        match &self.best {
            Some(best) if select == Select::Best => Some(best),
            _ => self.latest.as_ref().filter(|latest| latest.step == step),
        }
    }

    /// Notes the `answers` of the [selected](Self::selected) weights.
    pub fn give_selected(&mut self, answers: Vec<String>, select: Select, step: usize) {
        let selected = self.selected(select, step).map(|selected| selected.step);
        for evaluated in self.best.iter_mut().chain(&mut self.latest) {
            if Some(evaluated.step) == selected {
                evaluated.answers = answers.clone();
            }
        }
    }
}

/// A copy of the best weights in the host's memory, or of this rank's shares of them in a file. It reaches the disk with each checkpoint.
#[derive(Default)]
pub(super) struct BestWeights {
    coming: Option<JoinHandle<Result<StateDict>>>,
    held: StateDict,
}

impl BestWeights {
    /// Those that a checkpoint has attached, if it has any.
    pub fn of_checkpoint(attached: &StateDict) -> Result<Option<Self>> {
        let held = attached.clone().rename(|name| name.strip_prefix(BEST).map(str::to_owned))?;
        let has_any = held.names().next().is_some();
        Ok(has_any.then_some(Self { coming: None, held }))
    }

    /// Starts to copy `weights` in the place of those that are held, while the steps go on.
    pub fn copy(&mut self, weights: &dyn Stateful) -> Result<()> {
        self.wait()?;
        self.held = StateDict::new();
        let pending = weights.read_state()?;
        let thread = thread::Builder::new().name("best weights".into()).spawn(|| pending.wait());
        let failed = |error| {
            Error::new(ErrorKind::Io, format!("cannot start to copy the best weights: {error}"))
        };
        self.coming = Some(thread.map_err(failed)?);
        Ok(())
    }

    /// The same for sharded `weights`, which go to `folder` before this returns.
    pub fn store(&mut self, weights: &dyn Stateful, folder: &Path) -> Result<()> {
        self.held = StateDict::new();
        self.held = weights.store_shares(folder)?;
        Ok(())
    }

    pub fn wait(&mut self) -> Result<&StateDict> {
        if let Some(coming) = self.coming.take() {
            self.held = coming.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
        }
        Ok(&self.held)
    }

    pub fn for_checkpoint(&mut self) -> Result<StateDict> {
        self.wait()?.clone().rename(|name| Some(format!("{BEST}{name}")))
    }
}

/// A copy that is under way still uses the device.
impl Drop for BestWeights {
    fn drop(&mut self) {
        if let Some(coming) = self.coming.take() {
            coming.join().ok();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn evaluated_steps(steps: usize, epochs: Option<usize>, validation_rows: usize) -> Vec<usize> {
        let steps_in_epoch = steps / epochs.unwrap_or(1);
        let recipe = Recipe {
            batch: 10,
            rows: 10,
            seq: None,
            lr: 0.0,
            dropout: None,
            steps,
            epochs,
            steps_in_epoch,
        };
        let cadence = Cadence::new(None, &recipe, 10 * steps_in_epoch, validation_rows);
        (1..=steps).filter(|&step| cadence.is_due_after(step)).collect()
    }

    #[test]
    fn a_tie_goes_to_the_later_step_and_spends_patience() {
        let mut standing = Standing::default();
        for (step, loss) in (1..).zip([2.0, 1.0, 1.0, f64::NAN]) {
            let evaluation = Evaluation { loss, ..Evaluation::default() };
            standing.add(Evaluated { step, evaluation, answers: Vec::new(), graded: Vec::new() });
        }
        assert_eq!((standing.best.unwrap().step, standing.since_best), (3, 2));
    }

    #[test]
    fn a_run_evaluates_as_often_as_is_cheap_and_after_each_epoch() {
        assert_eq!(evaluated_steps(100, Some(1), 60), [20, 40, 60, 80, 100]);
        assert_eq!(evaluated_steps(100, Some(2), 60), [25, 50, 75, 100]);
        assert_eq!(evaluated_steps(90, Some(3), 5000), [30, 60, 90]);
        assert_eq!(evaluated_steps(100, None, 5000), [100]);
        assert_eq!(evaluated_steps(11, None, 1), [6, 11]);
        assert_eq!(evaluated_steps(100_000, None, 1).len(), MOST_EVALUATIONS);
    }
}
