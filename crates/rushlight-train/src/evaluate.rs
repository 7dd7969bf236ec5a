//! A model's loss on data.

use std::path::PathBuf;

use rushlight::nn::Module;
use rushlight::{DType, Device, Draft, Result, Tensor, autocast, no_grad};
use rushlight_models::ModelFiles;

use crate::errors::{F16_RANGE, invalid};
use crate::memory::Division;
use crate::step::InFlight;
use crate::task::{Batch, Bounds, Examples, Model, Packer, PassRows, Role, Test, inference_groups};
use crate::{Event, Reading};

/// The settings of [`evaluate`] and [`predict`](crate::predict). Start from [`EvalSettings::new`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EvalSettings {
    /// A text file, a table, or a folder of either; for an image model, a folder for each class.
    pub data: PathBuf,
    /// How the data is read.
    pub reading: Reading,
    /// The rows whose tokens bound a pass, which changes only rounding. The default is as in training.
    pub batch: Option<usize>,
    /// Tokens in a row, with the same default as in training.
    pub seq: Option<usize>,
    /// The type to compute in. By default, the one that the device prefers.
    pub dtype: Option<DType>,
    /// Rounds the linear layers of the model's blocks to NF4 as they load.
    pub four_bits: bool,
}

impl EvalSettings {
    /// The default settings for evaluating on `data`.
    pub fn new(data: impl Into<PathBuf>) -> Self {
        Self {
            data: data.into(),
            reading: Reading::default(),
            batch: None,
            seq: None,
            dtype: None,
            four_bits: false,
        }
    }
}

/// How well a model predicts its data.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Evaluation {
    /// The mean cross-entropy of a token, or of a classifier's example, in nats.
    pub loss: f64,
    /// How many tokens or examples were scored.
    pub scored: usize,
    /// The share of the examples that a classifier labelled correctly.
    pub accuracy: Option<f64>,
}

impl Evaluation {
    /// The exponential of the loss.
    pub fn perplexity(&self) -> f64 {
        self.loss.exp()
    }
}

/// Loads a model and scores the data as training would.
pub fn evaluate(
    model: &ModelFiles,
    settings: &EvalSettings,
    device: &Device,
    mut on_event: impl FnMut(Event<'_>),
) -> Result<Evaluation> {
    let Test { model, examples, batch, dtype } =
        Test::load(Role::Evaluation, model, settings, device, &mut on_event)?;
    let rows = Vec::from_iter(0..examples.count());
    let mut report = |done| on_event(Event::Evaluating { done, total: rows.len() });
    let scorer = Scorer::new(&model, &*examples, &rows, batch, dtype);
    let evaluation = scorer.score(&rows, &mut report)?.mean(&model);
    if !evaluation.loss.is_finite() {
        let cause = match dtype {
            DType::F16 => F16_RANGE,
            _ => "the model's weights are damaged, or its training diverged",
        };
        return Err(invalid(format_args!("the loss is not finite; {cause}")));
    }
    Ok(evaluation)
}

/// Sums over rows, so that those of several shares of the data add up.
#[derive(Clone, Copy, Default)]
pub(crate) struct Totals {
    pub loss: f64,
    /// Counted only for a classifier.
    pub correct: usize,
    pub scored: usize,
}

impl Totals {
    pub fn plus(self, other: Self) -> Self {
        let (correct, scored) = (self.correct + other.correct, self.scored + other.scored);
        Self { loss: self.loss + other.loss, correct, scored }
    }

    pub fn mean(self, model: &Model) -> Evaluation {
        let accuracy = model.classes().map(|_| self.correct as f64 / self.scored as f64);
        Evaluation { loss: self.loss / self.scored as f64, scored: self.scored, accuracy }
    }
}

/// Takes rows through a model in eval mode.
pub(crate) struct Scorer<'a> {
    model: &'a Model,
    examples: &'a dyn Examples,
    packer: Packer,
    batch: usize,
    dtype: DType,
}

