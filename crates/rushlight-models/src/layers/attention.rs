//! Attention over flat tokens, and the layer that Llama and its relatives share.

use rushlight::nn::{Linear, Mode, Module, RmsNorm};
use rushlight::{AttentionOptions, Result, Tensor};

use super::{Angles, Layers};
use crate::{Pass, Tokens};

/// Maps `[count, heads, head size]` to the `[batch, heads, positions, head size]` of an attention.
pub(crate) fn in_entries(heads: &Tensor, tokens: &Tokens) -> Tensor {
    let entries = tokens.entries();
    let shape = [entries, heads.size(0) / entries.max(1), heads.size(1), heads.size(2)];
    heads.reshape(shape).transpose(1, 2)
}

/// Attention in `heads` heads over queries, keys and values of `[entries, positions, width]`.
pub(crate) fn attend(parts: [Tensor; 3], heads: usize, options: &AttentionOptions) -> Tensor {
    let [query, key, value] =
        parts.map(|x| x.reshape([x.size(0), x.size(1), heads, x.size(2) / heads]).transpose(1, 2));
    query.attention(&key, &value, options).transpose(1, 2).flatten(2, 3)
}

/// The shape and the options of an [`Attention`].
#[derive(Clone, Copy, Debug, Default)]
pub struct AttentionSettings {
    /// The width of the states.
    pub width: usize,
    /// The heads of the queries.
    pub heads: usize,
    /// The heads of the keys and of the values, which divide those.
    pub key_value_heads: usize,
    /// The size of each head.
    pub head_size: usize,
    /// Whether the queries, keys and values have biases.
    pub qkv_bias: bool,
    /// Whether the output has one.
    pub output_bias: bool,
    /// The epsilon of an RMS norm on each head of the queries and keys, if they have one.
    pub head_norm: Option<f64>,
    /// The most tokens that a query sees.
    pub window: Option<usize>,
    /// The rate of dropout on the weights.
    pub dropout: f64,
}

/// Causal attention with grouped heads and rotary positions.
#[derive(Module)]
pub struct Attention {
    q_proj: Linear,
    k_proj: Linear,
    v_proj: Linear,
    o_proj: Linear,
    q_norm: Option<RmsNorm>,
    k_norm: Option<RmsNorm>,
    mode: Mode,
    head_size: usize,
    window: Option<usize>,
    dropout: f64,
}

impl Attention {
    /// A layer whose parameters have the names of Llama's.
    pub fn new(settings: AttentionSettings, layers: &Layers<'_>) -> Result<Self> {
        let AttentionSettings { width, head_size, qkv_bias, window, .. } = settings;
        let (queries, keys) = (settings.heads * head_size, settings.key_value_heads * head_size);
        let norm = || settings.head_norm.map(|eps| layers.rms_norm(head_size, eps)).transpose();
        Ok(Self {
            q_proj: layers.linear(width, queries, qkv_bias)?,
            k_proj: layers.linear(width, keys, qkv_bias)?,
            v_proj: layers.linear(width, keys, qkv_bias)?,
            o_proj: layers.linear(queries, width, settings.output_bias)?,
            q_norm: norm()?,
            k_norm: norm()?,
            mode: Mode::default(),
            head_size,
            window,
            dropout: layers.dropout_rate(settings.dropout),
        })
    }

    /// Maps `[count, width]` to the same.
    pub fn forward(
        &self,
        x: &Tensor,
        tokens: &Tokens,
        angles: &Angles,
        pass: &mut Pass<'_>,
    ) -> Tensor {
        let [query, key, value] = [&self.q_proj, &self.k_proj, &self.v_proj].map(|layer| {
            let all = layer.forward(x);
            all.reshape([all.size(0), all.size(1) / self.head_size, self.head_size])
        });
        let turn = |heads: Tensor, norm: &Option<RmsNorm>| match norm {
            Some(norm) => angles.turn(&norm.forward(&heads)),
            None => angles.turn(&heads),
        };
        let parts = [turn(query, &self.q_norm), turn(key, &self.k_norm), value];
        let dropout = if self.mode.is_training() { self.dropout } else { 0.0 };
        let options = AttentionOptions::new().dropout(dropout);
        self.o_proj.forward(&pass.attend_causally(tokens, parts, options, self.window))
    }
}
