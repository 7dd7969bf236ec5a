//! Takes rows through a model without training it, for validation, evaluation and prediction.

use std::collections::HashMap;

use rushlight::nn::Module;
use rushlight::{DType, Draft, Result, Tensor, autocast, no_grad};

use crate::passes::{Bounds, Division, Packer};
use crate::step::InFlight;
use crate::task::{Batch, Model, Set};
use crate::{Evaluation, Loss};

/// What a model made of some rows.
#[derive(Default)]
pub(crate) struct Scores {
    /// The sum.
    pub loss: f64,
    /// Each row's [`Loss::outputs`].
    pub outputs: Vec<Vec<f32>>,
}

impl Scores {
    /// The objective's figures, if these are the scores of `rows`.
    pub fn evaluation(self, set: &Set, rows: &[usize]) -> Result<Evaluation> {
        let scored = rows.iter().map(|&row| set.scored_in(row)).sum();
        let (loss, scored_noun) = (self.loss / scored as f64, set.scored_noun().into());
        let mut evaluation = Evaluation { loss, scored, scored_noun, ..Evaluation::default() };
        let outputs =
            Vec::from_iter(rows.iter().map(|&row| set.rows.in_all(row)).zip(self.outputs));
        set.objective.measure(&*set.rows.all, &outputs, &mut evaluation)?;
        Ok(evaluation)
    }
}

/// Takes rows through a model in eval mode.
pub(crate) struct Scorer<'a> {
    model: &'a Model,
    set: &'a Set,
    packer: Packer,
    bounds: Bounds,
    dtype: DType,
}

impl<'a> Scorer<'a> {
    /// For any of `rows`, in passes with about the tokens of at most `batch` of them.
    pub fn new(model: &'a Model, set: &'a Set, rows: &[usize], batch: usize, dtype: DType) -> Self {
        Self::within(
            model,
            set,
            rows,
            Bounds::of(batch, model.config(), Division::default()),
            dtype,
        )
    }

    pub fn within(
        model: &'a Model,
        set: &'a Set,
        rows: &[usize],
        bounds: Bounds,
        dtype: DType,
    ) -> Self {
        let packer = Packer::for_inference(&**set, rows, bounds);
        Self { model, set, packer, bounds, dtype }
    }

    /// Each size of pass that [`infer`](Self::infer) may have, the largest first.
    pub fn drafts(&self) -> Result<Vec<Draft>> {
        let device = self.model.device();
        let draft = |&room| {
            let batch = self.set.batch_like(room, device)?;
            device.draft(|| self.record(&batch).0)
        };
        self.packer.sizes().iter().rev().map(draft).collect()
    }

    /// Compiles each size of pass that [`infer`](Self::infer) may have.
    pub fn rehearse(&self) -> Result<()> {
        let device = self.model.device();
        self.packer.sizes().iter().rev().try_for_each(|&room| {
            let batch = self.set.batch_like(room, device)?;
            device.rehearse(|| self.record(&batch).0)
        })
    }

    /// The rank that scores each of `rows`.
    pub fn owners(&self, rows: &[usize]) -> Vec<usize> {
        let groups = self.bounds.inference_groups(rows);
        groups.flat_map(|group| self.bounds.share.owners(&**self.set, group)).collect()
    }

    /// Those of this rank's part of `rows`. `report` is told how many of that are done.
    pub fn score(&self, rows: &[usize], report: &mut dyn FnMut(usize)) -> Result<Scores> {
        let mut outputs = Vec::new();
        let keep = |_, own| {
            outputs.push(own);
            Ok(())
        };
        Ok(Scores { loss: self.infer(rows, report, keep)?, outputs })
    }

    /// Hands `take` each row of that part in order, with its outputs, and returns the sum of their losses.
    pub fn infer(
        &self,
        rows: &[usize],
        report: &mut dyn FnMut(usize),
        mut take: impl FnMut(usize, Vec<f32>) -> Result<()>,
    ) -> Result<f64> {
        let (device, mut in_flight) = (self.model.device(), InFlight::new());
        let (mut loss, mut done) = (0.0, 0);
        for group in self.bounds.inference_groups(rows) {
            let (mut passes, mut outputs) =
                (self.packer.own_passes(&**self.set, group).into_iter().peekable(), HashMap::new());
            while let Some(pass) = passes.next() {
                let (batch, mut width) = (self.set.batch(&pass, device)?, 0);
                let result = device.step(|| {
                    let result;
                    (result, width) = self.record(&batch);
                    result
                })?;
                in_flight.push(result.read()?, (pass, width));
                while let Some((result, (pass, width))) = in_flight.pop(passes.peek().is_none()) {
                    let mut values = result.to_vec::<f32>()?.into_iter();
                    loss += values.next().map_or(0.0, f64::from);
                    for piece in &pass.pieces {
                        // A preference is one item, however many of its tokens go through the head.
                        let items = piece.need.scored.min(self.set.scored_in(piece.row));
                        let own = Vec::from_iter(values.by_ref().take(items * width));
                        outputs.insert((piece.row, piece.part), own);
                    }
                    done += pass.pieces.iter().filter(|piece| piece.part == 0).count();
                    report(done);
                }
            }
            let share = self.bounds.share;
            for row in share.deal(&**self.set, group).swap_remove(share.rank) {
                take(
                    row,
                    (0..).map_while(|part| outputs.remove(&(row, part))).flatten().collect(),
                )?;
            }
        }
        Ok(loss)
    }

    /// The loss followed by the outputs, and how many of those a scored item has.
    fn record(&self, batch: &Batch) -> (Tensor, usize) {
        let _mode = self.model.scoped_eval();
        let Loss { sum, outputs } = no_grad(|| autocast(self.dtype, || self.model.loss(batch)));
        let width = outputs.as_ref().map_or(0, |outputs| outputs.shape().iter().skip(1).product());
        let flat =
            [sum].into_iter().chain(outputs).map(|it| it.to(DType::F32).reshape([it.numel()]));
        (Tensor::cat(&Vec::from_iter(flat), 0), width)
    }
}
