//! The rows that a run trains or evaluates on, and batches of them.

use std::sync::Arc;

use rushlight::{Device, Result, StepOutput, Tensor};
use rushlight_models::Room;
use serde_json::Value;

use super::subset::Subset;
use crate::objective::erased::{AnyBatch, AnyObjective};
use crate::passes::pieces;
use crate::speed::Work;
use crate::{Examples, PassRows, Unit};

/// Rows with the objective that makes their batches.
#[derive(Clone)]
pub(crate) struct Set {
    pub objective: Arc<dyn AnyObjective>,
    pub rows: Subset,
    /// See [`PassRows::step_rows`].
    pub step_rows: usize,
}

impl std::ops::Deref for Set {
    type Target = dyn Examples;

    fn deref(&self) -> &dyn Examples {
        &self.rows
    }
}

impl Set {
    pub fn whole(
        objective: Arc<dyn AnyObjective>,
        all: Arc<dyn Examples>,
        step_rows: usize,
    ) -> Self {
        Self { objective, rows: Subset::whole(all, Value::Null), step_rows }
    }

    /// The same objective on all of other rows.
    pub fn with_all(&self, rows: impl Examples) -> Self {
        Self::whole(self.objective.clone(), Arc::new(rows), self.step_rows)
    }

    /// Prompts have none until they are answered.
    pub fn has_loss(&self) -> bool {
        self.rows.prompts().is_none()
    }

    /// The model's input. Room that is left is not scored, so a pass of tokens has the shape of its size.
    pub fn batch(&self, pass: &PassRows, device: &Device) -> Result<Batch> {
        let mut pass = PassRows { step_rows: self.step_rows, ..pass.clone() };
        pass.pieces.iter_mut().for_each(|piece| piece.row = self.rows.in_all(piece.row));
        let real = pass.pieces.iter().map(|piece| piece.need.tokens).sum();
        let all = if self.unit() == Unit::Tokens { pass.room.tokens } else { real };
        Ok(Batch {
            input: self.objective.collate(&*self.rows.all, &pass, device)?,
            work: Work { all, real },
        })
    }

    /// A batch of the shape that a pass in `room` has. Only tokens have filler to make it of.
    pub fn batch_like(&self, room: Room, device: &Device) -> Result<Batch> {
        let rows = if self.unit() == Unit::Tokens { 0 } else { room.tokens.min(self.count()) };
        self.batch(&PassRows::new(pieces(&**self, &Vec::from_iter(0..rows)), room), device)
    }
}

/// The input of one forward pass.
pub(crate) struct Batch {
    pub input: Box<dyn AnyBatch>,
    pub work: Work,
}

impl Batch {
    #[cfg(test)]
    pub fn of(tokens: rushlight_models::Tokens) -> Self {
        Self { input: Box::new(tokens), work: Work::default() }
    }

    /// What it takes on the device, with what a model makes of it on the host, such as positions.
    pub fn bytes(&self) -> u64 {
        let mut tensors = Vec::new();
        self.input.tensors(&mut tensors);
        let own: usize = tensors.iter().map(|tensor| tensor.numel() * tensor.dtype().size()).sum();
        own.max(6 * self.work.all * size_of::<i64>()) as u64
    }
}

/// The input of one optimizer step.
#[derive(Default)]
pub(crate) struct StepInput {
    /// GRPO has none in a step whose rewards favour no answer.
    pub batches: Vec<Batch>,
    /// The scored items of all ranks' batches.
    pub scored: usize,
    /// The rows of all ranks, as the objective numbers them.
    pub rows: Vec<usize>,
}

impl StepInput {
    pub fn work(&self) -> Work {
        self.batches.iter().fold(Work::default(), |sum, batch| Work {
            all: sum.all + batch.work.all,
            real: sum.real + batch.work.real,
        })
    }
}

impl StepOutput for StepInput {
    fn tensors<'a>(&'a self, tensors: &mut Vec<&'a Tensor>) {
        self.batches.iter().for_each(|batch| batch.input.tensors(tensors));
    }
}
