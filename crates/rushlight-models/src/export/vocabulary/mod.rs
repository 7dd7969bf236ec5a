//! A tokenizer as the keys of a GGUF file.

mod splitting;

use std::collections::{BTreeMap, HashMap};

use rushlight_gguf::Value;
use tokenizers::AddedToken;

use self::splitting::{Kind, Merge};
use crate::chat::Dialect;
use crate::{ModelConfig, Tokenizer};

/// The first three stop tokens have these keys. A template's `eos_token` is the first.
const STOPS: [&str; 3] =
    ["tokenizer.ggml.eos_token_id", "tokenizer.ggml.eot_token_id", "tokenizer.ggml.eom_token_id"];
/// llama.cpp hides special tokens from its own parser of Gemma 4's thoughts and calls.
const SHOWN: [&str; 7] = [
    "<|channel>",
    "<channel|>",
    "<|tool_call>",
    "<tool_call|>",
    "<|tool_response>",
    "<tool_response|>",
    "<|\"|>",
];

#[derive(Clone, Copy)]
enum TokenType {
    Normal = 1,
    Control = 3,
    UserDefined = 4,
    Unused = 5,
    Byte = 6,
}

pub(super) struct Vocabulary {
    pub keys: Vec<(&'static str, Value)>,
    /// The token that llama.cpp puts before each text.
    pub start: Option<String>,
    pub stops: Vec<String>,
}

impl Vocabulary {
    /// An error completes "the tokenizer …".
    pub fn of(
        tokenizer: &Tokenizer,
        config: &ModelConfig,
        architecture: &str,
    ) -> Result<Self, String> {
        let (inner, size) = (&tokenizer.inner, config.vocabulary_size());
        let added = BTreeMap::from_iter(inner.get_added_tokens_decoder());
        let (kind, merges) = Kind::of(inner, architecture)?;
        let (texts, types): (Vec<_>, Vec<_>) = (0..size as u32)
            .map(|id| match inner.id_to_token(id) {
                Some(text) => (text.clone(), token_type(&text, added.get(&id), kind)),
                None => (format!("[PAD{id}]"), TokenType::Unused),
            })
            .unzip();
        let mut ids = HashMap::new();
        for (id, text) in (0..).zip(&texts) {
            if ids.insert(text.as_str(), id).is_some() {
                return Err(format!("has the token {text:?} twice"));
            }
        }

        let sample =
            tokenizer.sample_prompt().map_err(|error| format!("cannot write a chat ({error})"))?;
        let bos = tokenizer.chat.bos_token().and_then(|text| ids.get(text).copied());
        let adds_bos = match tokenizer.encode_part("", true).map_err(|error| error.to_string())?[..]
        {
            [] => false,
            [first] if Some(first) == bos => {
                sample.as_ref().is_none_or(|text| text.starts_with(&texts[first as usize]))
            }
            _ => return Err("puts more than its bos_token before a text".into()),
        };
        if kind == Kind::Gemma4
            && !adds_bos
            && !sample
                .as_deref()
                .zip(tokenizer.chat.bos_token())
                .is_some_and(|(text, bos)| text.starts_with(bos))
        {
            return Err("starts texts without a bos_token, which llama.cpp adds for Gemma 4".into());
        }
        let adds_bos = adds_bos || kind == Kind::Gemma4;
        let stops = stop_tokens(tokenizer, config);
        let Some(&eos) = stops.first() else { return Err("has no eos_token".into()) };
        let bos = bos.unwrap_or(eos);

        let mut keys = vec![
            ("tokenizer.ggml.tokens", texts.iter().map(String::as_str).collect()),
            ("tokenizer.ggml.token_type", types.iter().map(|&it| Value::I32(it as i32)).collect()),
            ("tokenizer.ggml.bos_token_id", Value::U32(bos)),
            ("tokenizer.ggml.add_bos_token", adds_bos.into()),
            ("tokenizer.ggml.add_eos_token", false.into()),
        ];
        keys.extend(STOPS.into_iter().zip(stops.iter().map(|&id| Value::U32(id))));
        keys.extend(crate::catch_panic(|| {
            kind.keys(inner, sample.as_deref().unwrap_or("Two words"))
        })??);
        keys.push(match kind {
            Kind::Pieces => ("tokenizer.ggml.scores", scores(&merges, &ids)),
            _ => (
                "tokenizer.ggml.merges",
                merges.iter().map(|[left, right]| Value::Text(format!("{left} {right}"))).collect(),
            ),
        });
        if let Some(sources) = tokenizer.chat.own_sources() {
            keys.push(("tokenizer.chat_template", sources.default.as_str().into()));
            if let Some(text) = sources.for_tools {
                keys.push(("tokenizer.chat_template.tool_use", Value::Text(text)));
            }
        }
        let text = |id: u32| texts[id as usize].clone();
        Ok(Self {
            keys,
            start: adds_bos.then(|| text(bos)),
            stops: stops.into_iter().map(text).collect(),
        })
    }
}

fn token_type(text: &str, added: Option<&AddedToken>, kind: Kind) -> TokenType {
    let has_pieces = !matches!(kind, Kind::Bytes(_));
    match added {
        Some(token) if token.special && !SHOWN.contains(&text) => TokenType::Control,
        // Only then does llama.cpp write its marks as spaces.
        Some(_) if has_pieces && text.contains('▁') => TokenType::Normal,
        Some(_) => TokenType::UserDefined,
        None if has_pieces && splitting::is_byte(text) => TokenType::Byte,
        None => TokenType::Normal,
    }
}

/// The tokenizer's own, then the one that ends an answer in its template, and then the model's.
fn stop_tokens(tokenizer: &Tokenizer, config: &ModelConfig) -> Vec<u32> {
    let of_answers = match tokenizer.dialect() {
        Ok(Dialect { end: Some(end), .. }) if tokenizer.has_chat_template() => {
            tokenizer.inner.token_to_id(end)
        }
        _ => None,
    };
    let mut stops = Vec::new();
    for id in
        tokenizer.eos_token().into_iter().chain(of_answers).chain(config.generation.stop.clone())
    {
        if !stops.contains(&id) && (id as usize) < config.vocabulary_size() {
            stops.push(id);
        }
    }
    stops
}

/// llama.cpp joins the pair that gives the token of the highest score first.
fn scores(merges: &[Merge], ids: &HashMap<&str, u32>) -> Value {
    let mut scores = vec![-(merges.len() as f32); ids.len()];
    for (rank, merge) in merges.iter().enumerate().rev() {
        if let Some(&id) = ids.get(merge.concat().as_str()) {
            scores[id as usize] = -(rank as f32);
        }
    }
    scores.into_iter().map(Value::F32).collect()
}
