//! One optimizer step, as both the trainer and the benchmark take it.

use std::collections::VecDeque;

use rushlight::comm::{Communicator, DataParallel};
use rushlight::nn::Stateful;
use rushlight::optim::{Accumulator, AdamW, StepReport};
use rushlight::{DType, Gradients, Readback, Result, Tensor, autocast, autocast_fp8};

use crate::task::{Batch, Model, StepInput};

/// How far the host may run ahead. Waiting for a result this old never leaves the device idle,
/// and an interrupted run has few steps to finish.
const MOST_IN_FLIGHT: usize = 4;

pub(crate) struct Stepper<'a> {
    model: &'a Model,
    optimizer: AdamW,
    accumulator: Accumulator,
    dtype: DType,
    is_fp8: bool,
    updates_apart: bool,
    parallel: Option<DataParallel>,
}

/// What a step found, once it has ended.
pub(crate) struct Outcome {
    pub loss: f32,
    pub grad_norm: f32,
    pub applied: bool,
    /// Any numbers that were appended to the step's result.
    pub appended: Vec<f32>,
}

impl Outcome {
    /// Waits for a read of the result of [`Stepper::step`].
    pub fn wait(result: Readback) -> Result<Self> {
        let mut values = result.to_vec::<f32>()?;
        let appended = values.split_off(3);
        Ok(Self { loss: values[0], grad_norm: values[1], applied: values[2] != 0.0, appended })
    }
}

impl<'a> Stepper<'a> {
    pub fn new(model: &'a Model, weight_decay: f64, clip: f64, dtype: DType) -> Result<Self> {
        Self::among(None, false, model, weight_decay, clip, dtype)
    }

    /// With `comm`, steps are over the batches of all its ranks, who call this together.
    pub fn among(
        comm: Option<&Communicator>,
        is_sharded: bool,
        model: &'a Model,
        weight_decay: f64,
        clip: f64,
        dtype: DType,
    ) -> Result<Self> {
        let mut parallel =
            comm.map(|comm| DataParallel::new(comm, model.changing())).transpose()?;
        let build = || Ok(AdamW::new(model)?.weight_decay(weight_decay).clip(clip));
        let optimizer = match &mut parallel {
            Some(parallel) if is_sharded => parallel.shard(build)?,
            _ => build()?,
        };
        Ok(Self {
            model,
            optimizer,
            accumulator: Accumulator::new(model)?,
            dtype,
            is_fp8: false,
            updates_apart: false,
            parallel,
        })
    }

    pub fn fp8(self, is_fp8: bool) -> Self {
        Self { is_fp8, ..self }
    }

    /// Whether the update is a plan of its own, and not part of the last pass.
    pub fn updates_apart(self, updates_apart: bool) -> Self {
        Self { updates_apart, ..self }
    }

