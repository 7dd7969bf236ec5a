//! What every kind of data gives the trainer: numbered rows, and the room that they take.

use std::any::Any;
use std::fmt::{self, Display};
use std::path::PathBuf;

use rushlight_models::Room;
use serde_json::Value;
use xxhash_rust::xxh3::Xxh3;

/// The rows of a data set, numbered from 0. Only [`count`](Self::count) is needed; the rest serves
/// rows of tokens, which are packed, and rows that must not be split between training and validation.
pub trait Examples: Any + Send + Sync {
    /// How many rows there are.
    fn count(&self) -> usize;

    /// How many items of `row` enter the loss, such as its scored tokens.
    fn scored_in(&self, _row: usize) -> usize {
        1
    }

    /// What those items are called.
    fn scored_noun(&self) -> &'static str {
        "examples"
    }

    /// What the room of a pass counts. Only passes of tokens have filler, and are divided to fit the memory.
    fn unit(&self) -> Unit {
        Unit::Rows
    }

    /// The room that every row takes, if all take the same.
    fn even_need(&self) -> Option<Room> {
        Some(Room { tokens: 1, scored: 1 })
    }

    /// The room that each of the row's sequences takes.
    fn needs(&self, _row: usize) -> Vec<Room> {
        Vec::from_iter(self.even_need())
    }

    /// The names of the labels that the model has for these rows.
    fn label_names(&self) -> &[String] {
        &[]
    }

    /// The one label of `row`, if it has one. Each class keeps a row to be trained on.
    fn class(&self, _row: usize) -> Option<usize> {
        None
    }

    /// What the model should say of `row`, in words.
    fn answer(&self, row: usize) -> Option<String> {
        self.label_names().get(self.class(row)?).cloned()
    }

    /// The same for one of its [`parts`](Self::parts), counted from 0.
    fn answer_of_part(&self, row: usize, _part: usize) -> Option<String> {
        self.answer(row)
    }

    /// What the model reads of `row`.
    fn content(&self, _row: usize) -> Content {
        Content::Other
    }

    /// The same for each of its sequences.
    fn parts(&self, row: usize) -> Vec<Content> {
        vec![self.content(row)]
    }

    /// A checksum of what the model is given before each of the row's answers, and so of at least one
    /// input. With `with_answers`, the only one is of the whole row. Rows that start with the same
    /// input fall on one side of the split.
    fn inputs(&self, row: usize, with_answers: bool) -> Vec<u64> {
        let Content::Tokens(tokens) = self.content(row) else { return vec![row as u64] };
        inputs_of(&tokens, with_answers)
    }

    /// What the table to label calls `row`, if it has a column for that.
    fn id(&self, _row: usize) -> Option<&Value> {
        None
    }

    /// The file that `row` is the whole of.
    fn path(&self, _row: usize) -> Option<PathBuf> {
        None
    }

    /// An object that tells these rows from others. Without one, the bytes of their files do.
    fn fingerprint(&self) -> Option<Value> {
        None
    }

    /// The scored items of all rows.
    fn scored(&self) -> usize {
        (0..self.count()).map(|row| self.scored_in(row)).sum()
    }
}

/// [`Examples::inputs`] for ids, each with whether it is scored.
pub(crate) fn inputs_of(tokens: &[(u32, bool)], with_answers: bool) -> Vec<u64> {
    // A row that is scored from its start has no input but itself.
    let is_all = with_answers || tokens.iter().skip(1).all(|&(_, is_scored)| is_scored);
    let (mut checksum, mut inputs) = (Xxh3::new(), Vec::new());
    for run in tokens.chunk_by(|one, other| is_all || one.1 == other.1) {
        if is_all || !run[0].1 {
            checksum.update(&Vec::from_iter(run.iter().flat_map(|(id, _)| id.to_le_bytes())));
            inputs.push(checksum.digest());
        }
    }
    inputs
}

impl<T: Send + Sync + 'static> Examples for Vec<T> {
    fn count(&self) -> usize {
        self.len()
    }
}

/// What a run's speed and the size of its passes are counted in.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Unit {
    Tokens,
    Images,
    Rows,
}

impl Display for Unit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// What a row holds.
#[non_exhaustive]
pub enum Content {
    /// Each id, and whether it is scored.
    Tokens(Vec<(u32, bool)>),
    /// An image's file.
    Image(PathBuf),
    /// Something that only its objective knows.
    Other,
}

/// One of the sequences of a row.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Piece {
    /// The row's number.
    pub row: usize,
    /// The sequence's number in the row.
    pub part: usize,
    /// The room that it takes.
    pub need: Room,
}

/// What goes through the model at once.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct PassRows {
    /// In the order of the batch. A pass of tokens may have none.
    pub pieces: Vec<Piece>,
    /// The size that a batch of tokens must have. What its pieces leave is filler.
    pub room: Room,
    /// The most rows that a training step has, over all its passes and ranks.
    pub step_rows: usize,
    /// For random changes to the rows: another in each epoch. Evaluation has none.
    pub seed: Option<u64>,
}

impl PassRows {
    pub(crate) fn new(pieces: Vec<Piece>, room: Room) -> Self {
        Self { pieces, room, ..Self::default() }
    }

    pub(crate) fn empty(room: Room) -> Self {
        Self::new(Vec::new(), room)
    }

    /// The row of each piece.
    pub fn rows(&self) -> impl Iterator<Item = usize> {
        self.pieces.iter().map(|piece| piece.row)
    }
}
