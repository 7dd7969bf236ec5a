//! GPT-2's settings, and how its weights are stored.

use rushlight::{Device, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::network::Gpt2;
use crate::config::refuse_settings;
use crate::decoder::{Architecture, Decoder, Sizes, Storage};
use crate::errors::invalid;
use crate::files::SmallFile;

/// Far above any real model, and low enough that a product of two sizes cannot overflow.
const LARGEST_SIZE: usize = 1 << 24;
const MOST_LAYERS: usize = 1 << 12;

/// Fields have the names and defaults of `config.json`.
#[derive(Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct Gpt2Config {
    pub(super) vocab_size: usize,
    #[serde(alias = "max_position_embeddings")]
    pub(super) n_positions: usize,
    #[serde(alias = "hidden_size")]
    pub(super) n_embd: usize,
    #[serde(alias = "num_hidden_layers")]
    pub(super) n_layer: usize,
    #[serde(alias = "num_attention_heads")]
    pub(super) n_head: usize,
    n_inner: Option<usize>,
    activation_function: String,
    pub(super) resid_pdrop: f64,
    pub(super) embd_pdrop: f64,
    pub(super) attn_pdrop: f64,
    pub(super) layer_norm_epsilon: f64,
    initializer_range: f64,
    scale_attn_weights: bool,
    scale_attn_by_inverse_layer_idx: bool,
    pub(super) tie_word_embeddings: bool,
    add_cross_attention: bool,
    pruned_heads: Option<Map<String, Value>>,
    #[serde(skip)]
    pub(super) activation: Activation,
}

#[derive(Clone, Copy, Default)]
pub(super) enum Activation {
    #[default]
    GeluTanh,
    Gelu,
    Relu,
    Silu,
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
            add_cross_attention: false,
            pruned_heads: None,
            activation: Activation::default(),
        }
    }
}

impl Gpt2Config {
    pub fn parse(file: &SmallFile) -> Result<Self> {
        let mut config: Self = file.json()?;
        let activation = match config.activation_function.as_str() {
            "gelu_new" | "gelu_fast" | "gelu_pytorch_tanh" => Some(Activation::GeluTanh),
            "gelu" | "gelu_python" => Some(Activation::Gelu),
            "relu" => Some(Activation::Relu),
            "silu" | "swish" => Some(Activation::Silu),
            _ => None,
        };
        let pruned = config.pruned_heads.as_ref().is_some_and(|heads| !heads.is_empty());
        refuse_settings(
            file,
            &[
                (
                    &format!("activation_function: {}", config.activation_function),
                    activation.is_none(),
                ),
                ("add_cross_attention", config.add_cross_attention),
                ("pruned_heads", pruned),
            ],
        )?;
        config.activation = activation.unwrap_or_default();
        config.check_ranges().map_err(|problem| invalid(&file.path, problem))?;
        Ok(config)
    }

    fn check_ranges(&self) -> Result<(), String> {
        for (name, size, largest) in [
            ("vocab_size", self.vocab_size, LARGEST_SIZE),
            ("n_positions", self.n_positions, LARGEST_SIZE),
            ("n_embd", self.n_embd, LARGEST_SIZE),
            ("n_inner", self.n_inner.unwrap_or(1), LARGEST_SIZE),
            ("n_head", self.n_head, LARGEST_SIZE),
            ("n_layer", self.n_layer, MOST_LAYERS),
        ] {
            if !(1..=largest).contains(&size) {
                return Err(format!("{name} is {size}, but must be from 1 to {largest}"));
            }
        }
        for (name, value) in [
            ("resid_pdrop", self.resid_pdrop),
            ("embd_pdrop", self.embd_pdrop),
            ("attn_pdrop", self.attn_pdrop),
            ("layer_norm_epsilon", self.layer_norm_epsilon),
        ] {
            if !(0.0..1.0).contains(&value) {
                return Err(format!("{name} is {value}, but must be at least 0 and below 1"));
            }
        }
        if !self.n_embd.is_multiple_of(self.n_head) {
            let (width, heads) = (self.n_embd, self.n_head);
            return Err(format!("n_embd ({width}) must be a multiple of n_head ({heads})"));
        }
        Ok(())
    }

    pub(super) fn inner_width(&self) -> usize {
        self.n_inner.unwrap_or(4 * self.n_embd)
    }

    pub(super) fn attention_scale(&self, layer: usize) -> f64 {
        let mut scale = 1.0;
        if self.scale_attn_weights {
            scale /= (self.sizes().head_size as f64).sqrt();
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
            layers: self.n_layer,
            key_value_heads: self.n_head,
            head_size: self.n_embd / self.n_head,
        }
    }

    fn storage(&self) -> Storage {
        Storage {
            class: "GPT2LMHeadModel",
            prefix: "transformer.",
            transposed: &[".c_attn.weight", ".c_proj.weight", ".c_fc.weight"],
            ignored: &[".attn.bias", ".attn.masked_bias"],
            tied: if self.tie_word_embeddings {
                &[("transformer.wte.weight", "lm_head.weight")]
            } else {
                &[]
            },
        }
    }

    fn describe(&self) -> Value {
        serde_json::json!(self)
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

    fn build(&self, dropout: Option<f64>, device: &Device) -> Result<Box<dyn Decoder>> {
        Ok(Box::new(Gpt2::new(self, dropout, device)?))
    }
}
