//! Builds a tokenizer from `tokenizer.json`, or from a vocabulary, and applies its settings.

use std::collections::{BTreeMap, HashSet};
use std::sync::OnceLock;

use rushlight::Result;
use serde::Deserialize;
use serde_json::{Map, Value};
use tokenizers::{AddedToken, NormalizerWrapper, PreTokenizerWrapper};

use super::vocabularies::{byte_pair_tokenizer, check_ids, word_piece_tokenizer};
use super::{PROCESSOR_TEMPLATE, PairFrame, Tokenizer, carried, classes, merges};
use crate::chat::ChatTemplate;
use crate::errors::{damaged, invalid};
use crate::families::TEXT_CONFIG;
use crate::file_names::{CONFIG, TEMPLATE_FILE, TOKENIZER_CONFIG, TOOL_TEMPLATE_FILE};
use crate::{ModelFiles, catch_panic};

const ROLES: [&str; 7] =
    ["unk_token", "pad_token", "bos_token", "eos_token", "cls_token", "sep_token", "mask_token"];

const CLS: usize = 4;

/// The special tokens that each kind of tokenizer takes for granted, by [`ROLES`].
fn usual_tokens(model_type: &str) -> [&'static str; 7] {
    const END: &str = "<|endoftext|>";
    match model_type {
        "bert" | "distilbert" | "modernbert" => {
            ["[UNK]", "[PAD]", "", "", "[CLS]", "[SEP]", "[MASK]"]
        }
        "mpnet" => ["[UNK]", "<pad>", "<s>", "</s>", "<s>", "</s>", "<mask>"],
        "roberta" | "xlm-roberta" => ["<unk>", "<pad>", "<s>", "</s>", "<s>", "</s>", "<mask>"],
        "llama" | "mistral" => ["", "", "<s>", "</s>", "", "", ""],
        "qwen2" | "qwen3" | "qwen3_vl" => ["", "", "", END, "", "", ""],
        _ if model_type.starts_with("gemma") => {
            ["<unk>", "<pad>", "<bos>", "<eos>", "", "", "<mask>"]
        }
        _ => ["", "", END, END, "", "", ""],
    }
}

