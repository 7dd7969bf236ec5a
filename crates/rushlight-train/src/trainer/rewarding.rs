//! The first half of a step of GRPO: the model writes answers, and a grader rewards them.

use std::iter::repeat_n;
use std::time::{Duration, Instant};

use rushlight_models::random::random;

use super::Job;
use super::examiner::{Examiner, Haltable};
use crate::objectives::{Prompts, Rollouts, is_even};
use crate::speed::Work;
use crate::task::{Batch, StepInput};
use crate::{Examples, GradedAnswer, Measure};

/// Keeps the answers' random numbers apart from all others of the run's seed.
const ANSWERS_KEY: u64 = u64::from_le_bytes(*b"answers.");

/// What the host knows of a step's answers.
#[derive(Default)]
pub(super) struct Rewarded {
    pub figures: Vec<Measure>,
    /// Whether no two answers to a prompt had different rewards.
    pub is_even: bool,
    /// A few for the report.
    pub shown: Vec<GradedAnswer>,
    /// How long they took to write.
    pub writing: Duration,
    /// This rank's share of their tokens.
    pub work: Work,
}

impl Job<'_> {
    /// This rank's input of `step`, on these `rows` of the training set. All ranks call this together.
    pub(super) fn write_step(
        &self,
        data: &Prompts,
        (step, rows): (usize, &[usize]),
        examiner: &mut Examiner<'_>,
    ) -> Haltable<(StepInput, Rewarded)> {
        let rows = Vec::from_iter(rows.iter().map(|&row| self.training.rows.in_all(row)));
        let size = data.generations;
        let prompts = Vec::from_iter(rows.iter().flat_map(|&row| repeat_n(&data.all[row], size)));
        let mut settings = data.writing(self.dtype);
        // An answer follows from the step's number, so a checkpoint need hold nothing for it.
        let seed = random(random(self.settings.shaping.seed(), ANSWERS_KEY), step as u64);
        settings.seeds = (0..prompts.len()).map(|number| random(seed, number as u64)).collect();
        settings.memory = Some(self.choice.division.answer_bytes.unwrap_or(u64::MAX));

        let start = Instant::now();
        let answers = match self.answer_together(&prompts, settings, "training", |_| {})? {
            Ok(answers) => answers,
            Err(halt) => return Ok(Err(halt)),
        };
        let writing = start.elapsed();
        let rewards = match examiner.grade(&prompts, &answers)? {
            Ok((_, rewards)) => rewards,
            Err(halt) => return Ok(Err(halt)),
        };

        let rollouts = Rollouts::new(data, &rows, &answers, &rewards);
        let (share, all) = (self.share(), Vec::from_iter(0..rollouts.count()));
        let own = share.deal(&rollouts, &all).swap_remove(share.rank);
        let passes = if own.is_empty() { Vec::new() } else { self.packer.split(&rollouts, &own) };
        let batches = passes.iter().map(|pass| Batch {
            input: Box::new(rollouts.batch(pass, self.model.device())),
            work: Work::default(),
        });
        // The loss is a mean over the tokens of all answers, those that it passes over included.
        let tokens = answers.iter().map(|answer| answer.written().count());
        let (scored, work) =
            (tokens.clone().sum(), tokens.skip(share.rank).step_by(share.ranks).sum());
        let rewarded = Rewarded {
            figures: Rollouts::figures(&answers, &rewards, size),
            is_even: rewards.chunks(size).all(is_even),
            shown: GradedAnswer::first_of(step, &prompts, &answers, &rewards),
            writing,
            work: Work { all: work, real: work },
        };
        Ok(Ok((StepInput { batches: batches.collect(), scored, rows }, rewarded)))
    }
}
