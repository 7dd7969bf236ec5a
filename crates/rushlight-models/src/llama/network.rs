//! Llama's layers. Fields are named as in Hugging Face files, since they name the parameters.

use rushlight::nn::{Activation, Embedding, Linear, Mode, Module, RmsNorm};
use rushlight::{AttentionOptions, Result, Tensor};

use super::config::LlamaConfig;
use super::rope::{Angles, Rope};
use crate::architecture::Decoder;
use crate::kv_cache::{CacheView, attend_causally};
use crate::layers::{Layers, Recompute};
use crate::token_table::{Tables, TokenTable};

#[derive(Module)]
pub(super) struct Llama {
    model: Stack,
    /// Absent when the head is tied to the token embedding.
    lm_head: Option<TokenTable<Linear>>,
    padding: Option<i64>,
    #[module(skip)]
    rope: Rope,
    #[module(skip)]
    recompute: Recompute,
}

#[derive(Module)]
struct Stack {
    embed_tokens: TokenTable<Embedding>,
    layers: Vec<Block>,
    norm: RmsNorm,
}

#[derive(Module)]
struct Block {
    input_layernorm: RmsNorm,
    self_attn: Attention,
    post_attention_layernorm: RmsNorm,
    mlp: Mlp,
}

#[derive(Module)]
struct Attention {
    q_proj: Linear,
    k_proj: Linear,
    v_proj: Linear,
    o_proj: Linear,
    q_norm: Option<RmsNorm>,
    k_norm: Option<RmsNorm>,
    mode: Mode,
    layer: usize,
    head_size: usize,
    window: Option<usize>,
    dropout: f64,
}

#[derive(Module)]
struct Mlp {
    gate_proj: Linear,
    up_proj: Linear,
    down_proj: Linear,
    #[module(skip)]
    activation: Activation,
}

impl Llama {
    pub fn new(config: &LlamaConfig, layers: &Layers<'_>) -> Result<Self> {
        let (width, inner, head_size) =
            (config.hidden_size, config.intermediate_size, config.head_dim);
        let queries = config.num_attention_heads * head_size;
        let keys = config.num_key_value_heads * head_size;
        let norm = |width| layers.rms_norm(width, config.rms_norm_eps);
        let head_norm = || config.qk_norm.then(|| norm(head_size)).transpose();
        let block = |(layer, &window)| {
            Ok(Block {
                input_layernorm: norm(width)?,
                self_attn: Attention {
                    q_proj: layers.linear(width, queries, config.qkv_bias)?,
                    k_proj: layers.linear(width, keys, config.qkv_bias)?,
                    v_proj: layers.linear(width, keys, config.qkv_bias)?,
                    o_proj: layers.linear(queries, width, config.output_bias)?,
                    q_norm: head_norm()?,
                    k_norm: head_norm()?,
                    mode: Mode::default(),
                    layer,
                    head_size,
                    window,
                    dropout: layers.dropout_rate(config.attention_dropout),
                },
                post_attention_layernorm: norm(width)?,
                mlp: Mlp {
                    gate_proj: layers.linear(width, inner, config.mlp_bias)?,
                    up_proj: layers.linear(width, inner, config.mlp_bias)?,
                    down_proj: layers.linear(inner, width, config.mlp_bias)?,
                    activation: config.activation,
                },
            })
        };
        let head = || layers.linear(width, config.vocab_size, false).map(TokenTable::from);

        Ok(Self {
            model: Stack {
                embed_tokens: layers.embedding(config.vocab_size, width)?.into(),
                layers: config.windows.iter().enumerate().map(block).collect::<Result<_>>()?,
                norm: norm(width)?,
            },
            lm_head: (!config.tie_word_embeddings).then(head).transpose()?,
            padding: config.pad_token_id,
            rope: Rope::new(config.rope.clone()),
            recompute: layers.recompute,
        })
    }
}

impl Decoder for Llama {
    fn states(&self, ids: &Tensor, cache: Option<&CacheView<'_>>) -> Tensor {
        let Stack { embed_tokens, layers, norm } = &self.model;
        let angles = self.rope.angles(cache.map_or(0, CacheView::start), ids.size(1), ids.device());
        let mut x = embed_tokens.embed(ids, self.padding);
        for block in layers {
            x = self.recompute.block(|| block.forward(&x, &angles, cache));
        }
        norm.forward(&x)
    }

    fn tables(&self) -> Tables<'_> {
        Tables { embedding: &self.model.embed_tokens, head: self.lm_head.as_ref() }
    }
}

impl Block {
    /// Under autocast the branches are bf16, and adding them to `x` promotes them to f32.
    fn forward(&self, x: &Tensor, angles: &Angles, cache: Option<&CacheView<'_>>) -> Tensor {
        let x = x + self.self_attn.forward(&self.input_layernorm.forward(x), angles, cache);
        &x + self.mlp.forward(&self.post_attention_layernorm.forward(&x))
    }
}

impl Attention {
    fn forward(&self, x: &Tensor, angles: &Angles, cache: Option<&CacheView<'_>>) -> Tensor {
        let (batch, positions) = (x.size(0), x.size(1));
        let [query, key, value] = [&self.q_proj, &self.k_proj, &self.v_proj].map(|layer| {
            let all = layer.forward(x);
            all.reshape([batch, positions, all.size(2) / self.head_size, self.head_size])
        });
        let turn = |heads: Tensor, norm: &Option<RmsNorm>| {
            let normed = norm.as_ref().map(|norm| norm.forward(&heads));
            normed.unwrap_or(heads).rope(&angles.cos, &angles.sin)
        };
        let parts = [turn(query, &self.q_norm), turn(key, &self.k_norm), value];
        let parts = parts.map(|heads| heads.transpose(1, 2));
        let dropout = if self.mode.is_training() { self.dropout } else { 0.0 };
        let options = AttentionOptions::new().dropout(dropout);
        let mixed = attend_causally(&parts, options, self.window, cache, self.layer);
        self.o_proj.forward(&mixed.transpose(1, 2).flatten(2, 3))
    }
}

impl Mlp {
    fn forward(&self, x: &Tensor) -> Tensor {
        let (gate, up) = (self.gate_proj.forward(x), self.up_proj.forward(x));
        self.down_proj.forward(&(self.activation.forward(&gate) * up))
    }
}
