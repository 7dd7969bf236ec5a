//! GPT-2's layers. Fields are named as in Hugging Face files, since they name the parameters.

use rushlight::nn::{Activation, Dropout, Embedding, LayerNorm, Linear, Mode, Module};
use rushlight::{AttentionOptions, DType, Result, Tensor};

use super::config::Gpt2Config;
use crate::architecture::Decoder;
use crate::kv_cache::{CacheView, attend_causally};
use crate::layers::{Layers, Recompute};
use crate::token_table::{Tables, TokenTable};

#[derive(Module)]
pub(super) struct Gpt2 {
    transformer: Transformer,
    /// Absent when the head is tied to the token embedding.
    lm_head: Option<TokenTable<Linear>>,
    #[module(skip)]
    recompute: Recompute,
}

#[derive(Module)]
struct Transformer {
    wte: TokenTable<Embedding>,
    wpe: Embedding,
    dropout: Dropout,
    h: Vec<Block>,
    ln_f: LayerNorm,
}

#[derive(Module)]
struct Block {
    ln_1: LayerNorm,
    attn: Attention,
    ln_2: LayerNorm,
    mlp: Mlp,
    dropout: Dropout,
}

#[derive(Module)]
struct Attention {
    c_attn: Linear,
    c_proj: Linear,
    mode: Mode,
    layer: usize,
    heads: usize,
    scale: f64,
    dropout: f64,
}

#[derive(Module)]
struct Mlp {
    c_fc: Linear,
    c_proj: Linear,
    #[module(skip)]
    activation: Activation,
}

impl Gpt2 {
    pub fn new(config: &Gpt2Config, layers: &Layers<'_>) -> Result<Self> {
        let (width, inner) = (config.n_embd, config.inner_width());
        let norm = || layers.layer_norm(width, config.layer_norm_epsilon);
        let block = |layer| {
            Ok(Block {
                ln_1: norm()?,
                attn: Attention {
                    c_attn: layers.linear(width, 3 * width, true)?,
                    c_proj: layers.linear(width, width, true)?,
                    mode: Mode::default(),
                    layer,
                    heads: config.n_head,
                    scale: config.attention_scale(layer),
                    dropout: layers.dropout_rate(config.attn_pdrop),
                },
                ln_2: norm()?,
                mlp: Mlp {
                    c_fc: layers.linear(width, inner, true)?,
                    c_proj: layers.linear(inner, width, true)?,
                    activation: config.activation,
                },
                dropout: layers.dropout(config.resid_pdrop),
            })
        };
        let head = || layers.linear(width, config.vocab_size, false).map(TokenTable::from);

        Ok(Self {
            transformer: Transformer {
                wte: layers.embedding(config.vocab_size, width)?.into(),
                wpe: layers.embedding(config.n_positions, width)?,
                dropout: layers.dropout(config.embd_pdrop),
                h: (0..config.n_layer).map(block).collect::<Result<_>>()?,
                ln_f: norm()?,
            },
            lm_head: (!config.tie_word_embeddings).then(head).transpose()?,
            recompute: layers.recompute,
        })
    }
}

impl Decoder for Gpt2 {
    fn states(&self, ids: &Tensor, cache: Option<&CacheView<'_>>) -> Tensor {
        let Transformer { wte, wpe, dropout, h, ln_f } = &self.transformer;
        let start = cache.map_or(0, CacheView::start);
        let positions = wpe.weight().tensor().narrow(0, start, ids.size(1));
        let mut x = dropout.forward(&(wte.embed(ids, None) + positions.to(DType::F32)));
        for block in h {
            x = self.recompute.block(|| block.forward(&x, cache));
        }
        ln_f.forward(&x)
    }

    fn tables(&self) -> Tables<'_> {
        Tables { embedding: &self.transformer.wte, head: self.lm_head.as_ref() }
    }
}

impl Block {
    /// Under autocast the branches are bf16, and adding them to `x` promotes them to f32.
    fn forward(&self, x: &Tensor, cache: Option<&CacheView<'_>>) -> Tensor {
        let x = x + self.dropout.forward(&self.attn.forward(&self.ln_1.forward(x), cache));
        &x + self.dropout.forward(&self.mlp.forward(&self.ln_2.forward(&x)))
    }
}

impl Attention {
    fn forward(&self, x: &Tensor, cache: Option<&CacheView<'_>>) -> Tensor {
        let (batch, positions, width) = (x.size(0), x.size(1), x.size(2));
        let parts = self.c_attn.forward(x).chunk(3, -1);
        let parts = [0, 1, 2].map(|part| {
            parts[part].reshape([batch, positions, self.heads, width / self.heads]).transpose(1, 2)
        });
        let dropout = if self.mode.is_training() { self.dropout } else { 0.0 };
        let options = AttentionOptions::new().scale(self.scale).dropout(dropout);
        let mixed = attend_causally(&parts, options, None, cache, self.layer);
        self.c_proj.forward(&mixed.transpose(1, 2).reshape([batch, positions, width]))
    }
}

impl Mlp {
    fn forward(&self, x: &Tensor) -> Tensor {
        self.c_proj.forward(&self.activation.forward(&self.c_fc.forward(x)))
    }
}
