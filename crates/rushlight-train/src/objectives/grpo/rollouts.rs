//! The answers that a step of GRPO has written, and what their rewards make of them.

use rushlight::{Device, StepOutput, Tensor};
use rushlight_models::{Room, Row, Tokens};

use super::Prompts;
use crate::answer::Answer;
use crate::{Examples, Measure, PassRows};

/// Added to a group's spread before it divides, as in TRL.
const LEAST_SPREAD: f64 = 1e-4;

/// The answers to train on, each after its prompt and with its advantage.
#[derive(Default)]
pub(crate) struct Rollouts(Vec<(Row, f32)>);

impl Rollouts {
    /// `answers` and `rewards` hold a group for each of the prompts `rows`.
    pub fn new(prompts: &Prompts, rows: &[usize], answers: &[Answer], rewards: &[f64]) -> Self {
        let (size, mut kept) = (prompts.generations, Vec::new());
        for ((&row, answers), rewards) in
            rows.iter().zip(answers.chunks(size)).zip(rewards.chunks(size))
        {
            let is_even = is_even(rewards);
            if is_even && !prompts.keeps_even_groups {
                continue;
            }
            let (mean, spread) = mean_and_spread(rewards);
            for (answer, reward) in answers.iter().zip(rewards) {
                let read = prompts.all[row].tokens.iter().map(|&id| (id, false));
                let sequence = Row::next_tokens(read.chain(answer.written().map(|id| (id, true))));
                let advantage =
                    if is_even { 0.0 } else { (reward - mean) / (spread + LEAST_SPREAD) };
                kept.push((sequence, advantage as f32));
            }
        }
        Self(kept)
    }

    pub fn batch(&self, pass: &PassRows, device: &Device) -> RolloutBatch {
        let (mut rows, mut advantages) = (Vec::new(), Vec::new());
        for (sequence, advantage) in pass.rows().map(|row| &self.0[row]) {
            advantages.resize(advantages.len() + sequence.scored.len(), *advantage);
            rows.push(sequence.clone());
        }
        advantages.resize(pass.room.scored, 0.0);
        RolloutBatch {
            tokens: Tokens::pack(&rows, pass.room, device),
            advantages: Tensor::from_vec(advantages, [pass.room.scored], device),
        }
    }

    /// What a step's metrics say of its answers, which come in groups of `size`.
    pub fn figures(answers: &[Answer], rewards: &[f64], size: usize) -> Vec<Measure> {
        let ((reward, spread), count) = (mean_and_spread(rewards), answers.len() as f64);
        let tokens: usize = answers.iter().map(|answer| answer.written().count()).sum();
        let cut = answers.iter().filter(|answer| answer.is_cut).count();
        let even = rewards.chunks(size).filter(|rewards| is_even(rewards)).count();
        vec![
            Measure::score("reward", reward),
            Measure::score("reward_std", spread),
            Measure::error("equal_groups", (even * size) as f64 / count),
            Measure::score("answer_tokens", tokens as f64 / count),
            Measure::error("cut_off", cut as f64 / count),
        ]
    }
}

/// Whether a group's rewards are all equal, so that they favour no answer.
pub(crate) fn is_even(rewards: &[f64]) -> bool {
    rewards.iter().all(|&reward| reward == rewards[0])
}

/// The spread is the standard deviation of a sample.
fn mean_and_spread(values: &[f64]) -> (f64, f64) {
    let mean = values.iter().sum::<f64>() / values.len() as f64;
    let squares: f64 = values.iter().map(|value| (value - mean).powi(2)).sum();
    (mean, (squares / (values.len() - 1) as f64).sqrt())
}

impl Examples for Rollouts {
    fn count(&self) -> usize {
        self.0.len()
    }

    fn even_need(&self) -> Option<Room> {
        None
    }

    fn needs(&self, row: usize) -> Vec<Room> {
        vec![Room::of(std::slice::from_ref(&self.0[row].0))]
    }
}

/// The answers of one pass.
pub(crate) struct RolloutBatch {
    pub(super) tokens: Tokens,
    /// For each scored token, that of its answer.
    pub(super) advantages: Tensor,
}

impl StepOutput for RolloutBatch {
    fn tensors<'a>(&'a self, tensors: &mut Vec<&'a Tensor>) {
        self.tokens.tensors(tensors);
        tensors.push(&self.advantages);
    }
}
