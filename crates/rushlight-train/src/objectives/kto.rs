//! Kahneman-Tversky optimization: a good answer is to gain on the reference, and a bad one to lose.

use std::sync::Arc;

use rushlight::{DType, Device, Result, Tensor};
use rushlight_models::{CausalLm, ModelConfig};
use serde_json::{Value, json};

use super::preferences::{self, PreferenceBatch, Preferences, Reference, sums};
use crate::{
    Defaults, Evaluation, Examples, Loss, Measure, Objective, PassRows, Reader, Start, Task,
    WholeStep,
};

/// The task `kto`. With `r` the log of how much likelier the model makes an answer than the model that the
/// run started from, a good answer's loss is `σ(β (z - r))` and a bad one's `σ(β (r - z))`.
///
/// `z` estimates how far the model has moved: it is the mean `r` of a step's answers after each other's
/// prompts, or 0 if that is more. Evaluation has no steps, and takes it for 0.
#[derive(Debug)]
pub struct Kto {
    beta: f64,
    reference: Arc<Reference>,
}

impl Kto {
    /// For one run. The usual `beta` is 0.1.
    pub fn new(beta: f64) -> Self {
        Self { beta, reference: Arc::default() }
    }
}

impl Objective for Kto {
    type Data = Preferences;
    type Model = CausalLm;
    type Batch = PreferenceBatch;

    fn read(&mut self, reader: &mut Reader<'_>) -> Result<Preferences> {
        let data = Preferences::read(reader, Task::Kto, &self.reference)?;
        let good = (0..data.count()).filter(|&row| data.is_good(row)).count();
        let bad = data.count() - good;
        if reader.is_training() && good.min(bad) * 2 < good.max(bad) {
            log::warn!(
                "{} has {good} good answers and {bad} bad ones, and KTO learns best from about as many of each",
                reader.path().display()
            );
        }
        Ok(data)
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

    fn prepare(
        &self,
        data: &Preferences,
        model: &CausalLm,
        batches: &mut [&mut PreferenceBatch],
        step: &WholeStep<'_>,
    ) -> Result<()> {
        let (crossed, device) = (data.crossed([step.rows]), model.device());
        let mut sum = Tensor::from_vec(vec![0f32], [1], device);
        for pass in step.passes_over(&crossed) {
            let batch = crossed.batch(&pass, device)?;
            sum = step.forward(|| &sum + batch.log_ratios(model)[0].sum())?;
        }
        let sum = step.sum_over_ranks(&sum)?;
        let shift = step.forward(|| (sum / step.rows.len() as f64).maximum(0.0))?;
        batches.iter_mut().for_each(|batch| batch.shift = shift.clone());
        Ok(())
    }

    fn loss(&self, model: &CausalLm, batch: &PreferenceBatch) -> Loss {
        let ([good, bad], [is_good, is_bad]) = (batch.log_ratios(model), batch.presence());
        let is_row = &is_good + &is_bad;
        let leads =
            ((&good - &batch.shift) * &is_good + (&batch.shift - &bad) * is_bad) * self.beta;
        let sum = ((-&leads).sigmoid() * &is_row).sum();
        let shifts = &is_row * &batch.shift;
        let outputs = [good, bad, leads.gt(0.0).to(DType::F32), is_good, is_row, shifts];
        Loss { sum, outputs: Some(Tensor::stack(&outputs, 1).detach()) }
    }

    fn summed_outputs(&self) -> usize {
        6
    }

    fn summarize(&self, sums: &[f64]) -> Vec<Measure> {
        let &[good, bad, right, good_rows, rows, shifts] = sums else {
            unreachable!("it has six outputs")
        };
        vec![
            Measure::score("reward_accuracy", right / rows),
            Measure::score("margin", self.beta * (good / good_rows - bad / (rows - good_rows))),
            Measure::score("chosen_reward", self.beta * good / good_rows),
            Measure::error("kl", shifts / rows),
        ]
    }

    fn measure(
        &self,
        _: &Preferences,
        outputs: &[(usize, Vec<f32>)],
        evaluation: &mut Evaluation,
    ) -> Result<()> {
        evaluation.measures = self.summarize(&sums(outputs, self.summed_outputs()));
        evaluation.measures.retain(|measure| measure.name != "kl");
        Ok(())
    }

    fn defaults(&self, _: Option<&ModelConfig>) -> Defaults {
        preferences::defaults()
    }

    fn describe(&self) -> Value {
        json!({"task": Task::Kto, "beta": self.beta})
    }
}
