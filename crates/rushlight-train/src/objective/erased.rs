//! An [`Objective`] without its types, so that the trainer is compiled once and tasks fit in a table.

use std::any::Any;
use std::sync::Arc;

use rushlight::{Device, Result, StepOutput};
use rushlight_models::ModelConfig;
use serde_json::{Map, Value};

use super::{Defaults, Loss, Objective, Reader, Start, Trainable, WholeStep};
use crate::{Evaluation, Examples, Measure, PassRows};

pub(crate) trait AnyBatch: StepOutput + Any + Send {}

impl<B: StepOutput + Any + Send> AnyBatch for B {}

/// Each method is [`Objective`]'s, and must be given what this same objective made.
pub(crate) trait AnyObjective: Send + Sync {
    fn read(&mut self, reader: &mut Reader<'_>) -> Result<Arc<dyn Examples>>;
    fn model(&self, start: &Start<'_>) -> Result<Box<dyn Trainable>>;
    fn collate(
        &self,
        data: &dyn Examples,
        pass: &PassRows,
        device: &Device,
    ) -> Result<Box<dyn AnyBatch>>;
    fn loss(&self, model: &dyn Trainable, batch: &dyn AnyBatch) -> Loss;
    fn prepare(
        &self,
        data: &dyn Examples,
        model: &dyn Trainable,
        batches: Vec<&mut dyn AnyBatch>,
        step: &WholeStep<'_>,
    ) -> Result<()>;
    fn measure(
        &self,
        data: &dyn Examples,
        outputs: &[(usize, Vec<f32>)],
        evaluation: &mut Evaluation,
    ) -> Result<()>;
    fn predict(
        &self,
        data: &dyn Examples,
        row: usize,
        outputs: &[f32],
    ) -> Result<Map<String, Value>>;
    fn summed_outputs(&self) -> usize;
    fn summarize(&self, sums: &[f64]) -> Vec<Measure>;
    fn defaults(&self, config: Option<&ModelConfig>) -> Defaults;
    fn describe(&self) -> Value;
}

const MADE_BY_IT: &str = "the same objective made it";

fn own<T: Any>(value: &dyn Any) -> &T {
    value.downcast_ref().expect(MADE_BY_IT)
}

/// Has both traits' methods under one name, so it is kept apart from the objective itself.
struct Erased<O>(O);

pub(crate) fn erase(objective: impl Objective) -> Box<dyn AnyObjective> {
    Box::new(Erased(objective))
}

impl<O: Objective> AnyObjective for Erased<O> {
    fn read(&mut self, reader: &mut Reader<'_>) -> Result<Arc<dyn Examples>> {
        Ok(Arc::new(self.0.read(reader)?))
    }

    fn model(&self, start: &Start<'_>) -> Result<Box<dyn Trainable>> {
        Ok(Box::new(self.0.model(start)?))
    }

    fn collate(
        &self,
        data: &dyn Examples,
        pass: &PassRows,
        device: &Device,
    ) -> Result<Box<dyn AnyBatch>> {
        Ok(Box::new(self.0.collate(own(data), pass, device)?))
    }

    fn loss(&self, model: &dyn Trainable, batch: &dyn AnyBatch) -> Loss {
        self.0.loss(own(model), own(batch))
    }

    fn prepare(
        &self,
        data: &dyn Examples,
        model: &dyn Trainable,
        batches: Vec<&mut dyn AnyBatch>,
        step: &WholeStep<'_>,
    ) -> Result<()> {
        let batches =
            batches.into_iter().map(|it| (it as &mut dyn Any).downcast_mut().expect(MADE_BY_IT));
        self.0.prepare(own(data), own(model), &mut Vec::from_iter(batches), step)
    }

    fn measure(
        &self,
        data: &dyn Examples,
        outputs: &[(usize, Vec<f32>)],
        evaluation: &mut Evaluation,
    ) -> Result<()> {
        self.0.measure(own(data), outputs, evaluation)
    }

    fn predict(
        &self,
        data: &dyn Examples,
        row: usize,
        outputs: &[f32],
    ) -> Result<Map<String, Value>> {
        self.0.predict(own(data), row, outputs)
    }

    fn summed_outputs(&self) -> usize {
        self.0.summed_outputs()
    }

    fn summarize(&self, sums: &[f64]) -> Vec<Measure> {
        self.0.summarize(sums)
    }

    fn defaults(&self, config: Option<&ModelConfig>) -> Defaults {
        self.0.defaults(config)
    }

    fn describe(&self) -> Value {
        self.0.describe()
    }
}
