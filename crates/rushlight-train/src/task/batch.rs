//! What every kind of data gives the trainer: numbered rows, and batches of them.

use std::path::PathBuf;

use rushlight::{Device, IGNORED_LABEL, Result, Stream, Tensor};
use rushlight_models::{Room, Row, Tokens};
use xxhash_rust::xxh3::Xxh3;

use super::PassRows;

/// The rows of a data set, numbered from 0.
pub(crate) trait Examples: Send + Sync {
    fn count(&self) -> usize;

    /// How many items of `row` enter the loss: its scored tokens, or 1 for a labelled example.
    fn scored_in(&self, row: usize) -> usize;

    /// The room that every row takes, if all take the same. An image counts as one token.
    fn even_need(&self) -> Option<Room> {
        None
    }

    fn is_of_images(&self) -> bool {
        false
    }

    /// The room that each of the row's [parts](Self::parts) takes.
    fn needs(&self, _row: usize) -> Vec<Room> {
        Vec::from_iter(self.even_need())
    }

    /// What a classifier should say of `row`, if that is known.
    fn class(&self, _row: usize) -> Option<usize> {
        None
    }

    fn content(&self, row: usize) -> Content;

    /// A checksum of what the model is given before each of the row's answers, and so of at least one
    /// input. With `with_answers`, the only one is of the whole row.
    fn inputs(&self, row: usize, with_answers: bool) -> Vec<u64> {
        let Content::Tokens(tokens) = self.content(row) else { return vec![row as u64] };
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

    /// What the table to label calls `row`, if it has a column for that.
    fn id(&self, _row: usize) -> Option<&serde_json::Value> {
        None
    }

    /// The file that `row` is the whole of.
    fn path(&self, _row: usize) -> Option<PathBuf> {
        None
    }

    /// The sequences that `row` is trained as, which is one but for some chats.
    fn parts(&self, row: usize) -> Vec<Content> {
        vec![self.content(row)]
    }

    /// The model's input. Room that is left is not scored, so a pass has the shape of its size.
    fn batch(&self, pass: &PassRows, device: &Device) -> Result<Batch>;

    /// What tells these rows from others.
    fn fingerprint(&self) -> serde_json::Value;

    fn scored(&self) -> usize {
        (0..self.count()).map(|row| self.scored_in(row)).sum()
    }

    /// The checksum that version 1 of the trainer put in the fingerprint, where it may have been another.
    fn former_checksum(&self) -> Option<u64> {
        None
    }
}

/// What a row holds.
pub(crate) enum Content {
    /// Each id, and whether it is scored.
    Tokens(Vec<(u32, bool)>),
    Image(PathBuf),
}

/// The input of one forward pass.
pub(crate) struct Batch {
    pub(super) input: Input,
    pub work: Work,
}

pub(super) enum Input {
    Tokens(Tokens),
    /// With each one's class, or `IGNORED_LABEL`.
    Images(Pixels, Tensor),
}

pub(super) enum Pixels {
    Given(Tensor),
    /// Of this shape, which the step draws on the device.
    Noise([usize; 4]),
}

impl Batch {
    pub fn packed(rows: &[Row], room: Room, device: &Device) -> Self {
        let work = Work { all: room.tokens, real: Room::of(rows).tokens };
        Self { input: Input::Tokens(Tokens::pack(rows, room, device)), work }
    }

    /// For windows of text, which all have the length `seq` but for the text's last.
    pub fn even(rows: &[Row], shape @ [capacity, seq]: [usize; 2], device: &Device) -> Self {
        let work = Work { all: capacity * seq, real: Room::of(rows).tokens };
        let (mut ids, mut targets) = (vec![0; work.all], vec![IGNORED_LABEL; work.all]);
        for (row, start) in rows.iter().zip((0..).step_by(seq)) {
            row.ids.iter().zip(&mut ids[start..]).for_each(|(&id, to)| *to = i64::from(id));
            row.scored.iter().for_each(|&(position, target)| targets[start + position] = target);
        }
        let [ids, targets] = [ids, targets].map(|values| Tensor::from_vec(values, shape, device));
        Self { input: Input::Tokens(Tokens::even(&ids, Some(&targets))), work }
    }

    /// For an image classifier. The images after the last of `classes` are not scored.
    pub fn of_images(images: Tensor, classes: &[Option<usize>]) -> Self {
        let work = Work { all: images.size(0), real: classes.len() };
        let labels = labels(classes, work.all, images.device());
        Self { input: Input::Images(Pixels::Given(images), labels), work }
    }

    /// For a benchmark of an image classifier.
    pub fn of_noise(
        [height, width]: [usize; 2],
        classes: &[Option<usize>],
        device: &Device,
    ) -> Self {
        let rows = classes.len();
        let (images, labels) =
            (Pixels::Noise([rows, 3, height, width]), labels(classes, rows, device));
        Self { input: Input::Images(images, labels), work: Work { all: rows, real: rows } }
    }

    /// What the model should predict at each scored place, or `IGNORED_LABEL`.
    pub fn labels(&self) -> Tensor {
        match &self.input {
            Input::Tokens(tokens) => tokens.targets(),
            Input::Images(_, labels) => labels.clone(),
        }
    }

    /// What it takes on the device, at most.
    pub fn bytes(&self) -> u64 {
        (match &self.input {
            // The ids, positions, two bounds of the keys, scored places and targets.
            Input::Tokens(tokens) => 6 * tokens.count() * size_of::<i64>(),
            Input::Images(Pixels::Given(images), _) => images.numel() * images.dtype().size(),
            Input::Images(Pixels::Noise(_), _) => 0,
        }) as u64
    }

    /// Starts copying the batch to its device.
    pub fn upload(&self, stream: &Stream) -> Result<()> {
        match &self.input {
            Input::Tokens(tokens) => tokens.upload(stream),
            Input::Images(Pixels::Given(images), labels) => {
                stream.upload(images).and_then(|()| stream.upload(labels))
            }
            Input::Images(Pixels::Noise(_), labels) => stream.upload(labels),
        }
    }
}

fn labels(classes: &[Option<usize>], capacity: usize, device: &Device) -> Tensor {
    let label = |row| {
        classes.get(row).copied().flatten().map_or(IGNORED_LABEL, |class: usize| class as i64)
    };
    Tensor::from_vec(Vec::from_iter((0..capacity).map(label)), [capacity], device)
}

/// The tokens, or images, that are computed.
#[derive(Clone, Copy, Default)]
pub(crate) struct Work {
    pub all: usize,
    /// Those that are not filler.
    pub real: usize,
}

/// The input of one optimizer step.
pub(crate) struct StepInput {
    /// At least one.
    pub batches: Vec<Batch>,
    /// The scored items of all those batches.
    pub scored: usize,
}

impl StepInput {
    pub fn work(&self) -> Work {
        self.batches.iter().fold(Work::default(), |sum, batch| Work {
            all: sum.all + batch.work.all,
            real: sum.real + batch.work.real,
        })
    }
}
