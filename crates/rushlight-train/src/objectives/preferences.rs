//! What DPO and KTO share: answers that are good or bad, and how much likelier a model makes them than
//! its reference does.
//!
//! The reference is no second model. The starting weights score each answer before the first step, and
//! a batch brings those scores along.

use std::collections::{BTreeMap, HashSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rushlight::{DType, Device, Result, StepOutput, Tensor};
use rushlight_models::{CausalLm, ModelKind, Room, Row, Tokens};
use serde_json::Value;
use xxhash_rust::xxh3::xxh3_64;

use super::chats::Chats;
use super::refining_defaults;
use crate::data::{ID_BITS, SCORED, SECOND};
use crate::errors::invalid;
use crate::examples::inputs_of;
use crate::{Content, Defaults, Examples, PassRows, Reader, Task, Unit};

/// The reference's log-probability of each answer, under a checksum of the answer and its prompt.
#[derive(Debug, Default)]
pub(crate) struct Reference(Mutex<BTreeMap<u64, f32>>);

impl Reference {
    pub fn scores(&self) -> MutexGuard<'_, BTreeMap<u64, f32>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Rows with a good answer, a bad one, or both. All of a row goes through the model in one pass.
#[derive(Clone)]
pub struct Preferences {
    pub(crate) chats: Arc<Chats>,
    task: Task,
    /// The most tokens in a sequence.
    seq: usize,
    pub(crate) reference: Arc<Reference>,
    /// Whether these rows are being scored for the reference, and so are compared with nothing.
    is_for_reference: bool,
    /// Unless the rows are the data's own: for each, the rows whose prompt and whose answer it has.
    crossed: Option<Vec<[usize; 2]>>,
}

/// An answer after its prompt. A template that rewrites earlier turns may make several sequences of it.
struct Answer {
    /// Each id, and whether it is scored.
    sequences: Vec<Vec<(u32, bool)>>,
    is_good: bool,
}

impl Answer {
    fn checksum(&self) -> u64 {
        let flagged = |&(id, is_scored): &(u32, bool)| if is_scored { id | SCORED } else { id };
        let tokens = self.sequences.iter().flatten().map(flagged);
        xxh3_64(&Vec::from_iter(tokens.flat_map(u32::to_le_bytes)))
    }

    fn rows(&self) -> impl Iterator<Item = Row> {
        self.sequences.iter().map(|tokens| Row::next_tokens(tokens.iter().copied()))
    }

    /// The prompt of its first sequence, and the rest of that.
    fn halves(&self) -> [&[(u32, bool)]; 2] {
        let first = &self.sequences[0];
        first.split_at(first.iter().take_while(|(_, is_scored)| !is_scored).count()).into()
    }

    /// Its column in a pass's tables.
    fn side(&self) -> usize {
        usize::from(!self.is_good)
    }
}

impl Preferences {
    pub(super) fn read(
        reader: &mut Reader<'_>,
        task: Task,
        reference: &Arc<Reference>,
    ) -> Result<Self> {
        reader.use_head(ModelKind::CausalLm)?;
        let source = reader.source(Some(task))?;
        let (chats, seq) = Chats::read(reader, source)?;
        let (chats, reference) = (chats.into(), reference.clone());
        Ok(Self { chats, task, seq, reference, is_for_reference: false, crossed: None })
    }

    /// The same rows for the reference to score.
    pub(crate) fn for_reference(&self) -> Self {
        Self { is_for_reference: true, ..self.clone() }
    }

    /// The prompt of each of the `steps`' rows with the answer of the row before it, or in a step's first
    /// row with that of its last. KTO learns from these how far the model has moved.
    pub(crate) fn crossed<'a>(&self, steps: impl IntoIterator<Item = &'a [usize]>) -> Self {
        let mut pairs = Vec::new();
        for rows in steps {
            let before = rows.last().into_iter().chain(rows);
            pairs.extend(rows.iter().zip(before).map(|(&own, &other)| [own, other]));
        }
        Self { crossed: Some(pairs), ..self.clone() }
    }

    /// Whether its steps also need the scores of [crossed](Self::crossed) rows.
    pub(crate) fn crosses(&self) -> bool {
        self.task == Task::Kto
    }

    /// The first of `rows` to hold each answer that the reference has not scored.
    pub(crate) fn unscored(&self, rows: impl Iterator<Item = usize>) -> Vec<usize> {
        let mut known = HashSet::<_>::from_iter(self.reference.scores().keys().copied());
        let is_new = |&row: &usize| {
            self.answers(row).iter().filter(|answer| known.insert(answer.checksum())).count() > 0
        };
        rows.filter(is_new).collect()
    }

    /// Keeps the scores among the `outputs` of a row [for the reference](Self::for_reference).
    pub(crate) fn keep_scores(&self, row: usize, outputs: &[f32]) -> Result<()> {
        for answer in self.answers(row) {
            let score = outputs[answer.side()];
            if !score.is_finite() {
                return Err(invalid(
                    "the reference's score of an answer is not finite; its weights are damaged, or it overflows --dtype f16",
                ));
            }
            self.reference.scores().entry(answer.checksum()).or_insert(score);
        }
        Ok(())
    }

    pub(super) fn is_good(&self, row: usize) -> bool {
        let store = &self.chats.store;
        store.tokens(store.row(row).0).next().is_some_and(|first| first & SECOND == 0)
    }

    fn answers(&self, row: usize) -> Vec<Answer> {
        let Some(crossed) = &self.crossed else { return self.stored_answers(row) };
        let [asking, answering] = crossed[row].map(|row| self.stored_answers(row).swap_remove(0));
        let mut tokens = [asking.halves()[0], answering.halves()[1]].concat();
        tokens.truncate(self.seq);
        vec![Answer { sequences: vec![tokens], is_good: true }]
    }

    fn stored_answers(&self, row: usize) -> Vec<Answer> {
        let (store, mut answers) = (&self.chats.store, Vec::<Answer>::new());
        for range in store.sequences(row) {
            let mut tokens = store.tokens(range).peekable();
            let turns_bad = tokens.peek().is_some_and(|first| first & SECOND != 0);
            let sequence = tokens.map(|token| (token & ID_BITS, token & SCORED != 0)).collect();
            match answers.last_mut() {
                Some(answer) if !turns_bad => answer.sequences.push(sequence),
                _ => answers.push(Answer { sequences: vec![sequence], is_good: !turns_bad }),
            }
        }
        answers
    }

    pub(super) fn batch(&self, pass: &PassRows, device: &Device) -> Result<PreferenceBatch> {
        // Each row scores a token, so there are no more rows than this.
        let capacity = pass.room.scored;
        let (mut rows, mut slots) = (Vec::new(), Vec::new());
        let [mut scores, mut presence] = [(); 2].map(|()| vec![0f32; 2 * capacity]);
        for (place, row) in pass.rows().enumerate() {
            for answer in self.answers(row) {
                let slot = 2 * place + answer.side();
                (scores[slot], presence[slot]) = (self.score_of(&answer)?, 1.0);
                for sequence in answer.rows() {
                    slots.resize(slots.len() + sequence.scored.len(), slot as i64);
                    rows.push(sequence);
                }
            }
        }
        // Filler adds zeros, each to a slot of its own, since equal slots are added up in turn.
        slots.extend((slots.len()..capacity).map(|place| 2 * place as i64));
        Ok(PreferenceBatch {
            tokens: Tokens::pack(&rows, pass.room, device),
            slots: Tensor::from_vec(slots, [capacity], device),
            scores: Tensor::from_vec(scores, [capacity, 2], device),
            presence: Tensor::from_vec(presence, [capacity, 2], device),
            shift: Tensor::from_vec(vec![0f32], [1], device),
        })
    }

    fn score_of(&self, answer: &Answer) -> Result<f32> {
        if self.is_for_reference {
            return Ok(0.0);
        }
        let score = self.reference.scores().get(&answer.checksum()).copied();
        score.ok_or_else(|| invalid("the reference has not scored these rows"))
    }
}

impl Examples for Preferences {
    fn count(&self) -> usize {
        self.crossed.as_ref().map_or(self.chats.count(), Vec::len)
    }

    fn scored_noun(&self) -> &'static str {
        if self.task == Task::Dpo { "pairs" } else { "examples" }
    }

    fn unit(&self) -> Unit {
        Unit::Tokens
    }

    fn even_need(&self) -> Option<Room> {
        None
    }

    fn needs(&self, row: usize) -> Vec<Room> {
        if self.crossed.is_some() {
            return vec![Room::of(&Vec::from_iter(
                self.answers(row).iter().flat_map(Answer::rows),
            ))];
        }
        // The packer asks often, so stored rows are counted where they lie.
        let sequences = self.chats.needs(row);
        let tokens = sequences.iter().map(|need| need.tokens).sum();
        vec![Room { tokens, scored: sequences.iter().map(|need| need.scored).sum() }]
    }

    fn answer_of_part(&self, row: usize, part: usize) -> Option<String> {
        let names = if self.task == Task::Dpo { ["chosen", "rejected"] } else { ["good", "bad"] };
        let answers = self.answers(row);
        let mut sides = answers.iter().flat_map(|it| it.sequences.iter().map(|_| it.side()));
        sides.nth(part).map(|side| names[side].into())
    }

    fn content(&self, row: usize) -> Content {
        Content::Tokens(
            self.answers(row).into_iter().flat_map(|it| it.sequences).flatten().collect(),
        )
    }

    fn parts(&self, row: usize) -> Vec<Content> {
        self.answers(row).into_iter().flat_map(|it| it.sequences).map(Content::Tokens).collect()
    }

    /// The answers to one prompt stay on one side of the split.
    fn inputs(&self, row: usize, with_answers: bool) -> Vec<u64> {
        if with_answers {
            self.chats.inputs(row, true)
        } else {
            inputs_of(self.answers(row)[0].halves()[0], true)
        }
    }

    fn fingerprint(&self) -> Option<Value> {
        self.chats.fingerprint()
    }
}

