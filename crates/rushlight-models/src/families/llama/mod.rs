//! Llama, whose settings and network its relatives share.

mod network;

use std::sync::Arc;

use rushlight::Result;
use rushlight::nn::Activation;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;

use self::network::Llama;
use crate::config::checks::{self, lacking, refuse_settings};
use crate::errors::invalid;
use crate::files::SmallFile;
use crate::layers::{Layers, RopeSettings};
use crate::{Architecture, Network, Sizes, WeightMap};

/// What a family's config means where it is silent.
pub(super) struct Defaults {
    pub class: &'static str,
    pub vocab_size: usize,
    pub intermediate_size: usize,
    pub num_key_value_heads: Option<usize>,
    pub head_dim: Option<usize>,
    pub max_position_embeddings: usize,
}

const DEFAULTS: Defaults = Defaults {
    class: "LlamaForCausalLM",
    vocab_size: 32_000,
    intermediate_size: 11_008,
    num_key_value_heads: None,
    head_dim: None,
    max_position_embeddings: 2048,
};

pub(super) fn parse(file: &SmallFile) -> Result<Arc<dyn Architecture>> {
    let stored: Stored = file.json()?;
    let mut config = stored.checked(file, DEFAULTS, None)?;
    config.qkv_bias = stored.attention_bias == Some(true);
    config.output_bias = config.qkv_bias;
    config.mlp_bias = stored.mlp_bias == Some(true);
    Ok(Arc::new(config))
}

/// `config.json`. An absent setting takes its family's default, which a null need not mean.
#[derive(Deserialize)]
pub(super) struct Stored {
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
    pub attention_bias: Option<bool>,
    mlp_bias: Option<bool>,
    attention_dropout: Option<f64>,
    #[serde(default, deserialize_with = "nullable")]
    sliding_window: Option<Option<usize>>,
    pub use_sliding_window: Option<bool>,
    pub max_window_layers: Option<usize>,
    layer_types: Option<Vec<String>>,
    rope_interleaved: Option<bool>,
}

fn nullable<'de, D: Deserializer<'de>>(source: D) -> Result<Option<Option<usize>>, D::Error> {
    Option::deserialize(source).map(Some)
}

#[derive(Serialize)]
pub(super) struct LlamaConfig {
    #[serde(skip)]
    class: &'static str,
    vocab_size: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_attention_heads: usize,
    num_key_value_heads: usize,
    head_dim: usize,
    hidden_act: String,
    #[serde(skip)]
    activation: Activation,
    initializer_range: f64,
    rms_norm_eps: f64,
    pad_token_id: Option<i64>,
    tie_word_embeddings: bool,
    pub qkv_bias: bool,
    pub output_bias: bool,
    mlp_bias: bool,
    pub qk_norm: bool,
    attention_dropout: f64,
    /// The sliding window of each layer.
    windows: Vec<Option<usize>>,
    rope: RopeSettings,
}

impl Stored {
    /// The settings of a model without biases or norms on its heads, whose layers have a window from
    /// `first_sliding` on. A family that fixes such things pays no heed to their settings, in
    /// `transformers` too.
    pub fn checked(
        &self,
        file: &SmallFile,
        defaults: Defaults,
        first_sliding: Option<usize>,
    ) -> Result<LlamaConfig> {
        let vocab_size = self.vocab_size.unwrap_or(defaults.vocab_size);
        let hidden_size = self.hidden_size.unwrap_or(4096);
        let intermediate_size = self.intermediate_size.unwrap_or(defaults.intermediate_size);
        let heads = self.num_attention_heads.unwrap_or(32);
        let key_value_heads =
            self.num_key_value_heads.unwrap_or(defaults.num_key_value_heads).unwrap_or(heads);
        let context = self.max_position_embeddings.unwrap_or(defaults.max_position_embeddings);
        let head_dim = self.head_dim.or(defaults.head_dim).unwrap_or(hidden_size / heads.max(1));
        let rms_norm_eps = self.rms_norm_eps.unwrap_or(1e-6);
        let attention_dropout = self.attention_dropout.unwrap_or(0.0);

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
        refuse_settings(file, &[("rope_interleaved", self.rope_interleaved == Some(true))])?;

        let hidden_act = self.hidden_act.clone().unwrap_or("silu".into());
        Ok(LlamaConfig {
            class: defaults.class,
            vocab_size,
            hidden_size,
            intermediate_size,
            num_attention_heads: heads,
            num_key_value_heads: key_value_heads,
            head_dim,
            activation: checks::activation(file, "hidden_act", &hidden_act)?,
            hidden_act,
            initializer_range: self.initializer_range.unwrap_or(0.02),
            rms_norm_eps,
            // PyTorch counts a negative index from the end.
            pad_token_id: self
                .pad_token_id
                .map(|id| if id < 0 { id + vocab_size as i64 } else { id }),
            tie_word_embeddings: self.tie_word_embeddings.unwrap_or(false),
            qkv_bias: false,
            output_bias: false,
            mlp_bias: false,
            qk_norm: false,
            attention_dropout,
            windows: self.windows(file, first_sliding)?,
            rope: RopeSettings::parse(file, head_dim, context)?,
        })
    }

    fn windows(
        &self,
        file: &SmallFile,
        first_sliding: Option<usize>,
    ) -> Result<Vec<Option<usize>>> {
        let layers = self.num_hidden_layers.unwrap_or(32);
        checks::check_layers(file, ("num_hidden_layers", layers))?;
        let window = self.sliding_window.unwrap_or(Some(4096)).filter(|_| first_sliding.is_some());
        checks::check_sizes(file, &[("sliding_window", window.unwrap_or(1))])?;
        let Some(types) = &self.layer_types else {
            return Ok((0..layers)
                .map(|layer| window.filter(|_| Some(layer) >= first_sliding))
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

    fn weight_map(&self) -> WeightMap {
        WeightMap {
            class: self.class,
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
            ..WeightMap::default()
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
        Ok(Network::Tokens(Box::new(Llama::new(self, layers)?)))
    }
}