/// What `tokenizer_config.json` and `special_tokens_map.json` say.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Settings {
    add_prefix_space: Option<bool>,
    tokenizer_class: Option<String>,
    legacy: Option<bool>,
    add_bos_token: Option<bool>,
    add_eos_token: Option<bool>,
    do_lower_case: Option<bool>,
    strip_accents: Option<bool>,
    tokenize_chinese_chars: Option<bool>,
    model_input_names: Option<Vec<String>>,
    chat_template: Value,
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
    /// Reads `tokenizer.json`, or else `vocab.json` and `merges.txt` or `vocab.txt`, with their settings.
    pub fn load(files: &ModelFiles) -> Result<Self> {
        let mut read = Vec::new();
        let mut settings = Settings::default();
        if let Some(file) = files.read_optional(TOKENIZER_CONFIG)? {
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
        let config: Value = files.read_optional(CONFIG)?.map_or(Ok(Value::Null), |it| it.json())?;
        let model_type = config["model_type"].as_str().unwrap_or("gpt2");
        let is_encoder = !usual_tokens(model_type)[CLS].is_empty();

        let whole = files.read_optional("tokenizer.json")?;
        let is_whole = whole.is_some();
        let mut inner = if let Some(file) = whole {
            merges::check_in_tokenizer_json(&file)?;
            let inner: tokenizers::Tokenizer =
                catch_panic(|| file.json()).map_err(|cause| damaged(&file.path, cause))??;
            check_ids(&file, &inner.get_vocab(false))?;
            read.push(file);
            inner
        } else if files.contains("vocab.json") && matches!(model_type, "gpt2" | "roberta") {
            let (vocabulary, merges) = (files.read("vocab.json")?, files.read("merges.txt")?);
            let texts: HashSet<_> = added.values().map(|token| token.content.as_str()).collect();
            let inner = byte_pair_tokenizer(&vocabulary, &merges, |text| texts.contains(text))?;
            read.extend([vocabulary, merges]);
            inner
        } else if files.contains("vocab.txt") && is_encoder {
            let vocabulary = files.read("vocab.txt")?;
            let inner =
                word_piece_tokenizer(&vocabulary, settings.token("unk_token").unwrap_or("[UNK]"))?;
            read.push(vocabulary);
            inner
        } else {
            return Err(files.missing(match model_type {
                "gpt2" | "roberta" => "tokenizer.json, nor vocab.json and merges.txt",
                _ => "tokenizer.json, which save_pretrained in transformers writes",
            }));
        };

        let disagree = |error: tokenizers::Error| {
            invalid(files.name(), format_args!("the tokenizer's files do not agree: {error}"))
        };
        match (
            settings.tokenizer_class.as_deref().map(|it| it.trim_end_matches("Fast")),
            model_type,
        ) {
            (Some("GPT2Tokenizer"), "gpt2" | "llama") => classes::as_gpt2(&mut inner),
            (Some("LlamaTokenizer"), "llama") => {
                classes::as_llama(&mut inner, settings.add_prefix_space, settings.legacy)
                    .map_err(disagree)?;
            }
            (Some("XLMRobertaTokenizer") | None, "xlm-roberta") => {
                classes::as_xlm_roberta(&mut inner, settings.add_prefix_space);
            }
            _ => {}
        }
        caught(|| configure(&mut inner, &settings, added)).map_err(disagree)?;
        let special =
            caught(|| special_tokens(&mut inner, &settings, model_type)).map_err(disagree)?;
        let id = |role: &str| -> tokenizers::Result<u32> {
            let text = special.get(role).map_or("", String::as_str);
            let advice = format!("set {role} in tokenizer_config.json");
            let missing =
                || format!("the {role} {text:?} is not in the vocabulary; {advice}").into();
            inner.token_to_id(text).ok_or_else(missing)
        };
        let (ends, mut pair) = if is_whole {
            caught(|| Ok((own_ends(&inner)?, PairFrame::of(&inner)?))).map_err(disagree)?
        } else {
            let end = |role, is_on: bool| {
                if is_on { id(role).map(|id| vec![id]).map_err(disagree) } else { Ok(Vec::new()) }
            };
            let ends = if is_encoder {
                [end("cls_token", true)?, end("sep_token", true)?]
            } else {
                [
                    end("bos_token", settings.add_bos_token == Some(true))?,
                    end("eos_token", settings.add_eos_token == Some(true))?,
                ]
            };
            let pair = PairFrame::usual(&ends, model_type);
            (ends, pair)
        };
        let inputs = settings.model_input_names.as_ref();
        if model_type != "bert"
            || inputs.is_some_and(|it| !it.iter().any(|it| it == "token_type_ids"))
        {
            pair.first_type = None;
        }
        let (unknown, pad) = (id("unk_token").ok(), id("pad_token").ok());
        let eos = if is_encoder {
            id("eos_token").ok()
        } else {
            Some(id("eos_token").map_err(disagree)?)
        };

        let templates =
            [files.read_optional(TEMPLATE_FILE)?, files.read_optional(TOOL_TEMPLATE_FILE)?];
        // A multimodal model may have its template only among its processor's files.
        if settings.chat_template.is_null()
            && templates[0].is_none()
            && config.get(TEXT_CONFIG).is_some()
            && let Some(file) = files.read_optional(PROCESSOR_TEMPLATE)?
        {
            settings.chat_template = file.json::<Settings>()?.chat_template;
            read.push(file);
        }
        let starts_with_bos = id("bos_token").is_ok_and(|bos| ends[0] == [bos]);
        let chat = ChatTemplate::new(
            files.name(),
            templates.each_ref().map(Option::as_ref),
            &settings.chat_template,
            special,
            starts_with_bos,
        );
        read.extend(templates.into_iter().flatten());
        let (model_type, carried) = (model_type.to_owned(), carried::read(files, &read)?);
        Ok(Self {
            inner,
            chat,
            known_dialect: OnceLock::new(),
            eos,
            unknown,
            pad,
            ends,
            pair,
            model_type,
            files: read,
            carried,
        })
    }
}

