//! A model that gives a text one of a list of labels.

use std::ops::Deref;

use rushlight::{Device, Result, Tensor};

use crate::heads::Head;
use crate::model::wraps_model;
use crate::{Model, ModelConfig, ModelFiles, ModelKind, Room, Row, Tokens};

/// The least step between the sizes of two batches.
const FEWEST_TOKENS: usize = 32;

/// An encoder with a classification head: BERT, RoBERTa or DistilBERT.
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

wraps_model!(TextClassifier);

impl TextClassifier {
    /// Builds a model in training mode, with random weights of the spread that `transformers` uses.
    pub fn new(config: &ModelConfig, device: &Device) -> Result<Self> {
        Ok(Self { model: Model::random(ModelKind::TextClassifier, config, device)? })
    }

    /// Loads a model and leaves it in eval mode. If the config has been given
    /// [`labels`](ModelConfig::labels) that the files have no head for, the head is random.
    pub fn load(config: &ModelConfig, files: &ModelFiles, device: &Device) -> Result<Self> {
        Ok(Self { model: Model::pretrained(ModelKind::TextClassifier, config, files, device)? })
    }

    /// The logits `[rows, labels]` of a [`TextBatch`] or of packed [`Row::labelled`] rows, in the
    /// order of [`ModelConfig::label_names`].
    ///
    /// # Panics
    ///
    /// If the rows are not packed, or one is longer than [`ModelConfig::context_length`].
    #[track_caller]
    pub fn forward(&self, tokens: &Tokens) -> Tensor {
        let rows = tokens.packed_rows().expect("a classifier reads packed rows");
        let longest = rows.iter().map(Vec::len).max().unwrap_or(0);
        let context = self.config().context_length();
        assert!(longest <= context, "a row has {longest} tokens, but the model reads {context}");
        let Some(Head::Sequence(head)) = self.network_head() else {
            unreachable!("its kind was checked")
        };
        let states = self.states(tokens, None);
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
