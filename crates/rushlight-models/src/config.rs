//! A model's `config.json` and `generation_config.json`.

use std::sync::Arc;

use rushlight::{DType, Error, ErrorKind, Result};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::decoder::Architecture;
use crate::errors::{invalid, unsupported};
use crate::files::{ModelFiles, SmallFile};
use crate::gpt2::Gpt2Config;

const CONFIG: &str = "config.json";
const GENERATION_CONFIG: &str = "generation_config.json";

/// A model's architecture and settings, checked and without its weights.
#[derive(Clone)]
pub struct ModelConfig {
    pub(crate) architecture: Arc<dyn Architecture>,
    pub(crate) dropout: Option<f64>,
    pub(crate) declared_dtype: Option<DType>,
    pub(crate) tokens: SpecialTokens,
    /// The config as read, so that saving keeps the settings that only other tools use.
    json: Map<String, Value>,
    generation: Option<SmallFile>,
}

#[derive(Clone, Default)]
pub(crate) struct SpecialTokens {
    pub start: Option<u32>,
    pub stop: Vec<u32>,
}

/// The settings that mean the same in every architecture.
#[derive(Deserialize)]
struct Common {
    model_type: Option<String>,
    dtype: Option<String>,
    torch_dtype: Option<String>,
    quantization_config: Option<Value>,
    auto_map: Option<Value>,
    is_causal: Option<bool>,
}

impl ModelConfig {
    /// Reads a model's config. An architecture that Rushlight lacks is refused, and so is a
    /// setting that it lacks and that would change the result.
    pub fn load(files: &ModelFiles) -> Result<Self> {
        let file = files.read(CONFIG)?;
        let mut config = Self::parse(&file)?;
        config.generation = files.read_optional(GENERATION_CONFIG)?;
        if let Some(generation) = &config.generation {
            config.tokens.update(&generation.json()?);
        }
        Ok(config)
    }

    /// The config of a well-known model, with no download: `gpt2` is GPT-2 124M.
    pub fn preset(name: &str) -> Result<Self> {
        let json = match name {
            "gpt2" => json!({"model_type": "gpt2", "bos_token_id": 50256, "eos_token_id": 50256}),
            _ => {
                let message =
                    format!("{name} is not a built-in model; give gpt2 or a model's folder");
                return Err(Error::new(ErrorKind::Unsupported, message));
            }
        };
        Self::parse(&SmallFile { name: CONFIG, path: name.into(), bytes: json.to_string().into() })
    }

    fn parse(file: &SmallFile) -> Result<Self> {
        let json: Map<String, Value> = file.json()?;
        let common: Common = file.json()?;
        let architecture = match common.model_type.as_deref() {
            Some("gpt2") => Arc::new(Gpt2Config::parse(file)?),
            Some(other) => {
                let problem = format_args!(
                    "the architecture \"{other}\" is not supported; use a model whose model_type \
                     is gpt2, such as distilbert/distilgpt2"
                );
                return Err(unsupported(&file.path, problem));
            }
            None => {
                return Err(invalid(
                    &file.path,
                    "model_type is missing; is this a language model's config?",
                ));
            }
        };
        refuse_settings(
            file,
            &[
                ("quantization_config (quantized weights)", common.quantization_config.is_some()),
                ("auto_map (a model's own code)", common.auto_map.is_some()),
                ("is_causal: false", common.is_causal == Some(false)),
            ],
        )?;
        let declared_dtype = match common.dtype.or(common.torch_dtype).as_deref() {
            Some("float32") => Some(DType::F32),
            Some("bfloat16") => Some(DType::BF16),
            Some("float16") => Some(DType::F16),
            _ => None,
        };
        let mut tokens = SpecialTokens::default();
        tokens.update(&json);
        Ok(Self { architecture, dropout: None, declared_dtype, tokens, json, generation: None })
    }

    /// Overrides every dropout rate in models built from this config. A saved model keeps the
    /// rates that were read.
    #[must_use]
    pub fn dropout(mut self, probability: f64) -> Self {
        self.dropout = Some(probability);
        self
    }

    /// The most tokens that the model can read at once.
    pub fn context_length(&self) -> usize {
        self.architecture.sizes().context
    }

    /// The number of token ids that the model knows.
    pub fn vocabulary_size(&self) -> usize {
        self.architecture.sizes().vocabulary
    }

    /// The architecture's settings, by which two configs can be compared. Entries that only other
    /// tools read are left out.
    pub fn describe(&self) -> Value {
        let mut settings = self.architecture.describe();
        settings["model_type"] = self.json["model_type"].clone();
        settings
    }

    /// Fails if `ids` holds one that the model has no embedding for.
    pub fn check_tokens(&self, ids: &[u32]) -> Result<()> {
        let size = self.vocabulary_size();
        match ids.iter().find(|&&id| id as usize >= size) {
            None => Ok(()),
            Some(id) => Err(Error::new(
                ErrorKind::Invalid,
                format!(
                    "the tokenizer gave the id {id}, but the model's vocab_size is {size}; use the tokenizer that belongs to the model"
                ),
            )),
        }
    }

    /// The names and contents of the config files that go with f32 weights.
    pub(crate) fn saved_files(&self) -> [(&'static str, Vec<u8>); 2] {
        let mut config = self.json.clone();
        config.insert("architectures".into(), json!([self.architecture.storage().class]));
        config.insert("dtype".into(), json!("float32"));
        if let Some(older_name) = config.get_mut("torch_dtype") {
            *older_name = json!("float32");
        }
        let pretty = |value: Value| format!("{value:#}\n").into_bytes();
        let generation = match &self.generation {
            Some(file) => file.bytes.clone(),
            None => pretty(json!({
                "bos_token_id": config.get("bos_token_id"),
                "eos_token_id": config.get("eos_token_id"),
            })),
        };
        [(CONFIG, pretty(config.into())), (GENERATION_CONFIG, generation)]
    }
}

impl SpecialTokens {
    /// Takes the ids that a config names. Each is a number or a list of them.
    fn update(&mut self, config: &Map<String, Value>) {
        let ids = |key: &str| {
            let value = config.get(key).filter(|value| !value.is_null())?;
            let values = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
            Some(values.iter().filter_map(|id| u32::deserialize(id).ok()).collect::<Vec<_>>())
        };
        if let Some(start) = ids("bos_token_id") {
            self.start = start.first().copied();
        }
        if let Some(stop) = ids("eos_token_id") {
            self.stop = stop;
        }
    }
}

/// Refuses the first of `settings` that is in use, by name.
pub(crate) fn refuse_settings(file: &SmallFile, settings: &[(&str, bool)]) -> Result<()> {
    match settings.iter().find(|(_, in_use)| *in_use) {
        None => Ok(()),
        Some((name, _)) => Err(unsupported(
            &file.path,
            format_args!("the setting {name} is not supported; use a model without it"),
        )),
    }
}
