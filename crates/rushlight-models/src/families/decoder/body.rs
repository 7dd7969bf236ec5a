//! The body of a decoder whose blocks all turn by the same angles.

use rushlight::Tensor;
use rushlight::nn::{Module, Visitor};

use super::Body;
use crate::layers::{Angles, RmsNorm, Rope};
use crate::{Pass, Tokens};

pub(in crate::families) trait RotaryBlock: Module + Send + Sync {
    /// What the family's files call the norm after the last block.
    const LAST_NORM: &'static str = "norm";

    fn forward(&self, x: &Tensor, tokens: &Tokens, angles: &Angles, pass: &mut Pass<'_>) -> Tensor;
}

pub(in crate::families) struct RotaryBody<B> {
    pub layers: Vec<B>,
    pub norm: RmsNorm,
    pub rope: Rope,
}

impl<B: RotaryBlock> Module for RotaryBody<B> {
    fn visit<'a>(&'a self, visitor: &mut Visitor<'a>) {
        visitor.field("layers", &self.layers);
        visitor.field(B::LAST_NORM, &self.norm);
    }
}

impl<B: RotaryBlock> Body for RotaryBody<B> {
    fn states(&self, mut x: Tensor, tokens: &Tokens, pass: &mut Pass<'_>) -> Tensor {
        let angles = self.rope.angles(tokens);
        for block in &self.layers {
            x = pass.block(|pass| block.forward(&x, tokens, &angles, pass));
        }
        self.norm.forward(&tokens.scored(&x))
    }
}
