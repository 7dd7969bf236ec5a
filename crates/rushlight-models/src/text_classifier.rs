//! A model that gives a text labels, or a value.

use std::ops::Deref;

use rushlight::{Device, Result, Tensor};

use crate::model::wraps_model;
use crate::{Model, ModelConfig, ModelFiles, ModelKind, Room, Row, Tokens};

/// The least step between the sizes of two batches.
const FEWEST_TOKENS: usize = 32;

/// An encoder or a decoder with a head on a whole text, or on a pair of texts. Its logits pick one
/// label or several, or are a value: see [`ModelConfig::label_problem`].
///
/// ```no_run
/// use rushlight::Device;
/// use rushlight_models::{ModelConfig, ModelFiles, TextBatch, TextClassifier, Tokenizer};
///
/// let device = Device::best()?;
/// let files = ModelFiles::open("sentence-transformers/all-MiniLM-L6-v2", |_download| {})?;
/// let config = ModelConfig::load(&files)?.labels(["complaint", "praise"]);
/// let model = TextClassifier::load(&config, &files, &device)?;
///
/// let (ids, _was_cut) = Tokenizer::load(&files)?.encode_truncated("Late again!", 512)?;
/// assert_eq!(model.forward(&TextBatch::new(&[ids], &device)).shape(), [1, 2]);
/// # Ok::<(), rushlight::Error>(())
/// ```
pub struct TextClassifier {
    model: Model,
}

wraps_model!(TextClassifier, ModelKind::TextClassifier);

impl TextClassifier {
    /// The logits `[rows, labels]` of a [`TextBatch`] or of packed [`Row::labelled`] rows, in the
    /// order of [`ModelConfig::label_names`].
    ///
    /// # Panics
    ///
    /// If the rows are not packed, or one is longer than [`ModelConfig::context_length`].
    #[track_caller]
    pub fn forward(&self, tokens: &Tokens) -> Tensor {
        let head = self.label_head();
        let states = self.pooled(tokens, head.pooling, self.config().padding());
        self.compute(|| head.logits(&states))
    }
}

/// Texts as the [`Tokens`] of a [`TextClassifier`]. Their total is rounded up in steps of about an
/// eighth, so that batches share plans.
#[derive(Clone)]
pub struct TextBatch(Tokens);

impl TextBatch {
    /// Packs rows that have no padding.
    ///
    /// # Panics
    ///
    /// If there is no row, or one is empty.
    #[track_caller]
    pub fn new(rows: &[impl AsRef<[u32]>], device: &Device) -> Self {
        let rows = Vec::from_iter(rows.iter().map(|ids| Row::labelled(ids.as_ref().into(), None)));
        let shortest = rows.iter().map(|row| row.ids.len()).min();
        assert!(shortest > Some(0), "a batch needs rows, each with a token");
        let Room { tokens, scored } = Room::of(&rows);
        let tokens = tokens.next_multiple_of((tokens / 12).next_power_of_two().max(FEWEST_TOKENS));
        Self(Tokens::pack(&rows, Room { tokens, scored }, device))
    }
}

impl Deref for TextBatch {
    type Target = Tokens;

    fn deref(&self) -> &Tokens {
        &self.0
    }
}
