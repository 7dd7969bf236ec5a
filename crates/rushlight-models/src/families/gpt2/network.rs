//! GPT-2's layers. Fields are named as in Hugging Face files, since they name the parameters.

use rushlight::nn::{Activation, Dropout, Embedding, LayerNorm, Linear, Mode, Module};
use rushlight::{AttentionOptions, DType, Result, Tensor};

use super::Gpt2Config;
use crate::heads::{Head, LanguageHead};
use crate::layers::{Layers, TokenTable};
use crate::{Backbone, Pass, Tokens};

#[derive(Module)]
pub(super) struct Gpt2 {
    transformer: Transformer,
    /// Absent when the head is tied to the token embedding.
    lm_head: Option<TokenTable<Linear>>,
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

        Ok(Self {
            transformer: Transformer {
                wte: layers.embedding(config.vocab_size, width)?.into(),
                wpe: layers.embedding(config.n_positions, width)?,
                dropout: layers.dropout(config.embd_pdrop),
                h: (0..config.n_layer).map(block).collect::<Result<_>>()?,
                ln_f: norm()?,
            },
            lm_head: layers.language_output(
                width,
                config.vocab_size,
                config.tie_word_embeddings,
            )?,
        })
    }
}

impl Backbone for Gpt2 {
    fn states(&self, tokens: &Tokens, pass: &mut Pass<'_>) -> Tensor {
        let Transformer { wte, wpe, dropout, h, ln_f } = &self.transformer;
        let positions = tokens.at_positions(&wpe.weight().tensor());
        let mut x = dropout.forward(&(wte.embed(&tokens.ids(), None) + positions.to(DType::F32)));
        for block in h {
            x = pass.block(|pass| block.forward(&x, tokens, pass));
        }
        ln_f.forward(&tokens.scored(&x))
    }

    fn head(&self) -> Head<'_> {
        let (embedding, output) = (&self.transformer.wte, self.lm_head.as_ref());
        Head::Language(LanguageHead::new(embedding, output))
    }
}

impl Block {
    /// Under autocast the branches are bf16, and adding them to `x` promotes them to f32.
    fn forward(&self, x: &Tensor, tokens: &Tokens, pass: &mut Pass<'_>) -> Tensor {
        let x = x + self.dropout.forward(&self.attn.forward(&self.ln_1.forward(x), tokens, pass));
        &x + self.dropout.forward(&self.mlp.forward(&self.ln_2.forward(&x)))
    }
}

impl Attention {
    fn forward(&self, x: &Tensor, tokens: &Tokens, pass: &mut Pass<'_>) -> Tensor {
        let parts = self.c_attn.forward(x).chunk(3, -1);
        let shape = [x.size(0), self.heads, x.size(1) / self.heads];
        let parts = [0, 1, 2].map(|part| parts[part].reshape(shape));
        let dropout = if self.mode.is_training() { self.dropout } else { 0.0 };
        let options = AttentionOptions::new().scale(self.scale).dropout(dropout);
        self.c_proj.forward(&pass.attend_causally(tokens, parts, options, None))
    }
}

impl Mlp {
    fn forward(&self, x: &Tensor) -> Tensor {
        self.c_proj.forward(&self.activation.forward(&self.c_fc.forward(x)))
    }
}
