//! Checks a vocabulary, and builds a tokenizer from it for a model that has no `tokenizer.json`.

use std::collections::{HashMap, HashSet};

use rushlight::Result;
use tokenizers::decoders::wordpiece;
use tokenizers::models::bpe::{BPE, Vocab};
use tokenizers::models::wordpiece::WordPiece;
use tokenizers::normalizers::BertNormalizer;
use tokenizers::pre_tokenizers::bert::BertPreTokenizer;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;

use super::merges;
use crate::errors::damaged;
use crate::small_file::SmallFile;

/// Comparing and exporting a tokenizer go through every id up to its highest.
const MOST_UNUSED_IDS: usize = 1_000_000;

/// Refuses an id that lies far past the others.
pub(super) fn check_ids<S>(file: &SmallFile, ids: &HashMap<String, u32, S>) -> Result<()> {
    match ids.iter().max_by_key(|&(token, id)| (id, token)) {
        Some((token, &id)) if id as usize >= ids.len() + MOST_UNUSED_IDS => {
            let cause = format_args!(
                "the token {token:?} has the id {id}, which leaves more than {MOST_UNUSED_IDS} ids unused"
            );
            Err(damaged(&file.path, cause))
        }
        _ => Ok(()),
    }
}

/// BERT's tokenizer, from `vocab.txt`.
pub(super) fn word_piece_tokenizer(
    vocabulary: &SmallFile,
    unknown: &str,
) -> Result<tokenizers::Tokenizer> {
    let ids: Vocab =
        vocabulary.text()?.lines().map(|line| line.trim_end().to_owned()).zip(0..).collect();
    let model = WordPiece::builder().vocab(ids).unk_token(unknown.to_owned()).build();
    let failed = |error| damaged(&vocabulary.path, error);
    let mut tokenizer = tokenizers::Tokenizer::new(model.map_err(failed)?);
    tokenizer.with_normalizer(Some(BertNormalizer::default())).map_err(failed)?;
    tokenizer.with_pre_tokenizer(Some(BertPreTokenizer));
    tokenizer.with_decoder(Some(wordpiece::WordPiece::default()));
    Ok(tokenizer)
}

/// The tokenizer of GPT-2 and RoBERTa, from `vocab.json` and `merges.txt`.
pub(super) fn byte_pair_tokenizer(
    vocabulary: &SmallFile,
    merges: &SmallFile,
    is_added: impl Fn(&str) -> bool,
) -> Result<tokenizers::Tokenizer> {
    let mut pairs = Vec::new();
    for (line, number) in merges.text()?.lines().zip(1..) {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            _ if number == 1 && line.contains("#version") => {}
            [] => {}
            [left, right] => pairs.push((left.to_owned(), right.to_owned())),
            _ => return Err(damaged(&merges.path, format_args!("line {number} is not a pair"))),
        }
    }
    if pairs.is_empty() {
        return Err(damaged(&merges.path, "it holds no merges"));
    }
    let ids: Vocab = vocabulary.json()?;
    check_ids(vocabulary, &ids)?;
    let listed = pairs.iter().map(|(left, right)| (left.as_str(), right.as_str()));
    merges::check(merges, listed, 0, |token| ids.contains_key(token))?;
    if let Some(token) = first_unmerged(&ids, &pairs, is_added) {
        let cause = format_args!("truncated: no merge makes the token {token:?} of vocab.json");
        return Err(damaged(&merges.path, cause));
    }
    let model = BPE::builder().vocab_and_merges(ids, pairs).build();
    let mut tokenizer =
        tokenizers::Tokenizer::new(model.map_err(|error| damaged(&merges.path, error))?);
    tokenizer.with_pre_tokenizer(Some(ByteLevel::default().add_prefix_space(false)));
    tokenizer.with_decoder(Some(ByteLevel::default()));
    Ok(tokenizer)
}

/// A token that is two others joined, and that none of `pairs` makes. Markers such as `<s>` and
/// `[PAD]` come from no merge, and older folders do not list them as added.
fn first_unmerged<'a>(
    ids: &'a Vocab,
    pairs: &[(String, String)],
    is_added: impl Fn(&str) -> bool,
) -> Option<&'a String> {
    let merged: HashSet<_> = pairs.iter().map(|(left, right)| format!("{left}{right}")).collect();
    let is_joined = |token: &str| {
        let mut parts = token.char_indices().map(|(at, _)| token.split_at(at));
        parts.any(|(left, right)| ids.contains_key(left) && ids.contains_key(right))
    };
    let is_marker = |token: &str| token.starts_with(['<', '[']) && token.ends_with(['>', ']']);
    let unmerged = ids.iter().filter(|(token, _)| {
        !merged.contains(*token) && !is_marker(token) && is_joined(token) && !is_added(token)
    });
    unmerged.min_by_key(|(_, id)| **id).map(|(token, _)| token)
}
