//! The second half of a block: one feed-forward layer, or a router with its experts.

use rushlight::nn::{Activation, Linear, Module, Visitor};
use rushlight::{DType, Result, Tensor};
use serde::Serialize;

use super::{ExpertSettings, Experts, GatedMlp, Layers, MlpNames, RmsNorm};
use crate::{Pass, Tokens};

#[derive(Clone, Copy, PartialEq, Serialize)]
pub(crate) struct MixtureSettings {
    #[serde(flatten)]
    pub experts: ExpertSettings,
    /// The inner width of an expert that all tokens take, through a gate.
    pub shared_inner: Option<usize>,
    /// What files call the whole, and the router in it.
    #[serde(skip)]
    pub names: [&'static str; 2],
}

pub(crate) enum FeedForward {
    Dense(GatedMlp),
    Sparse(Box<Mixture>),
}

pub(crate) struct Mixture {
    router: Linear,
    experts: Experts,
    shared: Option<(GatedMlp, Linear)>,
    names: [&'static str; 2],
}

impl Module for Mixture {
    fn visit<'a>(&'a self, visitor: &mut Visitor<'a>) {
        visitor.field(self.names[1], &self.router);
        visitor.field("experts", &self.experts);
        if let Some((expert, gate)) = &self.shared {
            visitor.field("shared_expert", expert);
            visitor.field("shared_expert_gate", gate);
        }
    }
}

impl Mixture {
    pub fn new(
        width: usize,
        activation: Activation,
        settings: MixtureSettings,
        layers: &Layers<'_>,
    ) -> Result<Self> {
        let MixtureSettings { experts, shared_inner, names } = settings;
        let shared = |inner| {
            let expert = GatedMlp::new([width, inner], false, activation, MlpNames::USUAL, layers)?;
            Result::Ok((expert, layers.linear(width, 1, false)?))
        };
        Ok(Self {
            router: layers.linear(width, experts.count, experts.bounded.is_some())?,
            experts: Experts::new(width, activation, experts, layers)?,
            shared: shared_inner.map(shared).transpose()?,
            names,
        })
    }

    fn forward(&self, x: &Tensor, tokens: &Tokens, pass: &mut Pass<'_>) -> Tensor {
        let x = x.autocast();
        let routing = self.experts.route(&self.router.forward(&x), tokens, pass);
        let routed = self.experts.forward(&x, &routing, pass);
        let Some((expert, gate)) = &self.shared else { return routed };
        let shared = |x: &Tensor| gate.forward(x).to(DType::F32).sigmoid() * expert.forward(x);
        routed + pass.by_tiles(&x, expert.inner(), shared)
    }
}

impl FeedForward {
    /// Lists it among the fields of its block.
    pub fn visit_as_field<'a>(&'a self, visitor: &mut Visitor<'a>) {
        match self {
            Self::Dense(mlp) => visitor.field("mlp", mlp),
            Self::Sparse(mixture) => visitor.field(mixture.names[0], &**mixture),
        }
    }

    /// What `join` makes of the states `x` and of this layer's result on their `norm`.
    pub fn forward(
        &self,
        x: &Tensor,
        norm: &RmsNorm,
        tokens: &Tokens,
        pass: &mut Pass<'_>,
        join: impl Fn(&Tensor, Tensor) -> Tensor,
    ) -> Tensor {
        match self {
            Self::Dense(mlp) => {
                pass.by_tiles(x, mlp.inner(), |x| join(x, mlp.forward(&norm.forward(x))))
            }
            Self::Sparse(mixture) => join(x, mixture.forward(&norm.forward(x), tokens, pass)),
        }
    }
}
