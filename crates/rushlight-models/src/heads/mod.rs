//! What turns a backbone's states into logits, or into one vector for each row.

mod labels;
mod language;
mod pooling;

pub(crate) use labels::HiddenLayer;
pub use labels::LabelHead;
pub use language::LanguageHead;
pub(crate) use pooling::Pooling;

/// The head of a [`Backbone`](crate::Backbone).
#[derive(Clone, Copy)]
#[non_exhaustive]
pub enum Head<'a> {
    /// For a [`CausalLm`](crate::CausalLm).
    Language(LanguageHead<'a>),
    /// For a [`TextClassifier`](crate::TextClassifier) or a [`TokenClassifier`](crate::TokenClassifier).
    Labels(&'a LabelHead),
    /// An [`Embedder`](crate::Embedder) has the states themselves.
    None,
}