fn caught<T>(work: impl FnOnce() -> tokenizers::Result<T>) -> tokenizers::Result<T> {
    catch_panic(work)?
}

/// The ids that the post-processor puts before and after a text.
fn own_ends(tokenizer: &tokenizers::Tokenizer) -> tokenizers::Result<[Vec<u32>; 2]> {
    const TEXT: u32 = u32::MAX;
    let text = tokenizers::Encoding::from_tokens(
        vec![tokenizers::Token::new(TEXT, String::new(), (0, 0))],
        0,
    );
    let framed = tokenizer.post_process(text, None, true)?;
    let mut ends = framed.get_ids().split(|&id| id == TEXT).map(<[u32]>::to_vec);
    Ok([(); 2].map(|()| ends.next().unwrap_or_default()))
}

/// The text of each role's token, which is never split from now on.
fn special_tokens(
    tokenizer: &mut tokenizers::Tokenizer,
    settings: &Settings,
    model_type: &str,
) -> tokenizers::Result<BTreeMap<&'static str, String>> {
    let mut special = BTreeMap::new();
    for (role, usual) in ROLES.into_iter().zip(usual_tokens(model_type)) {
        let is_unset = !settings.others.contains_key(role) || role == "eos_token";
        let usual = (is_unset && tokenizer.token_to_id(usual).is_some()).then_some(usual);
        let Some(text) = settings.token(role).or(usual).filter(|text| !text.is_empty()) else {
            continue;
        };
        if tokenizer.token_to_id(text).is_some()
            && !tokenizer.get_added_vocabulary().get_vocab().contains_key(text)
        {
            tokenizer.add_special_tokens([AddedToken::from(text, true)])?;
        }
        special.insert(role, text.to_owned());
    }
    Ok(special)
}

/// Applies the settings as `transformers` does.
fn configure(
    tokenizer: &mut tokenizers::Tokenizer,
    settings: &Settings,
    added: BTreeMap<u32, AddedToken>,
) -> tokenizers::Result<()> {
    tokenizer.with_truncation(None)?.with_padding(None);
    if let (Some(add), Some(PreTokenizerWrapper::ByteLevel(step))) =
        (settings.add_prefix_space, tokenizer.get_pre_tokenizer().cloned())
    {
        tokenizer.with_pre_tokenizer(Some(step.add_prefix_space(add)));
    }
    if let Some(NormalizerWrapper::BertNormalizer(mut step)) = tokenizer.get_normalizer().cloned() {
        step.lowercase = settings.do_lower_case.unwrap_or(step.lowercase);
        step.strip_accents = settings.strip_accents.or(step.strip_accents);
        step.handle_chinese_chars =
            settings.tokenize_chinese_chars.unwrap_or(step.handle_chinese_chars);
        tokenizer.with_normalizer(Some(step))?;
    }

    let known = tokenizer.get_added_tokens_decoder();
    let lacking = added.into_iter().filter(|(id, _)| !known.contains_key(id));
    let is_new = |token: &AddedToken| tokenizer.token_to_id(&token.content).is_none();
    let lacking = Vec::from_iter(lacking.map(|(id, token)| (is_new(&token), id, token)));
    // Each call builds the search for all added tokens anew. It also counts new ids from the highest
    // added before it, which may be that of a token of the vocabulary.
    for run in lacking.chunk_by(|one, next| one.0 == next.0) {
        tokenizer.add_tokens(run.iter().map(|(.., token)| token.clone()))?;
        for (_, id, AddedToken { content, .. }) in run {
            if tokenizer.token_to_id(content) != Some(*id) {
                return Err(format!("the added token {content:?} cannot have the id {id}").into());
            }
        }
    }
    Ok(())
}
