//! The files of a tokenizer or a processor that other tools read, which go along when a model is saved.

use rushlight::Result;

use crate::ModelFiles;
use crate::file_names::TEMPLATE_FOLDER;
use crate::small_file::{SavedFiles, SmallFile};

const NAMES: [&str; 13] = [
    "audio_tokenizer_config.json",
    "bpe.codes",
    "chat_template.json",
    "dict.txt",
    "entity_vocab.json",
    "merges.txt",
    "normalizer.json",
    "preprocessor_config.json",
    "processor_config.json",
    "tekken.json",
    "video_preprocessor_config.json",
    "vocab.json",
    "vocab.txt",
];

/// All that the model has, apart from those that are `read` already.
pub(super) fn read(files: &ModelFiles, read: &[SmallFile]) -> Result<SavedFiles> {
    let mut names = files.names_in("")?;
    names.retain(|name| is_tokenizers(name));
    names.extend(files.names_in(&format!("{TEMPLATE_FOLDER}/"))?);
    names.retain(|name| read.iter().all(|file| file.name != name));
    names.into_iter().map(|name| Ok((name.clone(), files.read_bytes(&name)?.1))).collect()
}

fn is_tokenizers(name: &str) -> bool {
    // Mistral numbers the versions of its tokenizer, as in `tokenizer.model.v3`.
    NAMES.contains(&name)
        || ["tokenizer.model", "tokenization_"].iter().any(|start| name.starts_with(start))
        || [".model", ".spm", ".tiktoken"].iter().any(|end| name.ends_with(end))
}
