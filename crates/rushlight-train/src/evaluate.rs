//! A model's loss on data.

use std::path::PathBuf;

use rushlight::nn::Module;
use rushlight::{DType, Device, Result, Tensor, autocast, no_grad};
use rushlight_models::ModelFiles;

use crate::errors::invalid;
use crate::step::InFlight;
use crate::task::{Batch, Examples, Model, Role, Test};
use crate::{Event, Reading};

/// The settings of [`evaluate`] and [`predict`](crate::predict). Start from [`EvalSettings::new`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EvalSettings {
    /// A text file, a table, or a folder of either; for an image model, a folder for each class.
    pub data: PathBuf,
    /// How the data is read.
    pub reading: Reading,
    /// Rows in one forward pass, which does not change the result. The default is as in training.
    pub batch: Option<usize>,
    /// Tokens in a row, with the same default as in training.
    pub seq: Option<usize>,
    /// The type to compute in. By default, the one that the device prefers.
    pub dtype: Option<DType>,
}

impl EvalSettings {
    /// The default settings for evaluating on `data`.
    pub fn new(data: impl Into<PathBuf>) -> Self {
        Self { data: data.into(), reading: Reading::default(), batch: None, seq: None, dtype: None }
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
    let evaluation = score(&model, &*examples, &rows, batch, dtype, &mut on_event)?.mean(&model);
    if !evaluation.loss.is_finite() {
        return Err(invalid(
            "the loss is not finite; the model's weights are damaged, or its training diverged",
        ));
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

/// Scores `rows` of `examples`, `batch` at a time.
pub(crate) fn score(
    model: &Model,
    examples: &dyn Examples,
    rows: &[usize],
    batch: usize,
    dtype: DType,
    on_event: &mut dyn FnMut(Event<'_>),
) -> Result<Totals> {
    let scored = rows.iter().map(|&row| examples.scored_in(row)).sum();
    let mut totals = Totals { scored, ..Totals::default() };
    let record = |batch: &Batch| {
        let logits = model.logits(batch);
        let mut sums = vec![logits.cross_entropy_per_label(&batch.labels).sum()];
        if model.classes().is_some() {
            sums.push(logits.argmax(1, false).eq(&batch.labels).to(DType::F32).sum());
        }
        Tensor::stack(&sums, 0)
    };
    infer(model, examples, rows, batch, dtype, record, on_event, |_, sums| {
        totals.loss += f64::from(sums[0]);
        totals.correct += sums.get(1).map_or(0, |&correct| correct as usize);
    })?;
    Ok(totals)
}

/// Runs `record` in eval mode on batches of `rows`, the longest first. `take` gets each batch's
/// rows and the values of its result. A group of chats may need several batches, each with all its rows.
#[expect(clippy::too_many_arguments)]
pub(crate) fn infer(
    model: &Model,
    examples: &dyn Examples,
    rows: &[usize],
    capacity: usize,
    dtype: DType,
    record: impl Fn(&Batch) -> Tensor,
    on_event: &mut dyn FnMut(Event<'_>),
    mut take: impl FnMut(&[usize], &[f32]),
) -> Result<()> {
    let rows = examples.longest_first(rows);
    let groups = rows.chunks(capacity);
    let (_mode, device, total) = (model.scoped_eval(), model.device(), groups.len());
    let mut in_flight = InFlight::new();
    for (rows, number) in groups.zip(1..) {
        let batches = examples.batches(rows, capacity, device)?;
        for (batch, left) in batches.iter().zip((0..batches.len()).rev()) {
            let result = device.step(|| no_grad(|| autocast(dtype, || record(batch))))?;
            in_flight.push(result.read()?, (rows, number));
            while let Some((result, (rows, done))) = in_flight.pop(number == total && left == 0) {
                take(rows, &result.to_vec::<f32>()?);
                on_event(Event::Evaluating { done, total });
            }
        }
    }
    Ok(())
}
