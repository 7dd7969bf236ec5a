//! Vectors that put each anchor nearest to its positive, among all the texts of its step.
//!
//! A step may be split into passes and among ranks, and its loss still spans all of it. All texts then
//! go through the model once without gradients, into a table with a slot for each. Each pass takes the
//! whole step's loss with its own slots computed anew, and so gets exactly its part of the gradient.
//! The field calls this gradient caching. A step of one pass needs no table.

use std::collections::{HashMap, HashSet};

use rushlight::nn::Module;
use rushlight::{DType, Device, Result, StepOutput, Tensor, autocast};
use rushlight_models::{Embedder, ModelConfig, ModelKind, Tokens};
use serde_json::{Map, Value};

use super::{Texts, number};
use crate::errors::invalid;
use crate::{
    Defaults, Evaluation, Examples, Loss, Measure, Objective, PassRows, Piece, Reader, Start, Task,
    WholeStep,
};

/// The factor on the cosines, as in `sentence-transformers`.
const SCALE: f64 = 20.0;
const LEAST_NORM: f64 = 1e-12;
/// Far below any score.
const EXCLUDED: f64 = -1e4;
/// Evaluation ranks an anchor among the texts of at most this many rows, so its time stays linear.
const RANKED_ROWS: usize = 10_000;
const ANCHORS_AT_ONCE: usize = 256;

/// The task `embed`: the cross-entropy of each anchor's positive among the positives and negatives of
/// its step, measured by the mean reciprocal rank and by recall at 1.
#[derive(Clone, Copy, Debug, Default)]
pub struct Embed;

/// The texts of one pass, and their places in their step.
pub struct EmbedBatch {
    tokens: Tokens,
    pieces: Vec<Piece>,
    /// The sequences that a row may have, and the rows that a step may have. The slot of a text is
    /// its number in its row times the second, plus its row's number in the step.
    shape: [usize; 2],
    /// A pass that is only planned, or evaluated, has none.
    step: Option<InStep>,
}

struct InStep {
    /// For each slot, the number of its text in this pass, or -1.
    places: Tensor,
    /// `[slots, width]`: the vectors of other passes' texts.
    table: Tensor,
    /// `[anchors, slots after the anchors']`: 1 for an anchor's positive and its negatives.
    competes: Tensor,
}

impl StepOutput for EmbedBatch {
    fn tensors<'a>(&'a self, tensors: &mut Vec<&'a Tensor>) {
        self.tokens.tensors(tensors);
    }
}

impl Objective for Embed {
    type Data = Texts;
    type Model = Embedder;
    type Batch = EmbedBatch;

    fn read(&mut self, reader: &mut Reader<'_>) -> Result<Texts> {
        reader.use_head(ModelKind::Embedder)?;
        let texts = Texts::read(reader, Task::Embed)?;
        let mut candidates = (0..texts.count()).flat_map(|row| texts.checksums(row).split_off(1));
        let first = candidates.next();
        if reader.has_answers() && candidates.all(|other| Some(other) == first) {
            let path = reader.path().display();
            return Err(invalid(format_args!(
                "{path} has only one positive and no negative, so an anchor has nothing to choose from"
            )));
        }
        Ok(texts)
    }

    fn model(&self, start: &Start<'_>) -> Result<Embedder> {
        start.pretrained()
    }

    fn collate(&self, data: &Texts, pass: &PassRows, device: &Device) -> Result<EmbedBatch> {
        let (tokens, pieces) = (data.tokens_of(pass, device), pass.pieces.clone());
        Ok(EmbedBatch { tokens, pieces, shape: [data.most_parts(), pass.step_rows], step: None })
    }

