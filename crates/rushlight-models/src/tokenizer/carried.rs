//! The files of a tokenizer that other tools read, which go along when a model is saved.

use rushlight::Result;

use crate::ModelFiles;
use crate::files::{SmallFile, TEMPLATE_FOLDER};
use crate::model::SavedFiles;

const NAMES: [&str; 22] = [
    "bpe.codes",
    "chat_template.json",
    "dict.txt",
    "entity_vocab.json",
    "merges.txt",
    "normalizer.json",
    "qwen.tiktoken",
    "sentencepiece.bpe.model",
    "sentencepiece.model",
    "source.spm",
    "spiece.model",
    "spm.model",
    "target.spm",
    "tekken.json",
    "tiktoken.model",
    "tokenizer.model",
    // Mistral numbers the versions of its tokenizer.
    "tokenizer.model.v1",
    "tokenizer.model.v2",
    "tokenizer.model.v3",
    "tokenizer.model.v7",
    "vocab.json",
    "vocab.txt",
];

/// All that the model has, apart from those that are `read` already.
pub(super) fn read(files: &ModelFiles, read: &[SmallFile]) -> Result<SavedFiles> {
    let mut names = files.names_in(TEMPLATE_FOLDER)?;
    names.extend(NAMES.map(String::from));
    names.retain(|name| files.contains(name) && read.iter().all(|file| file.name != name));
    names.into_iter().map(|name| Ok((name.clone(), files.read_bytes(&name)?.1))).collect()
}
