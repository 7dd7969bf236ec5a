//! One optimizer step, as both the trainer and the benchmark take it.

use std::collections::VecDeque;

use rushlight::comm::DataParallel;
use rushlight::nn::{Module, Stateful};
use rushlight::optim::{Accumulator, AdamW, LossScale};
use rushlight::{DType, Draft, Gradients, Readback, Result, Tensor, Variable, on_host};
use serde::{Deserialize, Serialize};

use crate::Loss;
use crate::settings::{Sharded, Stepping};
use crate::task::{Batch, Model, StepInput};

/// How far the host may run ahead. Waiting for a result this old never leaves the device idle,
/// and an interrupted run has few steps to finish.
const MOST_IN_FLIGHT: usize = 4;

/// What of the optimizer waits on the host.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, PartialOrd, Serialize)]
pub(crate) enum OptimizerOnHost {
    #[default]
    Nothing,
    Moments,
    /// The sums of the gradients too.
    All,
}

pub(crate) struct Stepper<'a> {
    model: &'a Model,
    optimizer: AdamW,
    accumulator: Accumulator,
    /// Only f16 has one.
    scale: Option<LossScale>,
    /// The sums of the step's outputs so far, if its objective has a use for them.
    output_sums: Option<Variable>,
    stepping: Stepping,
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
    pub fn alone(model: &'a Model, stepping: Stepping, offloaded: OptimizerOnHost) -> Result<Self> {
        Self::among(None, Sharded::Nothing, model, stepping, offloaded)
    }

    /// With `parallel`, steps are over the batches of all its ranks.
    pub fn among(
        mut parallel: Option<DataParallel>,
        sharded: Sharded,
        model: &'a Model,
        stepping @ Stepping { weight_decay, clip, dtype, .. }: Stepping,
        offloaded: OptimizerOnHost,
    ) -> Result<Self> {
        let build = || {
            let optimizer = on_host(offloaded >= OptimizerOnHost::Moments, || AdamW::new(model));
            Ok(optimizer?.weight_decay(weight_decay).clip(clip))
        };
        let optimizer = match &mut parallel {
            Some(parallel) if sharded == Sharded::Optimizer => parallel.shard(build)?,
            _ => build()?,
        };
        let output_sums = match model.objective.summed_outputs() {
            0 => None,
            width => Some(Variable::new(&Tensor::zeros([width], DType::F32, model.device()))?),
        };
        Ok(Self {
            model,
            output_sums,
            optimizer,
            accumulator: on_host(offloaded == OptimizerOnHost::All, || Accumulator::new(model))?,
            scale: if dtype == DType::F16 { Some(LossScale::new(model.device())?) } else { None },
            stepping,
            updates_apart: false,
            parallel,
        })
    }

    /// Whether the update is a plan of its own, and not part of the last pass.
    pub fn updates_apart(self, updates_apart: bool) -> Self {
        Self { updates_apart, ..self }
    }

    /// Where the loss's scale stands once the steps so far have ended, if there is one.
    pub fn scale_position(&self) -> Result<Option<(f32, i32)>> {
        self.scale.as_ref().map(LossScale::position).transpose()
    }

    /// Puts the loss's scale, if there is one, where a checkpoint had it.
    pub fn restore_scale(&mut self, (scale, clean_steps): (f32, i32)) -> Result<()> {
        if self.scale.is_some() {
            self.scale = Some(LossScale::at(scale, clean_steps, self.model.device())?);
        }
        Ok(())
    }

    /// Records the gradients of a batch's part of a step on `scored` items, in the step's precision.
    fn gradients(&self, scored: usize) -> impl Fn(Batch) -> Gradients + use<'a> {
        let (model, stepping, scale) = (self.model, self.stepping, self.scale.clone());
        let weight = 1.0 / scored.max(1) as f64;
        let sums = self.output_sums.clone();
        move |batch| {
            let Loss { sum: loss, outputs } = stepping.in_precision(|| model.loss(&batch));
            if let Some((sums, outputs)) = sums.as_ref().zip(outputs) {
                sums.assign(&(sums.tensor() + outputs.detach().to(DType::F32).sum_dim(0, false)));
            }
            match &scale {
                Some(scale) => scale.backward(&(loss * weight), 1),
                None => (loss * weight).backward(),
            }
        }
    }

    /// All that a step changes, under its names in a checkpoint.
    pub fn state(&self) -> [(&'static str, &dyn Stateful); 2] {
        [("model", self.model.changing()), ("optimizer", &self.optimizer)]
    }

    /// Compiles and tunes a pass like `batch`, and finds the memory for it. Nothing runs.
    pub fn rehearse(&mut self, batch: Batch) -> Result<()> {
        let (gradients, device) = (self.gradients(1), self.model.device());
        if !self.updates_apart {
            return device.rehearse(|| self.update(gradients(batch)));
        }
        let rehearsed = device.rehearse(|| self.accumulator.add(gradients(batch)));
        self.accumulator.clear();
        rehearsed
    }

    /// Records a pass that `adds_up`, or else a step of one pass.
    pub fn draft_pass(&mut self, batch: Batch, adds_up: bool) -> Result<Draft> {
        let (gradients, device) = (self.gradients(1), self.model.device());
        if adds_up {
            return device.draft(|| self.accumulator.add(gradients(batch)));
        }
        device.draft(|| self.update(gradients(batch)))
    }

    /// Records the end of a step after [such passes](Self::draft_pass), with its `last` if that is part of it.
    pub fn draft_update(&mut self, last: Option<Batch>) -> Result<Draft> {
        let (gradients, device) = (self.gradients(1), self.model.device());
        device.draft(|| self.finish(last.map_or_else(Gradients::new, gradients)))
    }

    /// Starts a step on the mean loss of its scored items, and does not wait for it.
    pub fn step(&mut self, input: StepInput, lr: f64) -> Result<Tensor> {
        let StepInput { mut batches, scored, .. } = input;
        let (gradients, device) = (self.gradients(scored), self.model.device());

        if batches.is_empty() {
            self.add_nothing()?;
        }
        let last = if self.updates_apart { None } else { batches.pop() };
        for batch in batches {
            device.step(|| self.accumulator.add(gradients(batch)))?;
        }
        self.optimizer.set_lr(lr);
        device.step(|| self.finish(last.map_or_else(Gradients::new, gradients)))
    }

    /// Records the update by the sums so far and the `last` gradients.
    fn finish(&mut self, last: Gradients) -> Tensor {
        let all = self.accumulator.finish(last);
        self.update(all)
    }

    /// Records the update by this rank's `gradients` and the others', and returns what [`Outcome::wait`] reads.
    fn update(&mut self, mut gradients: Gradients) -> Tensor {
        if let Some(parallel) = &self.parallel {
            gradients = parallel.sum(gradients);
        }
        let loss = gradients.loss().expect("backward records its loss").clone();
        let report = self.optimizer.step(gradients);
        if let Some(scale) = &self.scale {
            scale.update(&loss, &report);
        }
        Tensor::stack(&[loss, report.grad_norm().clone(), report.applied().to(DType::F32)], 0)
    }

    /// A step without a pass has gradients of zero, so its update is that of the optimizer's momentum.
    fn add_nothing(&mut self) -> Result<()> {
        let (parameters, device) = (self.model.named_parameters()?, self.model.device());
        device.step(|| {
            let mut nothing = Gradients::new();
            for (_, it) in parameters.iter().filter(|(_, it)| it.is_trainable()) {
                nothing.insert(it, Tensor::zeros(it.shape(), it.dtype(), device));
            }
            nothing.set_loss(Tensor::zeros([], DType::F32, device));
            self.accumulator.add(nothing);
        })
    }

    /// This rank's sums of the last step's [outputs](crate::Objective::summed_outputs), which start afresh.
    pub fn take_output_sums(&self) -> Result<Option<Tensor>> {
        let Some(sums) = &self.output_sums else { return Ok(None) };
        self.model.device().step(|| {
            let taken = sums.tensor() + 0.0;
            sums.assign(&Tensor::zeros(sums.shape(), DType::F32, self.model.device()));
            Some(taken)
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
    use crate::objectives::even_tokens;

    fn stepper(model: &Model, dtype: DType) -> Result<Stepper<'_>> {
        let stepping = Stepping { weight_decay: 0.1, clip: 1.0, dtype, is_fp8: false };
        Stepper::alone(model, stepping, OptimizerOnHost::Nothing)
    }

    #[test]
    fn a_scaled_step_in_f16_plans_as_one_in_bf16_does() -> Result<()> {
        let planned = |dtype| -> Result<_> {
            let device = dry_run();
            let model = Model::of_language(&ModelConfig::preset("smollm2-135m")?, None, &device)?;
            let row = Row::next_tokens(repeat_n((1, true), 1025));
            let batches = vec![Batch::of(even_tokens(&vec![row; 32], [32, 1024], &device))];
            stepper(&model, dtype)?
                .step(StepInput { batches, scored: 32 * 1024, rows: Vec::new() }, 0.0)?;
            Ok(last_plan(&device))
        };
        let (narrow, usual) = (planned(DType::F16)?, planned(DType::BF16)?);
        // Only in bf16 does the gate run inside its product, which is cut in two for that in each of 30 blocks.
        assert_eq!((narrow.matmuls + 30, narrow.attentions), (usual.matmuls, usual.attentions));
        assert_eq!((narrow.state_copies, narrow.fallbacks.len()), (0, 0));
        let (arena, usual) = (narrow.arena_bytes, usual.arena_bytes);
        assert!(arena <= usual + usual / 20, "an arena of {arena} bytes, not {usual}");
        Ok(())
    }

    #[test]
    fn the_full_gpt2_step_is_one_lean_plan() -> Result<()> {
        let device = dry_run();
        let model = Model::of_language(&ModelConfig::preset("gpt2")?.dropout(0.0), None, &device)?;
        let mut stepper = stepper(&model, DType::BF16)?;
        let mut step = |rows: usize, lr| {
            let row = Row::next_tokens(repeat_n((1, true), 1025));
            let batches = vec![Batch::of(even_tokens(&vec![row; rows], [32, 1024], &device))];
            stepper.step(StepInput { batches, scored: rows * 1024, rows: Vec::new() }, lr).map(drop)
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
        assert!(plan.kernels <= 134, "{} kernels", plan.kernels);
        assert!(plan.arena_bytes <= 11_700_000_000, "an arena of {} bytes", plan.arena_bytes);
        Ok(())
    }
}
