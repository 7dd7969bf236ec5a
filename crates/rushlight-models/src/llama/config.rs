//! The settings of Llama and its relatives, and how their weights are stored.

use rushlight::Result;
use rushlight::nn::Activation;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;

use super::network::Llama;
use super::rope::RopeSettings;
use crate::ModelKind;
use crate::architecture::{Architecture, Network, Sizes, Storage};
use crate::config::checks::{self, lacking, refuse_settings};
use crate::errors::invalid;
use crate::files::SmallFile;
use crate::layers::Layers;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Family {
    Llama,
    Mistral,
    Qwen2,
    Qwen3,
}

/// `config.json`. An absent setting takes its family's default, which a null need not mean.
#[derive(Deserialize)]
struct Stored {
    vocab_size: Option<usize>,
    hidden_size: Option<usize>,
    intermediate_size: Option<usize>,
    num_hidden_layers: Option<usize>,
    num_attention_heads: Option<usize>,
    #[serde(default, deserialize_with = "nullable")]
    num_key_value_heads: Option<Option<usize>>,
    head_dim: Option<usize>,
    hidden_act: Option<String>,
    max_position_embeddings: Option<usize>,
    initializer_range: Option<f64>,
    rms_norm_eps: Option<f64>,
    pad_token_id: Option<i64>,
    tie_word_embeddings: Option<bool>,
    attention_bias: Option<bool>,
    mlp_bias: Option<bool>,
    attention_dropout: Option<f64>,
    #[serde(default, deserialize_with = "nullable")]
    sliding_window: Option<Option<usize>>,
    use_sliding_window: Option<bool>,
    max_window_layers: Option<usize>,
    layer_types: Option<Vec<String>>,
    rope_interleaved: Option<bool>,
}

fn nullable<'de, D: Deserializer<'de>>(source: D) -> Result<Option<Option<usize>>, D::Error> {
    Option::deserialize(source).map(Some)
}

#[derive(Serialize)]
pub(crate) struct LlamaConfig {
    #[serde(skip)]
    family: Family,
    pub(super) vocab_size: usize,
    pub(super) hidden_size: usize,
    pub(super) intermediate_size: usize,
    pub(super) num_attention_heads: usize,
    pub(super) num_key_value_heads: usize,
    pub(super) head_dim: usize,
    hidden_act: String,
    #[serde(skip)]
    pub(super) activation: Activation,
    initializer_range: f64,
    pub(super) rms_norm_eps: f64,
    pub(super) pad_token_id: Option<i64>,
    pub(super) tie_word_embeddings: bool,
    pub(super) qkv_bias: bool,
    pub(super) output_bias: bool,
    pub(super) mlp_bias: bool,
    pub(super) qk_norm: bool,
    pub(super) attention_dropout: f64,
    /// The sliding window of each layer.
    pub(super) windows: Vec<Option<usize>>,
    pub(super) rope: RopeSettings,
}

impl LlamaConfig {
    pub fn parse(file: &SmallFile, family: Family) -> Result<Self> {
        let stored: Stored = file.json()?;
        let (vocabulary, inner, key_value_heads, context) = match family {
            Family::Llama => (32_000, 11_008, None, 2048),
            Family::Mistral => (32_000, 14_336, Some(8), 131_072),
            Family::Qwen2 | Family::Qwen3 => (151_936, 22_016, Some(32), 32_768),
        };
        let vocab_size = stored.vocab_size.unwrap_or(vocabulary);
        let hidden_size = stored.hidden_size.unwrap_or(4096);
        let intermediate_size = stored.intermediate_size.unwrap_or(inner);
        let heads = stored.num_attention_heads.unwrap_or(32);
        let key_value_heads =
            stored.num_key_value_heads.unwrap_or(key_value_heads).unwrap_or(heads);
        let context = stored.max_position_embeddings.unwrap_or(context);
        let own_head_dim = stored.head_dim.or((family == Family::Qwen3).then_some(128));
        let head_dim = own_head_dim.unwrap_or(hidden_size / heads.max(1));
        let rms_norm_eps = stored.rms_norm_eps.unwrap_or(1e-6);
        let attention_dropout = stored.attention_dropout.unwrap_or(0.0);

        let named_heads = ("num_attention_heads", heads);
        checks::check_sizes(
            file,
            &[
                ("vocab_size", vocab_size),
                ("hidden_size", hidden_size),
                ("intermediate_size", intermediate_size),
                named_heads,
                ("num_key_value_heads", key_value_heads),
                ("head_dim", head_dim),
                ("num_attention_heads × head_dim", heads.saturating_mul(head_dim)),
                ("max_position_embeddings", context),
            ],
        )?;
        checks::check_fractions(
            file,
            &[("rms_norm_eps", rms_norm_eps), ("attention_dropout", attention_dropout)],
        )?;
        checks::check_multiple(file, named_heads, ("num_key_value_heads", key_value_heads))?;
        checks::check_multiple(file, ("head_dim", head_dim), ("a rotary pair", 2))?;
        refuse_settings(file, &[("rope_interleaved", stored.rope_interleaved == Some(true))])?;

        // A family that fixes its biases pays no heed to these settings, in `transformers` too.
        let attention_bias =
            matches!(family, Family::Llama | Family::Qwen3) && stored.attention_bias == Some(true);
        let hidden_act = stored.hidden_act.clone().unwrap_or("silu".into());
        Ok(Self {
            family,
            vocab_size,
            hidden_size,
            intermediate_size,
            num_attention_heads: heads,
            num_key_value_heads: key_value_heads,
            head_dim,
            activation: checks::activation(file, "hidden_act", &hidden_act)?,
            hidden_act,
            initializer_range: stored.initializer_range.unwrap_or(0.02),
            rms_norm_eps,
            // PyTorch counts a negative index from the end.
            pad_token_id: stored
                .pad_token_id
                .map(|id| if id < 0 { id + vocab_size as i64 } else { id }),
            tie_word_embeddings: stored.tie_word_embeddings.unwrap_or(false),
            qkv_bias: attention_bias || family == Family::Qwen2,
            output_bias: attention_bias,
            mlp_bias: family == Family::Llama && stored.mlp_bias == Some(true),
            qk_norm: family == Family::Qwen3,
            attention_dropout,
            windows: stored.windows(file, family)?,
            rope: RopeSettings::parse(file, head_dim, context)?,
        })
    }
}

