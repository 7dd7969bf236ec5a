//! A model that gives a text a vector.

use rushlight::{DType, Device, Result, Tensor};

use crate::model::wraps_model;
use crate::{Model, ModelConfig, ModelFiles, ModelKind, Tokens};

/// PyTorch's.
const LEAST_NORM: f64 = 1e-12;

/// A backbone whose states are pooled as its folder's files for `sentence-transformers` say.
///
/// Without such files, an encoder takes the mean of its tokens and a decoder its last token, and the
/// vector is normalized. The model is saved with those files.
pub struct Embedder {
    model: Model,
}

wraps_model!(Embedder, ModelKind::Embedder);

impl Embedder {
    /// The vectors `[rows, width]` in f32, of a [`TextBatch`](crate::TextBatch) or of packed
    /// [`Row::labelled`](crate::Row::labelled) rows.
    ///
    /// # Panics
    ///
    /// If the rows are not packed, or one is longer than [`ModelConfig::context_length`].
    #[track_caller]
    pub fn forward(&self, tokens: &Tokens) -> Tensor {
        let settings = self.config().embedding().expect("they were checked in building it");
        let vectors = self.pooled(tokens, settings.pooling, None).to(DType::F32);
        if settings.normalizes { vectors.normalize(1, LEAST_NORM) } else { vectors }
    }
}
