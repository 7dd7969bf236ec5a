//! Group relative policy optimization: the model answers each prompt several times, and learns from how
//! each answer's reward compares with the others'.
//!
//! The trainer has the answers written and graded, and makes a step's batches of [`Rollouts`].

mod prompts;
mod rollouts;

use rushlight::nn::{Module, Snapshot};
use rushlight::{DType, Device, IGNORED_LABEL, Result, Tensor, no_grad};
use rushlight_models::{CausalLm, ModelConfig};
use serde_json::{Value, json};

pub(crate) use self::prompts::Prompts;
use self::rollouts::RolloutBatch;
pub(crate) use self::rollouts::{Rollouts, is_even};
use super::guided::Guided;
use super::refining_defaults;
use crate::errors::invalid;
use crate::{
    Defaults, Grading, Loss, Measure, Objective, PassRows, Reader, Sampling, Start, Task,
    TrainSettings,
};

const USUAL_GENERATIONS: usize = 8;

/// The task `grpo`.
pub(crate) struct Grpo {
    beta: f64,
    generations: usize,
    sampling: Sampling,
    grading: Grading,
}

impl Grpo {
    pub fn new(settings: &TrainSettings) -> Result<Self> {
        let generations = settings.shaping.generations.unwrap_or(USUAL_GENERATIONS);
        let sampling = settings.sampling.with_exploring_defaults();
        let is_greedy = sampling.temperature == Some(0.0)
            || sampling.top_k == Some(1)
            || sampling.top_p == Some(0.0)
            || sampling.min_p == Some(1.0);
        let problem = if !settings.grading.is_on() {
            "--task grpo learns from rewards, so it needs a --grader or a --grader-command"
        } else if generations < 2 {
            "--task grpo compares the answers to a prompt, so it needs --generations 2 or more"
        } else if is_greedy {
            "--task grpo compares the answers to a prompt, and these settings would make them all the likeliest; raise --temperature above 0, and leave more than one token to draw from"
        } else if sampling.max_tokens == Some(0) {
            "--task grpo learns from answers, so it needs --max-tokens 1 or more"
        } else {
            let beta = settings.guidance.beta(Task::Grpo).expect("it has one");
            return Ok(Self { beta, generations, sampling, grading: settings.grading.clone() });
        };
        Err(invalid(problem))
    }

    fn log_probs(&self, model: &CausalLm, batch: &RolloutBatch) -> Tensor {
        model.tempered_log_probs(&batch.tokens, self.sampling.temperature.unwrap_or(1.0))
    }
}

impl Objective for Grpo {
    type Data = Prompts;
    /// With a β, it keeps the values that its trained parameters started with.
    type Model = Guided<Option<Snapshot>>;
    type Batch = RolloutBatch;

    fn read(&mut self, reader: &mut Reader<'_>) -> Result<Prompts> {
        Prompts::read(reader, self)
    }

    fn model(&self, start: &Start<'_>) -> Result<Self::Model> {
        let model: CausalLm = start.pretrained()?;
        let guide = if self.beta > 0.0 { Some(Snapshot::of(&model)?) } else { None };
        Ok(Guided { model, guide, description: Value::Null })
    }

    /// Prompts alone give only filler, by which passes are planned and compiled.
    fn collate(&self, _: &Prompts, pass: &PassRows, device: &Device) -> Result<RolloutBatch> {
        Ok(Rollouts::default().batch(&PassRows::empty(pass.room), device))
    }

    fn loss(&self, Guided { model, guide, .. }: &Self::Model, batch: &RolloutBatch) -> Loss {
        let reference = guide.as_ref().map(|start| {
            let _mode = model.scoped_eval();
            no_grad(|| start.recall(|| self.log_probs(model, batch)))
        });
        let log_probs = self.log_probs(model, batch);
        // These weights wrote the answers, so each ratio is 1 and nothing is clipped. It has the gradient.
        let ratios = (&log_probs - log_probs.detach()).exp();
        let Some(reference) = reference else {
            return (-(ratios * &batch.advantages).sum()).into();
        };
        let gaps = reference - log_probs;
        let divergences = gaps.exp() - &gaps - 1.0;
        let sum = ((&divergences * self.beta - &batch.advantages) * ratios).sum();
        let is_token = batch.tokens.targets().ne(IGNORED_LABEL).to(DType::F32);
        Loss { sum, outputs: Some(Tensor::stack(&[divergences.detach(), is_token], 1)) }
    }

    fn summed_outputs(&self) -> usize {
        if self.beta > 0.0 { 2 } else { 0 }
    }

    fn summarize(&self, sums: &[f64]) -> Vec<Measure> {
        vec![Measure::error("kl", sums[0] / sums[1])]
    }

    fn defaults(&self, _: Option<&ModelConfig>) -> Defaults {
        refining_defaults()
    }

    fn describe(&self) -> Value {
        json!({"task": Task::Grpo, "beta": self.beta})
    }
}
