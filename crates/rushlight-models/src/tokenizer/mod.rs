//! Turns text into token ids and back.

mod load;
mod merges;
mod pieces;

use rushlight::{Error, ErrorKind, Result};

use crate::files::SmallFile;

/// Tokenizing takes some hundred bytes a token, so this much text is in work at once.
const BYTES_AT_ONCE: usize = 4 << 20;

/// A model's tokenizer, which gives the ids that `transformers` gives.
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    eos: u32,
    /// The files that it was read from.
    files: Vec<SmallFile>,
}

impl Tokenizer {
    /// The ids of `text`, with the special tokens that the tokenizer adds by default.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.inner.encode_fast(text, true).map_err(failed)?.get_ids().to_vec())
    }

    /// The ids of each document, as [`encode`](Self::encode) gives them, each followed by
    /// [`eos_token`](Self::eos_token). Uses every core.
    pub fn encode_documents(&self, documents: &[impl AsRef<str>]) -> Result<Vec<u32>> {
        let mut pieces = pieces::cut(&self.inner, documents).into_iter().peekable();
        let mut ids = Vec::new();
        while pieces.peek().is_some() {
            let (mut texts, mut ends, mut bytes) = (Vec::new(), Vec::new(), 0);
            while let Some(piece) = pieces.next_if(|_| bytes < BYTES_AT_ONCE) {
                bytes += piece.text.len();
                texts.push(piece.text);
                ends.push(piece.ends_document.then_some(self.eos));
            }
            let encodings = self.inner.encode_batch_fast(texts, true).map_err(failed)?;
            for (encoding, end) in encodings.iter().zip(ends) {
                ids.extend(encoding.get_ids().iter().chain(&end));
            }
        }
        Ok(ids)
    }

    /// The text of `ids`, special tokens included.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        self.inner.decode(ids, false).map_err(failed)
    }

    /// The id that ends a document.
    pub fn eos_token(&self) -> u32 {
        self.eos
    }

    pub(crate) fn saved_files(&self) -> impl Iterator<Item = (&'static str, &[u8])> {
        self.files.iter().map(|file| (file.name, file.bytes.as_slice()))
    }
}

fn failed(error: tokenizers::Error) -> Error {
    Error::new(ErrorKind::Invalid, format!("the model's tokenizer failed: {error}"))
}
