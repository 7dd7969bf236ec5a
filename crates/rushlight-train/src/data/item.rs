//! A row, or a piece of a document, and the tokens that it becomes.

use rushlight::Result;
use rushlight_models::{ChatRows, Tokenizer};

use super::Encoding;
use super::documents::{self, Piece};
use super::exchange::Exchange;
use super::file::DataFile;
use super::store::Tally;
use crate::errors::invalid;

/// About as much of a long chat is tokenized, for each token that is kept.
const BYTES_PER_TOKEN: usize = 8;

pub(super) enum Content {
    Piece(Piece),
    Exchange { exchange: Exchange, bytes: usize },
    Text { text: String, label: u32 },
}

pub(super) struct Item<'a> {
    pub file: &'a DataFile,
    /// Its row's, or 0 for a file that is one document.
    pub number: usize,
    pub content: Content,
}

#[derive(Default)]
pub(super) struct Encoded {
    pub tokens: Vec<u32>,
    pub was_cut: bool,
    /// What else there is to say of an exchange.
    pub about: ChatRows,
    /// For a run of version 1, the tokens that that version gave the exchange.
    pub former: Option<Vec<u32>>,
}

impl Item<'_> {
    pub fn count_if(&self, counts: bool, tally: &mut Tally) {
        if counts {
            tally.add(|| self.file.place(self.number));
        }
    }

    pub fn encode(&self, tokenizer: &Tokenizer, encoding: Encoding) -> Result<Encoded> {
        match (&self.content, encoding) {
            (Content::Piece(piece), Encoding::Documents { end }) => {
                documents::require_memory(piece.text.len())?;
                let mut tokens = tokenizer.encode_part(&piece.text, piece.starts)?;
                if piece.ends {
                    // Version 1 added the end token to a text that had one.
                    let has_end = !self.file.is_version_1
                        && piece.text.trim_end().ends_with(&tokenizer.decode(&[end])?);
                    tokens.extend(tokenizer.closing_ids());
                    tokens.extend((!has_end).then_some(end));
                }
                Ok(Encoded { tokens, ..Encoded::default() })
            }
            (Content::Text { text, .. }, Encoding::Rows { seq, .. }) => {
                let (tokens, was_cut) = documents::encode_start(text, seq, tokenizer)?;
                if tokens.is_empty() {
                    return Err(invalid("the model's tokenizer finds no tokens in the text"));
                }
                Ok(Encoded { tokens, was_cut, ..Encoded::default() })
            }
            (Content::Exchange { exchange, bytes }, Encoding::Rows { seq, .. }) => {
                documents::require_memory((*bytes).min(seq.saturating_mul(BYTES_PER_TOKEN)))?;
                exchange.encode(tokenizer, seq)
            }
            _ => unreachable!("the encoding suits the layout"),
        }
    }
}
