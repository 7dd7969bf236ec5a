//! Qwen3.5's linear attention: the gated delta rule behind a short convolution.

use rushlight::nn::{Activation, Linear, Module};
use rushlight::{DType, DeltaRule, Parameter, Result, Tensor};
use serde::Serialize;

use super::attending::in_heads;
use super::{Layers, RmsNorm, ShortConv};
use crate::{Pass, Tokens};

/// What is added to the squared length of a query or a key.
const LENGTH_EPS: f64 = 1e-6;

/// The shape of a [`DeltaNet`].
#[derive(Clone, Copy, Debug, Serialize)]
pub struct DeltaNetSettings {
    /// The heads of the queries and keys.
    pub key_heads: usize,
    /// The size of each.
    pub key_size: usize,
    /// The heads of the values, which are a multiple of those.
    pub heads: usize,
    /// The size of each.
    pub value_size: usize,
    /// The tokens that the convolution spans. At least 2.
    pub taps: usize,
}

impl DeltaNetSettings {
    /// The widths of the queries, the keys and the values.
    pub(crate) fn widths(&self) -> [usize; 3] {
        let keys = self.key_heads * self.key_size;
        [keys, keys, self.heads * self.value_size]
    }

    pub(crate) fn channels(&self) -> usize {
        self.widths().iter().sum()
    }

    /// Its [`state_sizes`](crate::Architecture::state_sizes).
    pub fn state_sizes(&self) -> [usize; 2] {
        [(self.taps - 1) * self.channels(), self.heads * self.key_size * self.value_size]
    }
}

/// A layer whose time and memory for each token do not grow with the text.
#[derive(Module)]
pub struct DeltaNet {
    dt_bias: Parameter,
    #[module(rename = "A_log")]
    log_rates: Parameter,
    conv1d: ShortConv,
    norm: RmsNorm,
    out_proj: Linear,
    in_proj_qkv: Linear,
    in_proj_z: Linear,
    in_proj_b: Linear,
    in_proj_a: Linear,
    #[module(skip)]
    activation: Activation,
    #[module(skip)]
    settings: DeltaNetSettings,
}

impl DeltaNet {
    /// One for states of this `width`, with the `activation` after its convolution and the `eps` of its norm.
    pub fn new(
        width: usize,
        activation: Activation,
        eps: f64,
        settings: DeltaNetSettings,
        layers: &Layers<'_>,
    ) -> Result<Self> {
        let DeltaNetSettings { heads, value_size, taps, .. } = settings;
        let channels = settings.channels();
        let rates =
            (Tensor::arange(heads, layers.device).to(DType::F32) + 0.5) * (16.0 / heads as f64);
        Ok(Self {
            dt_bias: Parameter::new(&rates.ones_like())?,
            log_rates: Parameter::new(&rates.log())?,
            conv1d: ShortConv::new(channels, taps, false, layers)?,
            norm: layers.rms_norm(value_size, eps)?,
            out_proj: layers.linear(heads * value_size, width, false)?,
            in_proj_qkv: layers.linear(width, channels, false)?,
            in_proj_z: layers.linear(width, heads * value_size, false)?,
            in_proj_b: layers.linear(width, heads, false)?,
            in_proj_a: layers.linear(width, heads, false)?,
            activation,
            settings,
        })
    }

    /// Maps `[count, width]` to the same.
    pub fn forward(&self, x: &Tensor, tokens: &Tokens, pass: &mut Pass<'_>) -> Tensor {
        let (DeltaNetSettings { key_size, value_size, .. }, x) = (self.settings, x.autocast());
        let mixed = self
            .conv1d
            .forward_with_state(&self.in_proj_qkv.forward(&x), tokens, pass)
            .to(x.dtype());
        let parts = mixed.split(&self.settings.widths(), 1);
        let active = |part: usize, size| {
            self.activation.forward(&in_heads(&parts[part], size).to(DType::F32))
        };
        // An RMS norm gives a length of √size.
        let normed = |part| active(part, key_size).rms_norm(None, LENGTH_EPS / key_size as f64);
        let wide = |parameter: &Parameter| parameter.tensor().to(DType::F32);
        let steps = (self.in_proj_a.forward(&x).to(DType::F32) + wide(&self.dt_bias)).softplus();
        let rule = DeltaRule {
            queries: normed(0) / key_size as f64,
            keys: normed(1) / (key_size as f64).sqrt(),
            values: active(2, value_size).to(x.dtype()),
            log_decays: -wide(&self.log_rates).exp() * steps,
            log_strengths: self.in_proj_b.forward(&x).to(DType::F32).log_sigmoid(),
        };
        let gate = in_heads(&self.in_proj_z.forward(&x), value_size).to(DType::F32).silu();
        self.out_proj.forward(
            &(self.norm.forward_wide(&pass.delta_rule(tokens, &rule)) * gate).flatten(1, 2),
        )
    }
}
