//! Turns text into token ids and back.

mod carried;
mod classes;
mod cuts;
mod load;
mod merges;
mod other_template;
mod pairs;
mod stream;
mod vocabularies;
mod words;

use std::sync::OnceLock;

use rushlight::{Error, ErrorKind, Result};
use serde_json::{Value, json};

pub use self::pairs::EncodedPair;
use self::pairs::PairFrame;
pub use self::stream::TextStream;
use crate::catch_panic;
use crate::chat::{ChatTemplate, Dialect};
use crate::errors::invalid;
use crate::file_names::TOKENIZER_CONFIG;
use crate::small_file::{SavedFiles, SmallFile, pretty};

const PROCESSOR_TEMPLATE: &str = "chat_template.json";

/// A model's tokenizer, which gives the ids that `transformers` gives.
pub struct Tokenizer {
    pub(crate) inner: tokenizers::Tokenizer,
    pub(crate) chat: ChatTemplate,
    /// It follows from the template and the special tokens, and is found when first needed.
    pub(crate) known_dialect: OnceLock<Result<Dialect>>,
    eos: Option<u32>,
    unknown: Option<u32>,
    pad: Option<u32>,
    /// The special tokens that go before and after a text.
    ends: [Vec<u32>; 2],
    pair: PairFrame,
    /// It decides the steps and the special tokens that the files leave open.
    model_type: String,
    /// The files that it was read from.
    files: Vec<SmallFile>,
    /// Its other files.
    carried: SavedFiles,
}

impl Tokenizer {
    /// The ids of `text`, with the special tokens that the tokenizer adds by default.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        Ok([&self.ends[0][..], &self.encode_bare(text)?, &self.ends[1]].concat())
    }

    fn encode_bare(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.run(|inner| inner.encode_fast(text, false))?.get_ids().to_vec())
    }

    /// Steps that `tokenizers` has accepted may still panic on some text.
    pub(crate) fn run<T>(
        &self,
        work: impl FnOnce(&tokenizers::Tokenizer) -> tokenizers::Result<T>,
    ) -> Result<T> {
        let result = catch_panic(|| work(&self.inner)).map_err(|cause| {
            match self.files.iter().find(|file| file.name == "tokenizer.json") {
                Some(file) => invalid(&file.path, format_args!("one of its steps failed: {cause}")),
                None => failed(cause.into()),
            }
        });
        result?.map_err(failed)
    }

    /// At most `most` ids of `text`, and whether it was cut to fit. The special tokens at both ends
    /// always stay.
    pub fn encode_truncated(&self, text: &str, most: usize) -> Result<(Vec<u32>, bool)> {
        let [before, after] = &self.ends;
        let ids = self.encode_bare(text)?;
        let room = most.saturating_sub(before.len() + after.len());
        Ok(([before, &ids[..room.min(ids.len())], after].concat(), ids.len() > room))
    }

    /// The text of `ids`, special tokens included.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        self.run(|inner| inner.decode(ids, false))
    }

    /// The id that ends a document. An encoder's tokenizer may have none.
    pub fn eos_token(&self) -> Option<u32> {
        self.eos
    }

    /// The first id that stands for another token in `other`, with its token in each.
    pub fn first_difference(&self, other: &Self) -> Option<(u32, [Option<String>; 2])> {
        let both = [&self.inner, &other.inner];
        let last = both.iter().flat_map(|it| it.get_vocab(true).into_values()).max()?;
        let tokens = (0..=last).map(|id| (id, both.map(|it| it.id_to_token(id))));
        tokens.into_iter().find(|(_, [own, other])| own != other)
    }

    /// A CRC-32 of what decides the ids: the files, the model's type, and any date that the chat template writes.
    #[doc(hidden)]
    pub fn checksum(&self) -> u32 {
        let mut checksum = crc32fast::Hasher::new();
        self.files.iter().for_each(|file| checksum.update(&file.bytes));
        checksum.update(format!("{} {:?}", self.model_type, self.chat.date).as_bytes());
        checksum.finalize()
    }

    pub(crate) fn saved_files(&self) -> SavedFiles {
        let read = self.files.iter().map(|file| (file.name, file.bytes.clone()));
        let used = read.chain(self.chat.added_file()).map(|(name, bytes)| (name.to_owned(), bytes));
        used.chain(self.carried.iter().cloned()).collect()
    }

    /// The id to pad rows with: its own, or else the end token, unless it ends each text with that.
    pub(crate) fn padding(&self) -> Option<u32> {
        self.pad.or(self.eos).filter(|id| !self.ends[1].contains(id))
    }

    /// Its files, naming a token to pad with if they name none: the model's `own`, or [another](Self::padding).
    pub(crate) fn saved_files_with_padding(&self, own: Option<u32>) -> Result<SavedFiles> {
        let mut files = self.saved_files();
        let token = own.or(self.padding()).and_then(|id| self.inner.id_to_token(id));
        if let Some(token) = token
            && self.pad.is_none()
        {
            let file =
                self.edited(TOKENIZER_CONFIG, |settings| settings["pad_token"] = token.into())?;
            files.retain(|(name, _)| name != TOKENIZER_CONFIG);
            files.push((TOKENIZER_CONFIG.into(), file.bytes));
        }
        Ok(files)
    }

    /// Its JSON file `name`, or an empty one, after `edit`.
    fn edited(&self, name: &'static str, edit: impl FnOnce(&mut Value)) -> Result<SmallFile> {
        let file = self.files.iter().find(|file| file.name == name);
        let mut contents = file.map_or(Ok(json!({})), SmallFile::json)?;
        edit(&mut contents);
        Ok(SmallFile { name, path: name.into(), bytes: pretty(&contents) })
    }

    fn edit_saved(&mut self, name: &'static str, edit: impl FnOnce(&mut Value)) -> Result<()> {
        let edited = self.edited(name, edit)?;
        self.files.retain(|file| file.name != name);
        self.files.push(edited);
        Ok(())
    }

    /// The ids of the special tokens, and of others that were added to the vocabulary, in order.
    pub(crate) fn added_tokens(&self) -> Vec<u32> {
        let mut ids: Vec<_> = self.inner.get_added_tokens_decoder().into_keys().collect();
        ids.sort_unstable();
        ids
    }
}

fn failed(error: tokenizers::Error) -> Error {
    Error::new(ErrorKind::Invalid, format!("the model's tokenizer failed: {error}"))
}
