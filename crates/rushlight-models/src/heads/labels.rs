//! The head that gives a row, or each of its tokens, a logit for each label.

use rushlight::Tensor;
use rushlight::nn::{Activation, Dropout, Linear};

use super::Pooling;
use crate::layers::Norm;

/// An output layer, with what a family puts before it.
pub struct LabelHead {
    /// What stands for a row. A head of tokens has no use for it.
    pub(crate) pooling: Pooling,
    pub(crate) hidden: Option<HiddenLayer>,
    pub(crate) dropout: Dropout,
    pub(crate) output: Linear,
}

pub(crate) struct HiddenLayer {
    pub drops_input: bool,
    pub dense: Linear,
    pub activation: Activation,
    pub norm: Option<Norm>,
}

impl LabelHead {
    /// Maps states `[count, width]` to `[count, labels]`.
    pub fn logits(&self, states: &Tensor) -> Tensor {
        let mut x = states.clone();
        if let Some(HiddenLayer { drops_input, dense, activation, norm }) = &self.hidden {
            if *drops_input {
                x = self.dropout.forward(&x);
            }
            x = activation.forward(&dense.forward(&x));
            if let Some(norm) = norm {
                x = norm.forward(&x);
            }
        }
        self.output.forward(&self.dropout.forward(&x))
    }
}