impl<'a> Scorer<'a> {
    /// For any of `rows`, in passes with about the tokens of at most `batch` of them.
    pub fn new(
        model: &'a Model,
        examples: &'a dyn Examples,
        rows: &[usize],
        batch: usize,
        dtype: DType,
    ) -> Self {
        let bounds = Bounds::of(batch, model.config(), Division::default());
        Self::within(model, examples, rows, bounds, dtype)
    }

    pub fn within(
        model: &'a Model,
        examples: &'a dyn Examples,
        rows: &[usize],
        bounds: Bounds,
        dtype: DType,
    ) -> Self {
        let packer = Packer::for_inference(examples, rows, bounds);
        Self { model, examples, packer, batch: bounds.batch, dtype }
    }

    /// Each size of pass that [`score`](Self::score) may have, the largest first.
    pub fn drafts(&self) -> Result<Vec<Draft>> {
        let device = self.model.device();
        let draft = |&room| {
            let batch = self.examples.batch(&PassRows::empty(room), device)?;
            device.draft(|| self.in_eval_mode(|| self.sums(&batch)))
        };
        self.packer.sizes().iter().rev().map(draft).collect()
    }

    /// Compiles each size of pass that [`score`](Self::score) may have.
    pub fn rehearse(&self) -> Result<()> {
        let device = self.model.device();
        self.packer.sizes().iter().rev().try_for_each(|&room| {
            let batch = self.examples.batch(&PassRows::empty(room), device)?;
            device.rehearse(|| self.in_eval_mode(|| self.sums(&batch)))
        })
    }

    /// `report` is told how many of the rows are done.
    pub fn score(&self, rows: &[usize], report: &mut dyn FnMut(usize)) -> Result<Totals> {
        let scored = rows.iter().map(|&row| self.examples.scored_in(row)).sum();
        let mut totals = Totals { scored, ..Totals::default() };
        self.infer(
            rows,
            |batch| self.sums(batch),
            report,
            |_, sums| {
                totals.loss += f64::from(sums[0]);
                totals.correct += sums.get(1).map_or(0, |&correct| correct as usize);
            },
        )?;
        Ok(totals)
    }

    /// The loss, and for a classifier the number of right answers.
    fn sums(&self, batch: &Batch) -> Tensor {
        if self.model.classes().is_none() {
            return self.model.summed_loss(batch).unsqueeze(0);
        }
        let (logits, labels) = (self.model.logits(batch), batch.labels());
        let correct = logits.argmax(1, false).eq(&labels).to(DType::F32).sum();
        Tensor::stack(&[logits.cross_entropy_per_label(&labels).sum(), correct], 0)
    }

    /// Runs `record` on each pass of `rows`. `take` gets the pass and the values of its result.
    pub fn infer(
        &self,
        rows: &[usize],
        record: impl Fn(&Batch) -> Tensor,
        report: &mut dyn FnMut(usize),
        mut take: impl FnMut(&PassRows, &[f32]),
    ) -> Result<()> {
        let (device, mut in_flight, mut done) = (self.model.device(), InFlight::new(), 0);
        let passes = inference_groups(rows, self.batch)
            .flat_map(|rows| self.packer.split(self.examples, rows));
        let mut passes = passes.peekable();
        while let Some(pass) = passes.next() {
            let batch = self.examples.batch(&pass, device)?;
            let result = device.step(|| self.in_eval_mode(|| record(&batch)))?;
            in_flight.push(result.read()?, pass);
            while let Some((result, pass)) = in_flight.pop(passes.peek().is_none()) {
                take(&pass, &result.to_vec::<f32>()?);
                done += pass.pieces.iter().filter(|piece| piece.part == 0).count();
                report(done);
            }
        }
        Ok(())
    }

    fn in_eval_mode(&self, record: impl FnOnce() -> Tensor) -> Tensor {
        let _mode = self.model.scoped_eval();
        no_grad(|| autocast(self.dtype, record))
    }
}
