//! The tasks that a model can have a head for.

use std::fmt;

/// What a model does, and so which type loads it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ModelKind {
    /// A [`CausalLm`](crate::CausalLm).
    CausalLm,
    /// A [`TextClassifier`](crate::TextClassifier), or an encoder that has no head yet.
    TextClassifier,
    /// A [`TokenClassifier`](crate::TokenClassifier).
    TokenClassifier,
    /// An [`Embedder`](crate::Embedder).
    Embedder,
    /// An [`ImageClassifier`](crate::ImageClassifier), or a backbone that can become one.
    ImageClassifier,
}

impl ModelKind {
    /// The words for it, the end of its classes' names in `transformers`, and its task in `peft`.
    fn names(self) -> (&'static str, &'static str, Option<&'static str>) {
        match self {
            Self::CausalLm => ("a language model", "ForCausalLM", Some("CAUSAL_LM")),
            Self::TextClassifier => {
                ("a text classifier", "ForSequenceClassification", Some("SEQ_CLS"))
            }
            Self::TokenClassifier => ("a tagger", "ForTokenClassification", Some("TOKEN_CLS")),
            Self::Embedder => ("an embedding model", "Model", Some("FEATURE_EXTRACTION")),
            Self::ImageClassifier => ("an image classifier", "ForImageClassification", None),
        }
    }

    pub(crate) fn class_ending(self) -> &'static str {
        self.names().1
    }

    pub(crate) fn peft_task(self) -> Option<&'static str> {
        self.names().2
    }

    /// Whether its head has a logit for each of the [labels](crate::ModelConfig::label_names).
    pub fn has_labels(self) -> bool {
        !matches!(self, Self::CausalLm | Self::Embedder)
    }
}

impl fmt::Display for ModelKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.names().0)
    }
}
