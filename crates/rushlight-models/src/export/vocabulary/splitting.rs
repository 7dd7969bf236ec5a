//! Finds the tokenizer of llama.cpp that splits texts as a model's does. It has a few built in, and
//! reads no rules from a file.

use std::cmp::Reverse;
use std::collections::HashSet;

use rushlight_gguf::Value;
use serde::Deserialize;
use serde_json::{Value as Json, json};
use tokenizers::models::bpe::BPE;
use tokenizers::{Model, ModelWrapper, Tokenizer};

pub(super) type Merge = [String; 2];

const CONTRACTION: &str = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
const BEFORE_WORD: &str = r"[^\r\n\p{L}\p{N}]?";
const CAPITAL: &str = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]";
const SMALL: &str = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]";
const SPACES: &str = r"\s*[\r\n]+|\s+(?!\S)|\s+";
/// llama.cpp drops the white space after special tokens in a model of this name, and needs these tokens then.
const STRIPPING: (&str, [&str; 4]) = ("phi-3", ["</s>", "<unk>", "<s>", "<|endoftext|>"]);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    /// Merges of bytes, within the words that llama.cpp's rule of this name finds.
    Bytes(&'static str),
    /// SentencePiece's merges of characters.
    Pieces,
    /// The same by a list of merges.
    Gemma4,
}

/// Each rule's name and pattern, and whether it takes a word that is a token without merging.
fn rules() -> [(&'static str, String, bool); 6] {
    let plain = |digits: &str| {
        format!(
            r"{CONTRACTION}|{BEFORE_WORD}\p{{L}}+|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{SPACES}"
        )
    };
    let cased = |end: &str, digits: &str| {
        let words =
            format!("{BEFORE_WORD}{CAPITAL}*{SMALL}+{end}|{BEFORE_WORD}{CAPITAL}+{SMALL}*{end}");
        format!(r"{words}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{SPACES}")
    };
    [
        ("llama-bpe", plain("{1,3}"), true),
        ("dbrx", plain("{1,3}"), false),
        ("qwen2", plain(""), false),
        (
            "qwen35",
            plain("").replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"^\s\p{L}", r"^\s\p{L}\p{M}"),
            false,
        ),
        ("tekken", cased("", ""), true),
        ("gpt-4o", cased(&format!("{CONTRACTION}?"), "{1,3}"), false),
    ]
}

/// A normalizer or a pre-tokenizer as a flat list.
fn steps(step: Json) -> Vec<Json> {
    match step.get("normalizers").or(step.get("pretokenizers")).and_then(Json::as_array) {
        Some(all) => all.iter().cloned().flat_map(steps).collect(),
        None if step.is_null() => Vec::new(),
        None => vec![step],
    }
}

fn lacking(part: &str, steps: &[Json]) -> String {
    format!("has the {part} {:.300}", json!(steps).to_string())
}

pub(super) fn is_byte(token: &str) -> bool {
    token.len() == 6 && token.starts_with("<0x") && token.ends_with('>')
}

impl Kind {
    /// With the merges in their order. An error completes "the tokenizer …".
    pub fn of(tokenizer: &Tokenizer, architecture: &str) -> Result<(Self, Vec<Merge>), String> {
        let described = json!(tokenizer.get_model());
        let ModelWrapper::BPE(model) = tokenizer.get_model() else {
            return Err(format!("is of the type {}, and not BPE", described["type"]));
        };
        for key in ["continuing_subword_prefix", "end_of_word_suffix"] {
            if described[key].as_str().is_some_and(|text| !text.is_empty()) {
                return Err(format!("has the {key} {}", described[key]));
            }
        }
        let merges = Vec::deserialize(&described["merges"]).map_err(|error| error.to_string())?;
        let normalizers = steps(json!(tokenizer.get_normalizer()));
        let splitters = steps(json!(tokenizer.get_pre_tokenizer()));
        if splitters.last().is_some_and(|last| last["type"] == "ByteLevel") {
            // Nearly all text is in that form already.
            if normalizers.iter().any(|step| step["type"] != "NFC") {
                return Err(lacking("normalizer", &normalizers));
            }
            return Ok((Self::Bytes(rule(model, &splitters)?), merges));
        }
        let marks_spaces = |step: &Json| {
            (step["pattern"]["String"] == " " && step["content"] == "▁")
                || (step["replacement"] == "▁" && step["split"] == false)
        };
        if !normalizers.iter().all(|step| marks_spaces(step) || step["prepend"] == "▁") {
            return Err(lacking("normalizer", &normalizers));
        }
        // Gemma's splits at spaces, of which none is left by then.
        let is_idle =
            |step: &Json| step["pattern"]["String"] == " " && normalizers.iter().any(marks_spaces);
        let is_marked = normalizers.iter().chain(&splitters).any(marks_spaces);
        if !is_marked || !splitters.iter().all(|step| marks_spaces(step) || is_idle(step)) {
            return Err(lacking("pre_tokenizer", &splitters));
        }
        if !model.byte_fallback
            || (0..=255).any(|byte| model.token_to_id(&format!("<0x{byte:02X}>")).is_none())
        {
            return Err("has no byte_fallback for every byte".into());
        }
        if architecture == "gemma4" {
            return Ok((Self::Gemma4, merges));
        }
        check_all_pairs_merge(tokenizer, &merges).map(|()| (Self::Pieces, merges))
    }

