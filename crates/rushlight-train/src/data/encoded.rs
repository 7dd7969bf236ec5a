//! What the tokenizer is asked to make of a row, and what it has made.

use rushlight_models::ChatRows;

/// How text becomes tokens.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Encoding {
    /// Each text whole and followed by the end token, with no rows.
    Documents { end: u32 },
    /// Each text or chat as a row of at most `seq` tokens. A longer one is refused, unless it `may_cut`.
    Rows { seq: usize, may_cut: bool },
}

#[derive(Default)]
pub(super) struct Encoded {
    pub tokens: Vec<u32>,
    pub was_cut: bool,
    /// Whether it is a preference between two answers with the same tokens.
    pub is_alike: bool,
    /// What else there is to say of an exchange.
    pub about: ChatRows,
    /// For a run of version 1, the tokens that that version gave the exchange.
    pub former: Option<Vec<u32>>,
}
