//! Checks that merges belong to their vocabulary, since `tokenizers` panics on some that do not.

use std::collections::HashMap;

use rushlight::Result;
use serde::Deserialize;

use crate::errors::damaged;
use crate::small_file::SmallFile;

#[derive(Deserialize)]
struct TokenizerJson {
    model: BytePairs,
}

#[derive(Deserialize)]
struct BytePairs {
    vocab: HashMap<String, u32>,
    merges: Vec<Merge>,
    continuing_subword_prefix: Option<String>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Merge {
    Pair(String, String),
    Line(String),
}

pub(super) fn check_in_tokenizer_json(file: &SmallFile) -> Result<()> {
    // Another kind of model has no merges, and the full parse reports other damage.
    let Ok(TokenizerJson { model }) = file.json() else { return Ok(()) };
    let pairs = model.merges.iter().filter_map(|merge| match merge {
        Merge::Pair(left, right) => Some((left.as_str(), right.as_str())),
        Merge::Line(line) if line.starts_with("#version") => None,
        Merge::Line(line) => line.split_once(' '),
    });
    let prefix_bytes = model.continuing_subword_prefix.as_ref().map_or(0, String::len);
    check(file, pairs, prefix_bytes, |token| model.vocab.contains_key(token))
}

/// The right part of each pair loses its first `prefix_bytes` in the merge.
pub(super) fn check<'a>(
    file: &SmallFile,
    pairs: impl Iterator<Item = (&'a str, &'a str)>,
    prefix_bytes: usize,
    is_token: impl Fn(&str) -> bool,
) -> Result<()> {
    for ((left, right), number) in pairs.zip(1..) {
        if !right.get(prefix_bytes..).is_some_and(|rest| is_token(&format!("{left}{rest}"))) {
            let cause =
                format!("merge {number}, of {left:?} and {right:?}, is not in the vocabulary");
            return Err(damaged(&file.path, cause));
        }
    }
    Ok(())
}