/// The answers of one pass. Its tables have a line for each row and then filler, with a column for the
/// good answer and one for the bad.
pub struct PreferenceBatch {
    tokens: Tokens,
    /// For each scored token, its answer's place in a flat table.
    slots: Tensor,
    /// The reference's.
    scores: Tensor,
    /// 1 where there is an answer.
    presence: Tensor,
    /// `[1]`: for KTO, the log-ratio that parts good answers from bad ones.
    pub(super) shift: Tensor,
}

impl PreferenceBatch {
    /// For the good answers and the bad ones: the log-probability under `model` less that under the
    /// reference, or 0 where there is no answer.
    pub(super) fn log_ratios(&self, model: &CausalLm) -> [Tensor; 2] {
        let empty = Tensor::zeros([self.scores.numel()], DType::F32, model.device());
        let sums = empty.index_add(0, &self.slots, &model.token_log_probs(&self.tokens));
        columns(&(sums.reshape(self.scores.shape()) - &self.scores))
    }

    /// For the good answers and the bad ones: 1 where there is one.
    pub(super) fn presence(&self) -> [Tensor; 2] {
        columns(&self.presence)
    }
}

fn columns(table: &Tensor) -> [Tensor; 2] {
    [0, 1].map(|side| table.narrow(1, side, 1).squeeze(1))
}

impl StepOutput for PreferenceBatch {
    fn tensors<'a>(&'a self, tensors: &mut Vec<&'a Tensor>) {
        self.tokens.tensors(tensors);
        tensors.extend([&self.slots, &self.scores, &self.presence, &self.shift]);
    }
}

/// Dropout would set the model apart from its reference before it has learned anything.
pub(super) fn defaults() -> Defaults {
    Defaults { dropout: Some(0.0), ..refining_defaults() }
}

/// The sums of each column of the rows' outputs.
pub(super) fn sums(outputs: &[(usize, Vec<f32>)], width: usize) -> Vec<f64> {
    (0..width).map(|column| outputs.iter().map(|(_, own)| f64::from(own[column])).sum()).collect()
}
