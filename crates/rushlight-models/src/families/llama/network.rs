//! Llama's layers. Fields are named as in Hugging Face files, since they name the parameters.

use rushlight::nn::{Embedding, Linear, Module, RmsNorm};
use rushlight::{Result, Tensor};

use super::LlamaConfig;
use crate::heads::{Head, LanguageHead};
use crate::layers::{Angles, Attention, AttentionSettings, GatedMlp, Layers, Rope, TokenTable};
use crate::{Backbone, Pass, Tokens};

#[derive(Module)]
pub(super) struct Llama {
    model: Stack,
    /// Absent when the head is tied to the token embedding.
    lm_head: Option<TokenTable<Linear>>,
    padding: Option<i64>,
    #[module(skip)]
    rope: Rope,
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
    mlp: GatedMlp,
}

impl Llama {
    pub fn new(config: &LlamaConfig, layers: &Layers<'_>) -> Result<Self> {
        let (width, inner) = (config.hidden_size, config.intermediate_size);
        let attention = AttentionSettings {
            width,
            heads: config.num_attention_heads,
            key_value_heads: config.num_key_value_heads,
            head_size: config.head_dim,
            qkv_bias: config.qkv_bias,
            output_bias: config.output_bias,
            head_norm: config.qk_norm.then_some(config.rms_norm_eps),
            window: None,
            dropout: config.attention_dropout,
        };
        let norm = || layers.rms_norm(width, config.rms_norm_eps);
        let block = |&window| {
            Ok(Block {
                input_layernorm: norm()?,
                self_attn: Attention::new(AttentionSettings { window, ..attention }, layers)?,
                post_attention_layernorm: norm()?,
                mlp: GatedMlp::new(width, inner, config.mlp_bias, config.activation, layers)?,
            })
        };

        Ok(Self {
            model: Stack {
                embed_tokens: layers.embedding(config.vocab_size, width)?.into(),
                layers: config.windows.iter().map(block).collect::<Result<_>>()?,
                norm: norm()?,
            },
            lm_head: layers.language_output(
                width,
                config.vocab_size,
                config.tie_word_embeddings,
            )?,
            padding: config.pad_token_id,
            rope: Rope::scaled(config.rope.clone()),
        })
    }
}

impl Backbone for Llama {
    fn states(&self, tokens: &Tokens, pass: &mut Pass<'_>) -> Tensor {
        let Stack { embed_tokens, layers, norm } = &self.model;
        let angles = self.rope.angles(tokens);
        let mut x = embed_tokens.embed(&tokens.ids(), self.padding);
        for block in layers {
            x = pass.block(|pass| block.forward(&x, tokens, &angles, pass));
        }
        norm.forward(&tokens.scored(&x))
    }

    fn head(&self) -> Head<'_> {
        let (embedding, output) = (&self.model.embed_tokens, self.lm_head.as_ref());
        Head::Language(LanguageHead { embedding, output })
    }
}

impl Block {
    /// Under autocast the branches are bf16, and adding them to `x` promotes them to f32.
    fn forward(&self, x: &Tensor, tokens: &Tokens, angles: &Angles, pass: &mut Pass<'_>) -> Tensor {
        let x = x + self.self_attn.forward(&self.input_layernorm.forward(x), tokens, angles, pass);
        let fed = |x: &Tensor| x + self.mlp.forward(&self.post_attention_layernorm.forward(x));
        pass.by_tiles(&x, self.mlp.inner(), fed)
    }
}