    fn prepare(
        &self,
        data: &Texts,
        model: &Embedder,
        batches: &mut [&mut EmbedBatch],
        step: &WholeStep<'_>,
    ) -> Result<()> {
        let (device, shape) = (model.device(), batches[0].shape);
        if shape == [2, 1] {
            return Err(invalid(
                "a step of one row without negatives teaches nothing; raise --batch, or add rows",
            ));
        }
        let numbers = HashMap::<_, _>::from_iter(step.rows.iter().copied().zip(0..));
        let places = Vec::from_iter(batches.iter().map(|batch| {
            let mut places = vec![-1; shape[0] * shape[1]];
            for (place, piece) in (0i64..).zip(&batch.pieces) {
                places[piece.part * shape[1] + numbers[&piece.row]] = place;
            }
            Tensor::from_vec(places, [shape[0] * shape[1]], device)
        }));
        let mut table = empty_table(model, shape);
        if batches.len() > 1 || !step.is_alone() {
            // The passes that follow draw the same masks for dropout.
            let draws = device.random_state();
            for (batch, places) in batches.iter().zip(&places) {
                table = step.forward(|| placed(&model.forward(&batch.tokens), places, &table))?;
            }
            device.set_random_state(draws);
            table = step.sum_over_ranks(&table)?;
        }
        let competes = competing(
            &Vec::from_iter(step.rows.iter().map(|&row| data.checksums(row))),
            shape,
            device,
        );
        for (batch, places) in batches.iter_mut().zip(places) {
            batch.step = Some(InStep { places, table: table.clone(), competes: competes.clone() });
        }
        Ok(())
    }

    fn loss(&self, model: &Embedder, batch: &EmbedBatch) -> Loss {
        let (vectors, device) = (model.forward(&batch.tokens), model.device());
        if !model.is_training() {
            // Evaluation takes the loss from the vectors of all its rows.
            return Loss { sum: Tensor::zeros([], DType::F32, device), outputs: Some(vectors) };
        }
        let [parts, rows] = batch.shape;
        let unprepared;
        let InStep { places, table, competes } = match &batch.step {
            Some(step) => step,
            None => {
                let places = Tensor::from_vec(vec![-1i64; parts * rows], [parts * rows], device);
                let (table, competes) =
                    (empty_table(model, batch.shape), competing(&[], batch.shape, device));
                unprepared = InStep { places, table, competes };
                &unprepared
            }
        };
        let all = placed(&vectors, places, table).split(&[rows, (parts - 1) * rows], 0);
        let scores = competes.ne(0).select(scores(&all[0], &all[1]), EXCLUDED);
        let losses = scores.cross_entropy_per_label(&Tensor::arange(rows, device));
        // It has the gradient of the whole step's loss, and the value of this pass's anchors.
        let (whole, own) =
            (losses.sum(), places.narrow(0, 0, rows).ge(0).select(&losses, 0.0).sum());
        (&whole - whole.detach() + own.detach()).into()
    }

    fn measure(
        &self,
        data: &Texts,
        outputs: &[(usize, Vec<f32>)],
        evaluation: &mut Evaluation,
    ) -> Result<()> {
        let mut results = Vec::new();
        for rows in outputs.chunks(outputs.len().div_ceil(outputs.len().div_ceil(RANKED_ROWS))) {
            results.extend(losses_and_ranks(data, rows)?);
        }
        let mean = |of: fn(&(f64, usize)) -> f64| {
            results.iter().map(of).sum::<f64>() / results.len() as f64
        };
        evaluation.loss = mean(|&(loss, _)| loss);
        evaluation.measures.push(Measure::score("mrr", mean(|&(_, rank)| 1.0 / rank as f64)));
        evaluation
            .measures
            .push(Measure::score("recall_at_1", mean(|&(_, rank)| f64::from(rank == 1))));
        Ok(())
    }

    fn predict(&self, _: &Texts, _: usize, vector: &[f32]) -> Result<Map<String, Value>> {
        Ok(Map::from_iter([("embedding".to_owned(), vector.iter().copied().map(number).collect())]))
    }

    fn defaults(&self, _: Option<&ModelConfig>) -> Defaults {
        Defaults { lr: 2e-5, lora_lr: 2e-4, epochs: 1..=5, ..Defaults::default() }
    }
}

/// Of host values, so that a plan takes it as an input, like a table that is filled.
fn empty_table(model: &Embedder, [parts, rows]: [usize; 2]) -> Tensor {
    let shape = [parts * rows, model.config().hidden_size()];
    Tensor::from_vec(vec![0f32; shape[0] * shape[1]], shape, model.device())
}

/// `table` with the directions of `vectors` in the slots that have `places` among them.
fn placed(vectors: &Tensor, places: &Tensor, table: &Tensor) -> Tensor {
    let own = vectors.normalize(1, LEAST_NORM).index_select(0, &places.maximum(0));
    places.ge(0).unsqueeze(1).select(own, table)
}

