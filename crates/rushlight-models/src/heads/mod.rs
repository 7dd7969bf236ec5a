//! What turns a backbone's states into logits.

mod language;
mod sequence;

pub use language::LanguageHead;
pub use sequence::SequenceHead;

/// The head of a [`Backbone`](crate::Backbone).
#[derive(Clone, Copy)]
#[non_exhaustive]
pub enum Head<'a> {
    /// For a [`CausalLm`](crate::CausalLm).
    Language(LanguageHead<'a>),
    /// For a [`TextClassifier`](crate::TextClassifier).
    Sequence(&'a SequenceHead),
}
