//! What every kind of data gives the trainer: numbered rows, and batches of them.

use std::path::PathBuf;

use rushlight::{Device, IGNORED_LABEL, Result, Stream, Tensor};
use rushlight_models::TextBatch;
use xxhash_rust::xxh3::Xxh3;

/// The rows of a data set, numbered from 0.
pub(crate) trait Examples: Send + Sync {
    fn count(&self) -> usize;

    /// How many items of `row` enter the loss: its scored tokens, or 1 for a labelled example.
    fn scored_in(&self, row: usize) -> usize;

    /// The positions that `row` needs, where a batch is as long as its longest row.
    fn length(&self, _row: usize) -> usize {
        0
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

    /// `rows` in batches with room for at most `capacity` each, and in one if there are none. Room
    /// that is left is not scored, so any share of a step has the same shape, or one of a few.
    fn batches(&self, rows: &[usize], capacity: usize, device: &Device) -> Result<Vec<Batch>>;

    /// What tells these rows from others.
    fn fingerprint(&self) -> serde_json::Value;

    fn scored(&self) -> usize {
        (0..self.count()).map(|row| self.scored_in(row)).sum()
    }

    /// The checksum that version 1 of the trainer put in the fingerprint, where it may have been another.
    fn former_checksum(&self) -> Option<u64> {
        None
    }

    /// Rows of equal length keep their order.
    fn longest_first(&self, rows: &[usize]) -> Vec<usize> {
        let mut rows = rows.to_vec();
        rows.sort_by_key(|&row| std::cmp::Reverse(self.length(row)));
        rows
    }
}

/// `rows` in as few batches as hold them, and in one if there are none.
pub(super) fn in_batches(
    rows: &[usize],
    capacity: usize,
    batch: impl Fn(&[usize]) -> Result<Batch>,
) -> Result<Vec<Batch>> {
    if rows.is_empty() {
        Ok(vec![batch(rows)?])
    } else {
        rows.chunks(capacity).map(batch).collect()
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
    /// What the model should predict, or `IGNORED_LABEL`.
    pub labels: Tensor,
    pub work: Work,
}

pub(super) enum Input {
    Tensor(Tensor),
    Texts(TextBatch),
    /// Images of this shape, which the step draws on the device.
    Noise([usize; 4]),
}

impl Batch {
    /// For a language model, which reads each token of a row but the last, and predicts those that
    /// are marked.
    pub fn of_tokens(
        rows: impl Iterator<Item = impl Iterator<Item = (u32, bool)>>,
        shape @ [capacity, seq]: [usize; 2],
        device: &Device,
    ) -> Self {
        let mut work = Work { all: capacity * seq, unpadded: 0 };
        let (mut ids, mut labels) = (vec![0; work.all], vec![IGNORED_LABEL; work.all]);
        for (row, mut tokens) in rows.enumerate() {
            let Some((mut last, _)) = tokens.next() else { continue };
            for (at, (id, is_scored)) in (row * seq..).zip(tokens) {
                ids[at] = i64::from(std::mem::replace(&mut last, id));
                labels[at] = if is_scored { id.into() } else { IGNORED_LABEL };
                work.unpadded += 1;
            }
        }
        let [ids, labels] = [ids, labels].map(|values| Tensor::from_vec(values, shape, device));
        Self { input: Input::Tensor(ids), labels, work }
    }

    /// For a text classifier: each row's ids and class.
    pub fn of_texts(
        rows: impl Iterator<Item = (Vec<u32>, Option<usize>)>,
        capacity: usize,
        device: &Device,
    ) -> Self {
        let (mut texts, classes): (Vec<_>, Vec<_>) = rows.unzip();
        let unpadded = texts.iter().map(Vec::len).sum();
        texts.resize(capacity, vec![0]);
        let texts = TextBatch::new(&texts, device);
        let work = Work { all: texts.positions(), unpadded };
        Self { input: Input::Texts(texts), labels: labels(&classes, capacity, device), work }
    }

    /// For an image classifier. The images after the last of `classes` are not scored.
    pub fn of_images(images: Tensor, classes: &[Option<usize>]) -> Self {
        let work = Work { all: images.size(0), unpadded: classes.len() };
        Self {
            labels: labels(classes, work.all, images.device()),
            input: Input::Tensor(images),
            work,
        }
    }

    /// For a benchmark of an image classifier.
    pub fn of_noise(
        [height, width]: [usize; 2],
        classes: &[Option<usize>],
        device: &Device,
    ) -> Self {
        let (rows, work) = (classes.len(), Work { all: classes.len(), unpadded: classes.len() });
        Self {
            input: Input::Noise([rows, 3, height, width]),
            labels: labels(classes, rows, device),
            work,
        }
    }

    /// Starts copying the batch to its device.
    pub fn upload(&self, stream: &Stream) -> Result<()> {
        match &self.input {
            Input::Tensor(input) => stream.upload(input)?,
            Input::Texts(texts) => texts.upload(stream)?,
            Input::Noise(_) => {}
        }
        stream.upload(&self.labels)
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
    pub unpadded: usize,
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
            unpadded: sum.unpadded + batch.work.unpadded,
        })
    }
}
