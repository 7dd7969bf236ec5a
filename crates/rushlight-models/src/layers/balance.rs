//! The loss that has a router use all its experts.

use rushlight::Tensor;

/// The sums over all layers and tokens from which it follows.
pub(crate) struct Balance {
    /// For each expert, how often it was chosen and how likely it was.
    pub chosen: Tensor,
    pub likely: Tensor,
    pub choices_of_token: usize,
    pub weight: f64,
}

impl Balance {
    /// The loss of the Switch Transformer, with its weight. It is least if all experts get as many tokens.
    pub fn loss(&self) -> Tensor {
        let experts = self.chosen.numel() as f64;
        let tokens = (self.chosen.sum() / self.choices_of_token as f64).maximum(1.0);
        (&self.chosen * &self.likely).sum() / tokens.square() * (experts * self.weight)
    }
}
