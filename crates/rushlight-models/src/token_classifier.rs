//! A model that gives each word of a text a tag.

use rushlight::{Device, Result, Tensor};

use crate::model::wraps_model;
use crate::{Model, ModelConfig, ModelFiles, ModelKind, Tokens};

/// An encoder with a head on each token, as for named entities.
pub struct TokenClassifier {
    model: Model,
}

wraps_model!(TokenClassifier, ModelKind::TokenClassifier);

impl TokenClassifier {
    /// The logits `[scored, labels]` of the scored tokens of packed rows, in the order of
    /// [`ModelConfig::label_names`].
    ///
    /// # Panics
    ///
    /// If the rows are not packed, or one is longer than [`ModelConfig::context_length`].
    #[track_caller]
    pub fn forward(&self, tokens: &Tokens) -> Tensor {
        self.check_rows(tokens);
        let states = self.states(tokens, None);
        self.compute(|| self.label_head().logits(&states))
    }
}