impl Stored {
    fn windows(&self, file: &SmallFile, family: Family) -> Result<Vec<Option<usize>>> {
        let layers = self.num_hidden_layers.unwrap_or(32);
        checks::check_layers(file, ("num_hidden_layers", layers))?;
        let (slides, first_sliding) = match family {
            Family::Llama => (false, 0),
            Family::Mistral => (true, 0),
            Family::Qwen2 | Family::Qwen3 => {
                (self.use_sliding_window == Some(true), self.max_window_layers.unwrap_or(28))
            }
        };
        let window = self.sliding_window.unwrap_or(Some(4096)).filter(|_| slides);
        checks::check_sizes(file, &[("sliding_window", window.unwrap_or(1))])?;
        let Some(types) = &self.layer_types else {
            return Ok((0..layers)
                .map(|layer| window.filter(|_| layer >= first_sliding))
                .collect());
        };
        if types.len() != layers {
            let problem =
                format_args!("layer_types has {} entries for {layers} layers", types.len());
            return Err(invalid(&file.path, problem));
        }
        let of_type = |name: &String| match name.as_str() {
            "full_attention" => Ok(None),
            "sliding_attention" => Ok(window),
            other => Err(lacking(file, &format!("layer_types: {other}"))),
        };
        types.iter().map(of_type).collect()
    }
}

impl Architecture for LlamaConfig {
    fn kind(&self) -> ModelKind {
        ModelKind::CausalLm
    }

    fn sizes(&self) -> Sizes {
        Sizes {
            vocabulary: self.vocab_size,
            context: self.rope.context(),
            width: self.hidden_size,
            layers: self.windows.len(),
            key_value_heads: self.num_key_value_heads,
            head_size: self.head_dim,
            image: None,
        }
    }

    fn storage(&self) -> Storage {
        Storage {
            class: match self.family {
                Family::Llama => "LlamaForCausalLM",
                Family::Mistral => "MistralForCausalLM",
                Family::Qwen2 => "Qwen2ForCausalLM",
                Family::Qwen3 => "Qwen3ForCausalLM",
            },
            prefix: "model.",
            ignored: &["rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached"],
            tables: Some(["model.embed_tokens", "lm_head"]),
            is_tied: self.tie_word_embeddings,
            lora_targets: &[
                "q_proj",
                "k_proj",
                "v_proj",
                "o_proj",
                "gate_proj",
                "up_proj",
                "down_proj",
            ],
            ..Storage::default()
        }
    }

    fn describe(&self) -> Value {
        serde_json::json!(self)
    }

    fn parameter_estimate(&self) -> f64 {
        let attention = 2 * (self.num_attention_heads + self.num_key_value_heads) * self.head_dim;
        let blocks = self.windows.len() * (attention + 3 * self.intermediate_size);
        let tables = self.vocab_size * if self.tie_word_embeddings { 1 } else { 2 };
        (blocks + tables) as f64 * self.hidden_size as f64
    }

    fn defining_shapes(&self) -> Vec<(String, Vec<usize>)> {
        let (width, last) = (self.hidden_size, self.windows.len() - 1);
        let in_last =
            |name, rows| (format!("model.layers.{last}.{name}.weight"), vec![rows, width]);
        vec![
            ("model.embed_tokens.weight".to_owned(), vec![self.vocab_size, width]),
            in_last("self_attn.q_proj", self.num_attention_heads * self.head_dim),
            in_last("mlp.up_proj", self.intermediate_size),
        ]
    }

    fn initial_spread(&self, _: &str) -> f64 {
        self.initializer_range
    }

    fn build(&self, layers: &Layers<'_>) -> Result<Network> {
        Ok(Network::Decoder(Box::new(Llama::new(self, layers)?)))
    }
}