    /// The keys under which llama.cpp gives `sample` the ids that `tokenizer` does. Its choices around
    /// special tokens are few, and a template shows which of them matter.
    pub fn keys(
        self,
        tokenizer: &Tokenizer,
        sample: &str,
    ) -> Result<Vec<(&'static str, Value)>, String> {
        let failed = |error: tokenizers::Error| format!("fails on {sample:?} ({error})");
        let expected = tokenizer.encode_fast(sample, false).map_err(failed)?;
        let may_strip = STRIPPING.1.iter().all(|token| tokenizer.token_to_id(token).is_some());
        for (adds_space, strips) in [(false, false), (true, false), (false, true), (true, true)] {
            if (adds_space && self != Self::Pieces) || (strips && !may_strip) {
                continue;
            }
            if self.ids(tokenizer, sample, adds_space, strips).map_err(failed)?
                == expected.get_ids()
            {
                let (model, rule) = match self {
                    Self::Bytes(rule) => ("gpt2", rule),
                    Self::Pieces => ("llama", "default"),
                    Self::Gemma4 => ("gemma4", "gemma4"),
                };
                let mut keys = vec![
                    ("tokenizer.ggml.model", model.into()),
                    ("tokenizer.ggml.pre", rule.into()),
                    ("tokenizer.ggml.add_space_prefix", adds_space.into()),
                ];
                if strips {
                    keys.push(("general.name", STRIPPING.0.into()));
                }
                return Ok(keys);
            }
        }
        Err(format!("adds or strips other white space around the special tokens of {sample:?}"))
    }

    /// The ids that llama.cpp gives `text`.
    fn ids(
        self,
        tokenizer: &Tokenizer,
        mut text: &str,
        adds_space: bool,
        strips: bool,
    ) -> tokenizers::Result<Vec<u32>> {
        let (added, mut ids) = (tokenizer.get_added_tokens_decoder(), Vec::new());
        while !text.is_empty() {
            let places = added
                .iter()
                .filter_map(|(&id, token)| Some((text.find(&token.content)?, id, &token.content)));
            let next = places.min_by_key(|&(at, _, token)| (at, Reverse(token.len())));
            let (plain, rest) = text.split_at(next.map_or(text.len(), |(at, ..)| at));
            if let Self::Bytes(_) = self {
                ids.extend(tokenizer.encode_fast(plain, false)?.get_ids());
            } else if !plain.is_empty() {
                let marked =
                    format!("{}{plain}", if adds_space { " " } else { "" }).replace(' ', "▁");
                ids.extend(tokenizer.get_model().tokenize(&marked)?.iter().map(|token| token.id));
            }
            let Some((_, id, token)) = next else { break };
            ids.push(id);
            text = &rest[token.len()..];
            if strips && !STRIPPING.1[1..].contains(&token.as_str()) {
                text = text.trim_ascii_start();
            }
        }
        Ok(ids)
    }
}

/// llama.cpp's name for the `steps` before merges of bytes.
fn rule(model: &BPE, steps: &[Json]) -> Result<&'static str, String> {
    let is_bytes = |step: &Json, splits: bool| {
        step["add_prefix_space"] == false && step["use_regex"] == splits
    };
    let keeps_matches = |step: &Json| {
        (step["behavior"] == "Isolated" && step["invert"] == false)
            || (step["behavior"] == "Removed" && step["invert"] == true)
    };
    let fitting = match steps {
        [bytes] if is_bytes(bytes, true) => vec![("gpt-2", false)],
        [digits, bytes] if digits["individual_digits"] == true && is_bytes(bytes, true) => {
            vec![("smollm", false)]
        }
        [split, bytes] if keeps_matches(split) && is_bytes(bytes, false) => {
            let pattern = split["pattern"]["Regex"]
                .as_str()
                .unwrap_or_default()
                .replace('\r', r"\r")
                .replace('\n', r"\n");
            rules()
                .into_iter()
                .filter(|it| it.1 == pattern)
                .map(|(name, _, skips)| (name, skips))
                .collect()
        }
        _ => Vec::new(),
    };
    if let Some((name, _)) = fitting.iter().find(|(_, skips)| *skips == model.ignore_merges) {
        return Ok(name);
    }
    let (name, _) = fitting.first().ok_or_else(|| lacking("pre_tokenizer", steps))?;
    // The setting changes nothing where merging gives each token anyway.
    let mut merging = model.clone();
    merging.ignore_merges = false;
    let is_split = |token: &String| merging.tokenize(token).is_ok_and(|parts| parts.len() > 1);
    let is_marker = |token: &String| token.starts_with(['<', '[']) && token.ends_with(['>', ']']);
    match model.get_vocab().into_keys().filter(|token| !is_marker(token) && is_split(token)).min() {
        None => Ok(name),
        Some(token) => {
            Err(format!("has ignore_merges {}, which changes {token:?}", model.ignore_merges))
        }
    }
}

/// llama.cpp joins any two pieces that make a token, as SentencePiece does.
fn check_all_pairs_merge(tokenizer: &Tokenizer, merges: &[Merge]) -> Result<(), String> {
    let pieces = tokenizer.get_vocab(false);
    let added = tokenizer.get_added_vocabulary().get_vocab();
    let listed =
        HashSet::<_>::from_iter(merges.iter().map(|[left, right]| (left.as_str(), right.as_str())));
    let pairs = pieces.keys().filter(|token| !added.contains_key(*token) && !is_byte(token));
    let pairs = pairs.flat_map(|token| token.char_indices().map(|(at, _)| token.split_at(at)));
    let is_piece = |text: &str| pieces.contains_key(text) && !added.contains_key(text);
    match pairs.filter(|pair| is_piece(pair.0) && is_piece(pair.1) && !listed.contains(pair)).min()
    {
        None => Ok(()),
        Some((left, right)) => {
            Err(format!("has no merge of {left:?} and {right:?}, which make a token"))
        }
    }
}