fn scores(anchors: &Tensor, candidates: &Tensor) -> Tensor {
    autocast(DType::F32, || anchors.matmul(&candidates.t())) * SCALE
}

/// For each anchor's checksum, those of the texts that are no negatives of it: itself, and the positives
/// of all its rows.
fn friends(rows: &[Vec<u64>]) -> HashMap<u64, HashSet<u64>> {
    let mut friends = HashMap::<_, HashSet<_>>::new();
    rows.iter().for_each(|texts| friends.entry(texts[0]).or_default().extend(&texts[..2]));
    friends
}

/// [`InStep::competes`] for `rows` of checksums. A row that is missing has only its own slot, and no loss.
fn competing(rows: &[Vec<u64>], [parts, capacity]: [usize; 2], device: &Device) -> Tensor {
    let (width, friends) = ((parts - 1) * capacity, friends(rows));
    let mut competes = vec![0i32; capacity * width];
    for (number, own) in competes.chunks_mut(width).enumerate() {
        if let Some(friends) = rows.get(number).map(|texts| &friends[&texts[0]]) {
            for (row, texts) in rows.iter().enumerate() {
                for (part, text) in texts[1..].iter().enumerate() {
                    own[part * capacity + row] = i32::from(!friends.contains(text));
                }
            }
        }
        own[number] = 1;
    }
    Tensor::from_vec(competes, [capacity, width], device)
}

/// The loss of each row's positive among the distinct positives and negatives of all `rows`, and its
/// rank from 1. A tie counts against it, so that equal vectors earn nothing.
fn losses_and_ranks(data: &Texts, rows: &[(usize, Vec<f32>)]) -> Result<Vec<(f64, usize)>> {
    let checksums = Vec::from_iter(rows.iter().map(|(row, _)| data.checksums(*row)));
    let (friends, width) = (friends(&checksums), rows[0].1.len() / checksums[0].len());
    let (mut columns, mut candidates) = (HashMap::new(), Vec::<f32>::new());
    for (texts, (_, vectors)) in checksums.iter().zip(rows) {
        for (&text, vector) in texts.iter().zip(vectors.chunks(width)).skip(1) {
            columns.entry(text).or_insert_with(|| {
                candidates.extend(vector);
                candidates.len() / width - 1
            });
        }
    }
    let device = Device::cpu()?;
    let directions = |values: Vec<f32>| {
        let shape = [values.len() / width, width];
        Tensor::from_vec(values, shape, &device).normalize(1, LEAST_NORM)
    };
    let (candidates, mut results) = (device.step(|| directions(candidates))?, Vec::new());
    for (rows, checksums) in rows.chunks(ANCHORS_AT_ONCE).zip(checksums.chunks(ANCHORS_AT_ONCE)) {
        let anchors =
            directions(rows.iter().flat_map(|(_, vectors)| &vectors[..width]).copied().collect());
        let mut all = scores(&anchors, &candidates).to_vec::<f32>()?;
        for (scores, texts) in all.chunks_mut(columns.len()).zip(checksums) {
            let own = scores[columns[&texts[1]]];
            for &column in friends[&texts[0]].iter().filter_map(|text| columns.get(text)) {
                scores[column] = f32::NEG_INFINITY;
            }
            let others: f64 = scores.iter().map(|&score| f64::from(score - own).exp()).sum();
            results
                .push((others.ln_1p(), 1 + scores.iter().filter(|&&score| score >= own).count()));
        }
    }
    Ok(results)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_repeated_text_is_never_its_own_negative() {
        // The second row repeats the first's positive, the third its anchor, and the third's negative is an anchor.
        let rows = [vec![1, 10, 20], vec![2, 10], vec![1, 11, 2]];
        let competes = competing(&rows, [3, 4], &Device::cpu().unwrap()).to_vec::<i32>().unwrap();
        let expected = [
            [1, 0, 0, 0, 1, 0, 1, 0],
            [0, 1, 1, 0, 1, 0, 0, 0],
            [0, 0, 1, 0, 1, 0, 1, 0],
            [0, 0, 0, 1, 0, 0, 0, 0],
        ];
        assert_eq!(competes, expected.as_flattened());
    }
}
