//! A row, or a piece of a document, and the tokens that it becomes.

use rushlight::Result;
use rushlight_models::Tokenizer;

use super::documents::{self, Piece};
use super::encoded::{Encoded, Encoding};
use super::exchange::Exchange;
use super::file::DataFile;
use super::store::{LABEL, SCORED, SECOND, STARTS};
use super::tally::Tally;
use crate::errors::invalid;

/// About as much of a long chat is tokenized, for each token that is kept.
const BYTES_PER_TOKEN: usize = 8;

pub(super) enum Content {
    Piece(Piece),
    Exchange {
        exchange: Exchange,
        bytes: usize,
    },
    /// With the row's value in the store, and its labels if it may have several.
    Text {
        text: String,
        pair: Option<String>,
        value: u32,
        labels: Vec<u32>,
    },
    /// Words that are to be tagged have no tags.
    Words {
        words: Vec<String>,
        tags: Vec<u32>,
    },
    /// An anchor, its positive, and any negatives.
    Similar(Vec<String>),
}

impl Content {
    pub fn text(text: String, value: u32) -> Self {
        Self::Text { text, pair: None, value, labels: Vec::new() }
    }

    /// Its texts, unless it is an exchange.
    pub fn texts(&self) -> Vec<&String> {
        match self {
            Self::Piece(piece) => vec![&piece.text],
            Self::Text { text, pair, .. } => [text].into_iter().chain(pair).collect(),
            Self::Words { words: texts, .. } | Self::Similar(texts) => texts.iter().collect(),
            Self::Exchange { .. } => Vec::new(),
        }
    }
}

pub(super) struct Item<'a> {
    pub file: &'a DataFile,
    /// Its row's, or 0 for a file that is one document.
    pub number: usize,
    pub content: Content,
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
                    if !has_end {
                        tokens.push(end);
                    }
                }
                Ok(Encoded { tokens, ..Encoded::default() })
            }
            (Content::Text { text, pair, labels, .. }, Encoding::Rows { seq, .. }) => {
                let mut encoded = encode_texts(text, pair.as_deref(), seq, tokenizer)?;
                encoded.tokens.extend(labels.iter().map(|label| label | LABEL));
                Ok(encoded)
            }
            (Content::Similar(texts), Encoding::Rows { seq, .. }) => {
                let mut all = Encoded::default();
                for text in texts {
                    let mut own = encode_texts(text, None, seq, tokenizer)?;
                    own.tokens[0] |= if all.tokens.is_empty() { 0 } else { STARTS };
                    all.tokens.extend(own.tokens);
                    all.was_cut |= own.was_cut;
                }
                Ok(all)
            }
            (Content::Words { words, tags }, Encoding::Rows { seq, .. }) => {
                encode_words(words, tags, seq, tokenizer)
            }
            (Content::Exchange { exchange, bytes }, Encoding::Rows { seq, .. }) => {
                documents::require_memory((*bytes).min(seq.saturating_mul(BYTES_PER_TOKEN)))?;
                exchange.encode(tokenizer, seq)
            }
            _ => unreachable!("the encoding suits the layout"),
        }
    }
}

/// One text or a pair, in at least one token.
fn encode_texts(
    text: &str,
    pair: Option<&str>,
    seq: usize,
    tokenizer: &Tokenizer,
) -> Result<Encoded> {
    let text = documents::enough_of(text, seq, tokenizer)?;
    let (mut tokens, was_cut) = match pair {
        None => tokenizer.encode_truncated(text, seq)?,
        Some(pair) => {
            let mut both =
                tokenizer.encode_pair(text, documents::enough_of(pair, seq, tokenizer)?, seq)?;
            if let Some(first) = both.second_start.and_then(|start| both.ids.get_mut(start)) {
                *first |= SECOND;
            }
            (both.ids, both.was_cut)
        }
    };
    if tokens.is_empty() {
        // A decoder's tokenizer may put nothing around an empty text.
        match tokenizer.eos_token() {
            Some(end) if text.trim().is_empty() => tokens.push(end),
            _ => return Err(invalid("the model's tokenizer finds no tokens in the text")),
        }
    }
    Ok(Encoded { tokens, was_cut, ..Encoded::default() })
}

/// A sentence that is longer than `seq` becomes several sequences, so that every word has its tag.
fn encode_words(
    words: &[String],
    tags: &[u32],
    seq: usize,
    tokenizer: &Tokenizer,
) -> Result<Encoded> {
    documents::require_memory(words.iter().map(|word| word.len() + 1).sum())?;
    let mut tokens = Vec::new();
    for row in tokenizer.encode_words(&Vec::from_iter(words.iter().map(String::as_str)), seq)? {
        let (start, mut firsts) = (tokens.len(), row.scored.iter().peekable());
        for (position, id) in row.ids.into_iter().enumerate() {
            let word =
                firsts.next_if(|&&(first, _)| first == position).map(|&(_, word)| word as usize);
            tokens.push(if word.is_some() { id | SCORED } else { id });
            tokens.extend(word.and_then(|word| tags.get(word)).map(|tag| tag | LABEL));
        }
        tokens[start] |= if start == 0 { 0 } else { STARTS };
    }
    Ok(Encoded { tokens, ..Encoded::default() })
}
