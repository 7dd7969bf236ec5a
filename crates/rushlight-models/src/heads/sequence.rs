//! The head that gives a whole row a label.

use rushlight::Tensor;
use rushlight::nn::{Activation, Dropout, Linear};

/// A hidden layer and an output, as BERT and its relatives have them.
pub struct SequenceHead {
    pub(crate) pooler: Linear,
    pub(crate) output: Linear,
    pub(crate) dropout: Dropout,
    pub(crate) drops_input: bool,
    pub(crate) activation: Activation,
}

impl SequenceHead {
    /// Maps states `[rows, width]` to `[rows, labels]`.
    pub fn logits(&self, states: &Tensor) -> Tensor {
        let x = if self.drops_input { &self.dropout.forward(states) } else { states };
        let pooled = self.activation.forward(&self.pooler.forward(x));
        self.output.forward(&self.dropout.forward(&pooled))
    }
}
