//! The feed-forward layer of Llama and its relatives.

use rushlight::nn::{Activation, Linear, Module};
use rushlight::{Result, Tensor};

use super::Layers;

/// `down(activation(gate(x)) · up(x))`.
#[derive(Module)]
pub struct GatedMlp {
    gate_proj: Linear,
    up_proj: Linear,
    down_proj: Linear,
    #[module(skip)]
    activation: Activation,
}

impl GatedMlp {
    /// A layer from `width` to `inner` and back, whose parameters have the names of Llama's.
    pub fn new(
        width: usize,
        inner: usize,
        bias: bool,
        activation: Activation,
        layers: &Layers<'_>,
    ) -> Result<Self> {
        Ok(Self {
            gate_proj: layers.linear(width, inner, bias)?,
            up_proj: layers.linear(width, inner, bias)?,
            down_proj: layers.linear(inner, width, bias)?,
            activation,
        })
    }

    /// The width of the states within it.
    pub fn inner(&self) -> usize {
        self.up_proj.weight().shape()[0]
    }

    /// Maps `[.., width]` to the same.
    pub fn forward(&self, x: &Tensor) -> Tensor {
        let (gate, up) = (self.gate_proj.forward(x), self.up_proj.forward(x));
        self.down_proj.forward(&(self.activation.forward(&gate) * up))
    }
}
