//! The feed-forward layer of Llama and its relatives.

use rushlight::nn::{Activation, Linear, Module, Visitor};
use rushlight::{Result, Tensor};

use super::{Layers, Projections};

/// `down(activation(gate(x)) · up(x))`.
pub struct GatedMlp {
    gate_and_up: Projections,
    down: (&'static str, Linear),
    activation: Activation,
}

/// What the layers of a [`GatedMlp`] are called in files.
#[derive(Clone, Copy, Debug)]
pub struct MlpNames {
    /// Of `gate`, `up` and `down`.
    pub apart: [&'static str; 3],
    /// Of one layer that stands for the first two, if there is one.
    pub joined: Option<&'static str>,
}

impl MlpNames {
    /// Those of Llama.
    pub const USUAL: Self = Self { apart: ["gate_proj", "up_proj", "down_proj"], joined: None };
}

impl Module for GatedMlp {
    fn visit<'a>(&'a self, visitor: &mut Visitor<'a>) {
        self.gate_and_up.visit(visitor);
        visitor.field(self.down.0, &self.down.1);
    }
}

impl GatedMlp {
    /// A layer from `width` to `inner` and back.
    pub fn new(
        [width, inner]: [usize; 2],
        bias: bool,
        activation: Activation,
        MlpNames { apart: [gate, up, down], joined }: MlpNames,
        layers: &Layers<'_>,
    ) -> Result<Self> {
        Ok(Self {
            gate_and_up: Projections::new(
                width,
                &[(gate, inner), (up, inner)],
                joined,
                bias,
                layers,
            )?,
            down: (down, layers.linear(inner, width, bias)?),
            activation,
        })
    }

    /// The width of the states within it.
    pub fn inner(&self) -> usize {
        self.gate_and_up.sizes[0]
    }

    /// Maps `[.., width]` to the same.
    pub fn forward(&self, x: &Tensor) -> Tensor {
        let [gate, up] = self.gate_and_up.forward(x);
        self.down.1.forward(&(self.activation.forward(&gate) * up))
    }
}
