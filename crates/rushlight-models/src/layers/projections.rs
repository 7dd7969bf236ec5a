//! Several linear maps of one input, which files keep either apart or stacked in one layer.

use rushlight::nn::{Linear, Module, Visitor};
use rushlight::{Result, Tensor};

use super::Layers;

pub(super) struct Projections {
    layers: Vec<(&'static str, Linear)>,
    /// The outputs of each map.
    pub sizes: Vec<usize>,
}

impl Module for Projections {
    fn visit<'a>(&'a self, visitor: &mut Visitor<'a>) {
        self.layers.iter().for_each(|(name, layer)| visitor.field(name, layer));
    }
}

impl Projections {
    /// Each of `parts` has a name and its outputs. With a name for them `joined`, they are one layer.
    pub fn new(
        inputs: usize,
        parts: &[(&'static str, usize)],
        joined: Option<&'static str>,
        bias: bool,
        layers: &Layers<'_>,
    ) -> Result<Self> {
        let sizes = Vec::from_iter(parts.iter().map(|&(_, outputs)| outputs));
        let stored = joined.map_or(parts.to_vec(), |name| vec![(name, sizes.iter().sum())]);
        let layer = |(name, outputs)| Ok((name, layers.linear(inputs, outputs, bias)?));
        Ok(Self { layers: stored.into_iter().map(layer).collect::<Result<_>>()?, sizes })
    }

    pub fn forward<const N: usize>(&self, x: &Tensor) -> [Tensor; N] {
        let results = match &self.layers[..] {
            [(_, joined)] => joined.forward(x).split(&self.sizes, -1),
            apart => apart.iter().map(|(_, layer)| layer.forward(x)).collect(),
        };
        results.try_into().expect("there is one for each part")
    }
}
