//! Builds a tokenizer from `tokenizer.json`, or from GPT-2's `vocab.json` and `merges.txt`.

use std::collections::BTreeMap;

use rushlight::Result;
use serde::Deserialize;
use serde_json::{Map, Value};
use tokenizers::models::bpe::BPE;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::processors::template::{SpecialToken, TemplateProcessing};
use tokenizers::{AddedToken, PreTokenizerWrapper};

use super::{Tokenizer, merges};
use crate::ModelFiles;
use crate::errors::{damaged, invalid};
use crate::files::SmallFile;

/// GPT-2's start and end token, which its files take for granted.
const END_OF_TEXT: &str = "<|endoftext|>";
/// Every token but the 256 bytes and some special ones comes from a merge.
const MOST_UNMERGED_TOKENS: usize = 512;

/// What `tokenizer_config.json` and `special_tokens_map.json` say.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Settings {
    add_prefix_space: Option<bool>,
    add_bos_token: Option<bool>,
    add_eos_token: Option<bool>,
    added_tokens_decoder: BTreeMap<String, AddedToken>,
    #[serde(flatten)]
    others: Map<String, Value>,
}

impl Settings {
    /// A special token, which is written as a string or as an object.
    fn token(&self, role: &str) -> Option<&str> {
        let token = self.others.get(role)?;
        token.get("content").unwrap_or(token).as_str()
    }
}

impl Tokenizer {
    /// Reads `tokenizer.json`, or else `vocab.json` and `merges.txt`, with their settings.
    pub fn load(files: &ModelFiles) -> Result<Self> {
        let mut read = Vec::new();
        let mut settings = Settings::default();
        if let Some(file) = files.read_optional("tokenizer_config.json")? {
            settings = file.json()?;
            read.push(file);
        }
        if let Some(file) = files.read_optional("special_tokens_map.json")? {
            if settings.added_tokens_decoder.is_empty() {
                settings.others.extend(file.json::<Map<String, Value>>()?);
            }
            read.push(file);
        }
        let mut added = BTreeMap::new();
        if let Some(file) = files.read_optional("added_tokens.json")? {
            let ids: BTreeMap<String, u32> = file.json()?;
            added.extend(ids.into_iter().map(|(text, id)| (id, AddedToken::from(text, false))));
            read.push(file);
        }
        let listed = settings.added_tokens_decoder.iter();
        added.extend(listed.filter_map(|(id, token)| Some((id.parse().ok()?, token.clone()))));
        read.extend(files.read_optional("chat_template.jinja")?);

        let whole = files.read_optional("tokenizer.json")?;
        let is_whole = whole.is_some();
        let mut inner = if let Some(file) = whole {
            merges::check_in_tokenizer_json(&file)?;
            let inner = file.json()?;
            read.push(file);
            inner
        } else if files.contains("vocab.json") {
            let (vocabulary, merges) = (files.read("vocab.json")?, files.read("merges.txt")?);
            let inner = byte_pair_tokenizer(&vocabulary, &merges)?;
            read.extend([vocabulary, merges]);
            inner
        } else {
            return Err(files.missing("tokenizer.json, nor vocab.json and merges.txt"));
        };

        let eos = configure(&mut inner, &settings, added, is_whole).map_err(|error| {
            invalid(files.name(), format_args!("the tokenizer's files do not agree: {error}"))
        })?;
        Ok(Self { inner, eos, files: read })
    }
}

fn byte_pair_tokenizer(
    vocabulary: &SmallFile,
    merges: &SmallFile,
) -> Result<tokenizers::Tokenizer> {
    let text = std::str::from_utf8(&merges.bytes).map_err(|error| damaged(&merges.path, error))?;
    let mut pairs = Vec::new();
    for (line, number) in text.trim_start_matches('\u{feff}').lines().zip(1..) {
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
    let ids: tokenizers::models::bpe::Vocab = vocabulary.json()?;
    if ids.len() > pairs.len() + MOST_UNMERGED_TOKENS {
        let (path, pairs, ids) = (merges.path.display(), pairs.len(), ids.len());
        log::warn!("{path} may be truncated: it has {pairs} merges for {ids} tokens");
    }
    let listed = pairs.iter().map(|(left, right)| (left.as_str(), right.as_str()));
    merges::check(merges, listed, 0, |token| ids.contains_key(token))?;
    let model = BPE::builder().vocab_and_merges(ids, pairs).build();
    let mut tokenizer =
        tokenizers::Tokenizer::new(model.map_err(|error| damaged(&merges.path, error))?);
    tokenizer.with_pre_tokenizer(Some(ByteLevel::default().add_prefix_space(false)));
    tokenizer.with_decoder(Some(ByteLevel::default()));
    Ok(tokenizer)
}

/// Applies the settings as `transformers` does, and returns the end token's id.
fn configure(
    tokenizer: &mut tokenizers::Tokenizer,
    settings: &Settings,
    added: BTreeMap<u32, AddedToken>,
    has_own_post_processor: bool,
) -> tokenizers::Result<u32> {
    tokenizer.with_truncation(None)?.with_padding(None);
    if let (Some(add), Some(PreTokenizerWrapper::ByteLevel(step))) =
        (settings.add_prefix_space, tokenizer.get_pre_tokenizer().cloned())
    {
        tokenizer.with_pre_tokenizer(Some(step.add_prefix_space(add)));
    }

    let known = tokenizer.get_added_tokens_decoder();
    for (id, token) in added.into_iter().filter(|(id, _)| !known.contains_key(id)) {
        let text = token.content.clone();
        tokenizer.add_tokens([token])?;
        if tokenizer.token_to_id(&text) != Some(id) {
            return Err(format!("the added token {text:?} cannot have the id {id}").into());
        }
    }
    let [bos, eos] =
        ["bos_token", "eos_token"].map(|role| settings.token(role).unwrap_or(END_OF_TEXT));
    let named = ["unk_token", "pad_token"].into_iter().filter_map(|role| settings.token(role));
    for text in named.chain([bos, eos]) {
        if tokenizer.token_to_id(text).is_some()
            && !tokenizer.get_added_vocabulary().get_vocab().contains_key(text)
        {
            tokenizer.add_special_tokens([AddedToken::from(text, true)])?;
        }
    }

    let id = |role: &str, text: &str| {
        tokenizer.token_to_id(text).ok_or_else(|| {
            format!(
                "the {role} {text:?} is not in the vocabulary; set {role} in tokenizer_config.json"
            )
        })
    };
    let eos_id = id("eos_token", eos)?;
    if !has_own_post_processor {
        let (mut template, mut tokens) = (vec!["$A"], Vec::new());
        for (wanted, role, text, at) in [
            (settings.add_eos_token, "eos_token", eos, 1),
            (settings.add_bos_token, "bos_token", bos, 0),
        ] {
            if wanted == Some(true) {
                template.insert(at, role);
                tokens.push(SpecialToken::new(
                    role.into(),
                    vec![id(role, text)?],
                    vec![text.into()],
                )?);
            }
        }
        let ends =
            TemplateProcessing::builder().try_single(template)?.special_tokens(tokens).build()?;
        tokenizer.with_post_processor(Some(ends));
    }
    Ok(eos_id)
}
