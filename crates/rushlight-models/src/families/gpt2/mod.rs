//! GPT-2's settings, and how its weights are stored.

mod network;

use std::sync::Arc;

use rushlight::Result;
use rushlight::nn::Activation;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use self::network::Gpt2;
use crate::checks;
use crate::layers::Layers;
use crate::small_file::SmallFile;
use crate::{Architecture, GgufLayout, Network, Sizes, WeightMap};

/// Fields have the names and defaults of `config.json`.
#[derive(Deserialize, Serialize)]
#[serde(default)]
struct Gpt2Config {
    vocab_size: usize,
    #[serde(alias = "max_position_embeddings")]
    n_positions: usize,
    #[serde(alias = "hidden_size")]
    n_embd: usize,
    #[serde(alias = "num_hidden_layers")]
    n_layer: usize,
    #[serde(alias = "num_attention_heads")]
    n_head: usize,
    n_inner: Option<usize>,
    activation_function: String,
    resid_pdrop: f64,
    embd_pdrop: f64,
    attn_pdrop: f64,
    layer_norm_epsilon: f64,
    initializer_range: f64,
    scale_attn_weights: bool,
    scale_attn_by_inverse_layer_idx: bool,
    tie_word_embeddings: bool,
    #[serde(skip)]
    activation: Activation,
}

impl Default for Gpt2Config {
    fn default() -> Self {
        Self {
            vocab_size: 50257,
            n_positions: 1024,
            n_embd: 768,
            n_layer: 12,
            n_head: 12,
            n_inner: None,
            activation_function: "gelu_new".to_owned(),
            resid_pdrop: 0.1,
            embd_pdrop: 0.1,
            attn_pdrop: 0.1,
            layer_norm_epsilon: 1e-5,
            initializer_range: 0.02,
            scale_attn_weights: true,
            scale_attn_by_inverse_layer_idx: false,
            tie_word_embeddings: true,
            activation: Activation::GeluTanh,
        }
    }
}

pub(super) fn parse(file: &SmallFile) -> Result<Arc<dyn Architecture>> {
    Ok(Arc::new(Gpt2Config::checked(file)?))
}

impl Gpt2Config {
    fn checked(file: &SmallFile) -> Result<Self> {
        let mut config: Self = file.json()?;
        config.activation =
            checks::activation(file, "activation_function", &config.activation_function)?;
        let (width, heads) = (("n_embd", config.n_embd), ("n_head", config.n_head));
        checks::check_layers(file, ("n_layer", config.n_layer))?;
        checks::check_sizes(
            file,
            &[
                ("vocab_size", config.vocab_size),
                ("n_positions", config.n_positions),
                width,
                ("n_inner", config.n_inner.unwrap_or(1)),
                heads,
            ],
        )?;
        checks::check_fractions(
            file,
            &[
                ("resid_pdrop", config.resid_pdrop),
                ("embd_pdrop", config.embd_pdrop),
                ("attn_pdrop", config.attn_pdrop),
                ("layer_norm_epsilon", config.layer_norm_epsilon),
            ],
        )?;
        checks::check_multiple(file, width, heads)?;
        Ok(config)
    }

    fn inner_width(&self) -> usize {
        self.n_inner.unwrap_or(4 * self.n_embd)
    }

    fn attention_scale(&self, layer: usize) -> f64 {
        let mut scale = 1.0;
        if self.scale_attn_weights {
            scale /= ((self.n_embd / self.n_head) as f64).sqrt();
        }
        if self.scale_attn_by_inverse_layer_idx {
            scale /= (layer + 1) as f64;
        }
        scale
    }
}

impl Architecture for Gpt2Config {
    fn sizes(&self) -> Sizes {
        Sizes {
            vocabulary: self.vocab_size,
            context: self.n_positions,
            width: self.n_embd,
            layers: self.n_layer,
            image: None,
        }
    }

    fn cache_widths(&self) -> Vec<usize> {
        vec![2 * self.n_embd; self.n_layer]
    }

    fn gguf(&self) -> Result<GgufLayout, String> {
        if self.activation != Activation::GeluTanh {
            return Err(format!("the activation {} in this family", self.activation_function));
        }
        if !self.scale_attn_weights || self.scale_attn_by_inverse_layer_idx {
            return Err("another scale_attn_weights or scale_attn_by_inverse_layer_idx".into());
        }
        let mut layout = GgufLayout {
            architecture: "gpt2",
            context: self.n_positions,
            takes_biases: true,
            ..GgufLayout::default()
        };
        layout.set("feed_forward_length", self.inner_width());
        layout.set("attention.head_count", self.n_head);
        layout.set("attention.layer_norm_epsilon", self.layer_norm_epsilon);
        Ok(layout)
    }

    fn weight_map(&self) -> WeightMap {
        WeightMap {
            class: "GPT2LMHeadModel",
            prefix: "transformer.",
            transposed: &[".c_attn.weight", ".c_proj.weight", ".c_fc.weight"],
            ignored: &[".attn.bias", ".attn.masked_bias"],
            tables: Some(["transformer.wte", "lm_head"]),
            is_tied: self.tie_word_embeddings,
            lora_targets: &["c_attn", "c_proj", "c_fc"],
            ..WeightMap::default()
        }
    }

    fn describe(&self) -> Value {
        serde_json::json!(self)
    }

    fn parameter_estimate(&self) -> f64 {
        let blocks = self.n_layer * (4 * self.n_embd + 2 * self.inner_width());
        let tables = self.vocab_size * if self.tie_word_embeddings { 1 } else { 2 };
        (blocks + tables + self.n_positions) as f64 * self.n_embd as f64
    }

    fn defining_shapes(&self) -> Vec<(String, Vec<usize>)> {
        let (width, last) = (self.n_embd, self.n_layer - 1);
        vec![
            ("transformer.wte.weight".to_owned(), vec![self.vocab_size, width]),
            ("transformer.wpe.weight".to_owned(), vec![self.n_positions, width]),
            (format!("transformer.h.{last}.attn.c_proj.weight"), vec![width, width]),
            (format!("transformer.h.{last}.mlp.c_fc.weight"), vec![width, self.inner_width()]),
        ]
    }

    fn initial_spread(&self, name: &str) -> f64 {
        // Each block adds to the residual stream twice; this keeps its variance apart from depth.
        let additions = if name.ends_with(".c_proj.weight") { 2 * self.n_layer } else { 1 };
        self.initializer_range / (additions as f64).sqrt()
    }

    fn build(&self, layers: &Layers<'_>) -> Result<Network> {
        Ok(Network::Tokens(Box::new(Gpt2::new(self, layers)?)))
    }
}
