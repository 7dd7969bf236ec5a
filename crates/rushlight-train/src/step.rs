//! One optimizer step, as both the trainer and the benchmark take it.

use std::collections::VecDeque;

use rushlight::nn::Stateful;
use rushlight::optim::{Accumulator, AdamW};
use rushlight::{DType, Readback, Result, Tensor, autocast};
use rushlight_models::CausalLm;

use crate::windows::Batch;

/// How far the host may run ahead. Waiting for a result this old never leaves the device idle,
/// and an interrupted run has few steps to finish.
const MOST_IN_FLIGHT: usize = 4;

/// The sum of the losses of a batch's scored tokens.
pub(crate) fn summed_loss(model: &CausalLm, batch: Batch) -> Tensor {
    model.forward(&batch.ids).cross_entropy_per_label(&batch.labels).sum()
}

pub(crate) struct Stepper<'a> {
    model: &'a CausalLm,
    optimizer: AdamW,
    accumulator: Accumulator,
    dtype: DType,
}

/// What a step found, once it has ended.
pub(crate) struct Outcome {
    pub loss: f32,
    pub grad_norm: f32,
    pub applied: bool,
}

impl Outcome {
    /// Waits for a read of the result of [`Stepper::step`].
    pub fn wait(result: Readback) -> Result<Self> {
        let values = result.to_vec::<f32>()?;
        Ok(Self { loss: values[0], grad_norm: values[1], applied: values[2] != 0.0 })
    }
}

impl<'a> Stepper<'a> {
    pub fn new(model: &'a CausalLm, weight_decay: f64, clip: f64, dtype: DType) -> Result<Self> {
        let optimizer = AdamW::new(model)?.weight_decay(weight_decay).clip(clip);
        Ok(Self { model, optimizer, accumulator: Accumulator::new(model)?, dtype })
    }

    /// All that a step changes, under its names in a checkpoint.
    pub fn state(&self) -> [(&'static str, &dyn Stateful); 2] {
        [("model", self.model), ("optimizer", &self.optimizer)]
    }

    /// Starts a step on the mean loss of all scored tokens in `batches`, and does not wait for it.
    pub fn step(&mut self, mut batches: Vec<Batch>, lr: f64) -> Result<Tensor> {
        let (model, dtype, device) = (self.model, self.dtype, self.model.device());
        let scored: usize = batches.iter().map(|batch| batch.scored).sum();
        let weight = 1.0 / scored.max(1) as f64;
        let gradients = |batch| (autocast(dtype, || summed_loss(model, batch)) * weight).backward();

        let last = batches.pop().expect("a step has at least one batch");
        for batch in batches {
            device.step(|| self.accumulator.add(gradients(batch)))?;
        }
        self.optimizer.set_lr(lr);
        device.step(|| {
            let gradients = self.accumulator.finish(gradients(last));
            let loss = gradients.loss().expect("backward records its loss").clone();
            let report = self.optimizer.step(gradients);
            Tensor::stack(&[loss, report.grad_norm().clone(), report.applied().to(DType::F32)], 0)
        })
    }
}

/// Results on their way from the device, oldest first, each with a note from the host.
pub(crate) struct InFlight<T>(VecDeque<(Readback, T)>);

impl<T> InFlight<T> {
    pub fn new() -> Self {
        Self(VecDeque::new())
    }

    pub fn push(&mut self, result: Readback, note: T) {
        self.0.push_back((result, note));
    }

    /// The oldest result if it is ready, or if the caller means to `wait` for it.
    pub fn pop(&mut self, wait: bool) -> Option<(Readback, T)> {
        let due = wait || self.0.len() > MOST_IN_FLIGHT || self.0.front()?.0.is_ready();
        if due { self.0.pop_front() } else { None }
    }
}

#[cfg(test)]
mod tests {
    use rushlight::testing::{dry_run, last_plan};
    use rushlight_models::ModelConfig;

    use super::*;
    use crate::windows::{BatchShape, Windows};

    #[test]
    fn the_full_gpt2_step_is_one_lean_plan() -> Result<()> {
        let device = dry_run();
        let model = CausalLm::new(&ModelConfig::preset("gpt2")?.dropout(0.0), &device)?;
        let mut stepper = Stepper::new(&model, 0.1, 1.0, DType::BF16)?;
        let windows = Windows::new((0..40_000).collect(), BatchShape { rows: 32, seq: 1024 });
        let mut step = |rows: usize, lr| {
            stepper.step(vec![windows.batch(&Vec::from_iter(0..rows), &device)], lr).map(drop)
        };
        step(32, 0.0)?;
        let warm = device.stats();
        for (rows, lr) in [(32, 1e-4), (7, 1.0), (32, 0.0)] {
            step(rows, lr)?;
        }
        let (stats, plan) = (device.stats(), last_plan(&device));
        assert_eq!(stats.plan_misses(), warm.plan_misses());
        assert_eq!(stats.plan_hits(), warm.plan_hits() + 3);
        assert_eq!(stats.live_bytes(), warm.live_bytes());
        // Twelve blocks of four products and the head, each once forward and twice backward.
        assert_eq!((plan.matmuls, plan.attentions, plan.attention_grads), (3 * 49, 12, 12));
        assert_eq!((plan.state_copies, plan.fallbacks.len()), (0, 0));
        assert!(plan.kernels <= 540, "{} kernels", plan.kernels);
        assert!(plan.arena_bytes <= 14_500_000_000, "an arena of {} bytes", plan.arena_bytes);
        Ok(())
    }
}
