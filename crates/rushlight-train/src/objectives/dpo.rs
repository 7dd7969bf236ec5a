//! Direct preference optimization: the chosen answer is to gain more on the reference than the rejected one.

use std::sync::Arc;

use rushlight::{DType, Device, Result, Tensor};
use rushlight_models::{CausalLm, ModelConfig};
use serde_json::{Value, json};

use super::preferences::{self, PreferenceBatch, Preferences, Reference, sums};
use crate::{Defaults, Evaluation, Loss, Measure, Objective, PassRows, Reader, Start, Task};

/// The task `dpo`. An answer's reward is β times the log of how much likelier the model makes it than the
/// model that the run started from. A pair's margin is the difference of its two rewards, and its loss is
/// `-log σ(margin)`.
#[derive(Debug)]
pub struct Dpo {
    beta: f64,
    reference: Arc<Reference>,
}

impl Dpo {
    /// For one run. The usual `beta` is 0.1.
    pub fn new(beta: f64) -> Self {
        Self { beta, reference: Arc::default() }
    }
}

impl Objective for Dpo {
    type Data = Preferences;
    type Model = CausalLm;
    type Batch = PreferenceBatch;

    fn read(&mut self, reader: &mut Reader<'_>) -> Result<Preferences> {
        Preferences::read(reader, Task::Dpo, &self.reference)
    }

    fn model(&self, start: &Start<'_>) -> Result<CausalLm> {
        start.pretrained()
    }

    fn collate(
        &self,
        data: &Preferences,
        pass: &PassRows,
        device: &Device,
    ) -> Result<PreferenceBatch> {
        data.batch(pass, device)
    }

    fn loss(&self, model: &CausalLm, batch: &PreferenceBatch) -> Loss {
        let ([chosen, rejected], [is_pair, _]) = (batch.log_ratios(model), batch.presence());
        let margins = (&chosen - &rejected) * self.beta;
        let sum = -(margins.log_sigmoid() * &is_pair).sum();
        let outputs = [chosen, rejected, margins.gt(0.0).to(DType::F32), is_pair];
        Loss { sum, outputs: Some(Tensor::stack(&outputs, 1).detach()) }
    }

    fn summed_outputs(&self) -> usize {
        4
    }

    fn summarize(&self, sums: &[f64]) -> Vec<Measure> {
        let &[chosen, rejected, right, pairs] = sums else { unreachable!("it has four outputs") };
        let [chosen, rejected] = [chosen, rejected].map(|sum| self.beta * sum / pairs);
        vec![
            Measure::score("reward_accuracy", right / pairs),
            Measure::score("margin", chosen - rejected),
            Measure::score("chosen_reward", chosen),
        ]
    }

    fn measure(
        &self,
        _: &Preferences,
        outputs: &[(usize, Vec<f32>)],
        evaluation: &mut Evaluation,
    ) -> Result<()> {
        evaluation.measures = self.summarize(&sums(outputs, self.summed_outputs()));
        Ok(())
    }

    fn defaults(&self, _: Option<&ModelConfig>) -> Defaults {
        preferences::defaults()
    }

    fn describe(&self) -> Value {
        json!({"task": Task::Dpo, "beta": self.beta})
    }
}
