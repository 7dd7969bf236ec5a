//! GPT-2's layers. Fields are named as in Hugging Face files, since they name the parameters.

use rushlight::nn::{Dropout, Embedding, LayerNorm, Linear, Mode, Module};
use rushlight::{AttentionOptions, Device, Result, Tensor};

use super::config::{Activation, Gpt2Config};
use crate::decoder::Decoder;
use crate::kv_cache::CacheView;

#[derive(Module)]
pub(super) struct Gpt2 {
    transformer: Transformer,
    /// Absent when the head is tied to the token embedding.
    lm_head: Option<Linear>,
}

#[derive(Module)]
struct Transformer {
    wte: Embedding,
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
    pub fn new(config: &Gpt2Config, dropout: Option<f64>, device: &Device) -> Result<Self> {
        let (width, inner) = (config.n_embd, config.inner_width());
        let rate = |configured| dropout.unwrap_or(configured);
        let norm =
            || -> Result<_> { Ok(LayerNorm::new(width, device)?.eps(config.layer_norm_epsilon)) };
        let block = |layer| {
            Ok(Block {
                ln_1: norm()?,
                attn: Attention {
                    c_attn: Linear::new(width, 3 * width, device)?,
                    c_proj: Linear::new(width, width, device)?,
                    mode: Mode::default(),
                    layer,
                    heads: config.n_head,
                    scale: config.attention_scale(layer),
                    dropout: rate(config.attn_pdrop),
                },
                ln_2: norm()?,
                mlp: Mlp {
                    c_fc: Linear::new(width, inner, device)?,
                    c_proj: Linear::new(inner, width, device)?,
                    activation: config.activation,
                },
                dropout: Dropout::new(rate(config.resid_pdrop)),
            })
        };
        let head = || Linear::without_bias(width, config.vocab_size, device);

        Ok(Self {
            transformer: Transformer {
                wte: Embedding::new(config.vocab_size, width, device)?,
                wpe: Embedding::new(config.n_positions, width, device)?,
                dropout: Dropout::new(rate(config.embd_pdrop)),
                h: (0..config.n_layer).map(block).collect::<Result<_>>()?,
                ln_f: norm()?,
            },
            lm_head: (!config.tie_word_embeddings).then(head).transpose()?,
        })
    }
}

impl Decoder for Gpt2 {
    fn states(&self, ids: &Tensor, cache: Option<&CacheView<'_>>) -> Tensor {
        let Transformer { wte, wpe, dropout, h, ln_f } = &self.transformer;
        let start = cache.map_or(0, CacheView::start);
        let positions = wpe.weight().tensor().narrow(0, start, ids.size(1));
        let embedded = dropout.forward(&(wte.forward(ids) + positions));
        ln_f.forward(&h.iter().fold(embedded, |x, block| block.forward(&x, cache)))
    }

    fn head(&self, states: &Tensor) -> Tensor {
        match &self.lm_head {
            Some(head) => head.forward(states),
            None => states.linear(&self.transformer.wte.weight().tensor(), None),
        }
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
        let [query, key, value] = [0, 1, 2].map(|part| {
            parts[part].reshape([batch, positions, self.heads, width / self.heads]).transpose(1, 2)
        });
        let dropout = if self.mode.is_training() { self.dropout } else { 0.0 };
        let options = AttentionOptions::new().scale(self.scale).dropout(dropout);
        let mixed = match cache {
            Some(cache) => cache.attend(self.layer, &query, &key, &value, options),
            None => query.attention(&key, &value, &options.causal(true)),
        };
        self.c_proj.forward(&mixed.transpose(1, 2).reshape([batch, positions, width]))
    }
}

impl Mlp {
    fn forward(&self, x: &Tensor) -> Tensor {
        let x = self.c_fc.forward(x);
        self.c_proj.forward(&match self.activation {
            Activation::GeluTanh => x.gelu_tanh(),
            Activation::Gelu => x.gelu(),
            Activation::Relu => x.relu(),
            Activation::Silu => &x * x.sigmoid(),
        })
    }
}