    /// Records the gradients of a batch's summed loss times `weight`, in the step's precision.
    fn gradients(&self, weight: f64) -> impl Fn(Batch) -> Gradients + use<'a> {
        let (model, dtype, is_fp8) = (self.model, self.dtype, self.is_fp8);
        move |batch| {
            let record = || model.summed_loss(&batch);
            let loss = if is_fp8 { autocast_fp8(record) } else { autocast(dtype, record) };
            (loss * weight).backward()
        }
    }

    /// All that a step changes, under its names in a checkpoint.
    pub fn state(&self) -> [(&'static str, &dyn Stateful); 2] {
        [("model", self.model.changing()), ("optimizer", &self.optimizer)]
    }

    /// Compiles and tunes a pass like `batch`, and finds the memory for it. Nothing runs.
    pub fn rehearse(&mut self, batch: Batch) -> Result<()> {
        let (gradients, device) = (self.gradients(1.0), self.model.device());
        if !self.updates_apart {
            return device.rehearse(|| update(&mut self.optimizer, gradients(batch)));
        }
        let rehearsed = device.rehearse(|| self.accumulator.add(gradients(batch)));
        self.accumulator.clear();
        rehearsed
    }

    /// Whether the device has the memory to accumulate over passes like those of `batch`. Nothing runs.
    pub fn rehearse_accumulating(mut self, batch: impl Fn() -> Result<Batch>) -> Result<()> {
        let (gradients, device) = (self.gradients(1.0), self.model.device());
        let (first, last) = (batch()?, (!self.updates_apart).then(batch).transpose()?);
        device.rehearse(|| self.accumulator.add(gradients(first)))?;
        let all = || self.accumulator.finish(last.map_or_else(Gradients::new, gradients));
        device.rehearse(|| update(&mut self.optimizer, all()))
    }

    /// Starts a step on the mean loss of its scored items, and does not wait for it.
    pub fn step(&mut self, input: StepInput, lr: f64) -> Result<Tensor> {
        let StepInput { mut batches, scored } = input;
        // Ranks divide by their joint count once their gradients are summed.
        let weight = if self.parallel.is_some() { 1.0 } else { 1.0 / scored.max(1) as f64 };
        let (gradients, device) = (self.gradients(weight), self.model.device());

        let last = batches.pop_if(|_| !self.updates_apart);
        for batch in batches {
            device.step(|| self.accumulator.add(gradients(batch)))?;
        }
        self.optimizer.set_lr(lr);
        let all = || self.accumulator.finish(last.map_or_else(Gradients::new, gradients));
        let Some(parallel) = &mut self.parallel else {
            return device.step(|| update(&mut self.optimizer, all()));
        };
        let gradients = parallel.gradients(scored, all)?.0;
        Ok(outcome(loss_of(&gradients), parallel.update(&mut self.optimizer, gradients)?))
    }
}

fn update(optimizer: &mut AdamW, gradients: Gradients) -> Tensor {
    outcome(loss_of(&gradients), optimizer.step(gradients))
}

fn loss_of(gradients: &Gradients) -> Tensor {
    gradients.loss().expect("backward records its loss").clone()
}

/// What [`Outcome::wait`] reads.
fn outcome(loss: Tensor, report: StepReport) -> Tensor {
    Tensor::stack(&[loss, report.grad_norm().clone(), report.applied().to(DType::F32)], 0)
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

    /// The oldest result, unless it is also the newest.
    pub fn pop_earlier(&mut self) -> Option<(Readback, T)> {
        if self.0.len() > 1 { self.0.pop_front() } else { None }
    }

    /// The oldest result if it is ready, or if the caller means to `wait` for it.
    pub fn pop(&mut self, wait: bool) -> Option<(Readback, T)> {
        let due = wait || self.0.len() > MOST_IN_FLIGHT || self.0.front()?.0.is_ready();
        if due { self.0.pop_front() } else { None }
    }
}

#[cfg(test)]
mod tests {
    use std::iter::repeat_n;

    use rushlight::testing::{dry_run, last_plan};
    use rushlight_models::{ModelConfig, Row};

    use super::*;

    #[test]
    fn the_full_gpt2_step_is_one_lean_plan() -> Result<()> {
        let device = dry_run();
        let model = Model::new(&ModelConfig::preset("gpt2")?.dropout(0.0), None, &device)?;
        let mut stepper = Stepper::new(&model, 0.1, 1.0, DType::BF16)?;
        let mut step = |rows: usize, lr| {
            let row = Row::next_tokens(repeat_n((1, true), 1025));
            let batches = vec![Batch::even(&vec![row; rows], [32, 1024], &device)];
            stepper.step(StepInput { batches, scored: rows * 1024 }, lr).map(drop)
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
        // Twelve blocks of four products and the head in eight chunks, each in three roles.
        assert_eq!(
            (plan.matmuls, plan.attentions, plan.attention_grads),
            (3 * (4 * 12 + 8), 12, 12)
        );
        assert_eq!((plan.state_copies, plan.fallbacks.len()), (0, 0));
        assert!(plan.kernels <= 110, "{} kernels", plan.kernels);
        assert!(plan.arena_bytes <= 11_700_000_000, "an arena of {} bytes", plan.arena_bytes);
        Ok(())
    }
}
