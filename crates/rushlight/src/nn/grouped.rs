//! The fully connected layers of a mixture of experts.

use super::{Linear, Module};
use crate::autograd::Region;
use crate::error::invalid;
use crate::{Groups, Parameter, Result, Tensor};

/// A [`Linear`] without a bias for each of several [`Groups`]. [`Lora`](super::Lora) gives each a pair
/// of factors of its own, and the weight may be [packed](Parameter::pack).
#[derive(Clone, Debug, Module)]
pub struct GroupedLinear(Linear);

impl GroupedLinear {
    /// A layer over a given weight `[groups, outputs, inputs]`.
    pub fn from_parameter(weight: Parameter) -> Result<GroupedLinear> {
        match weight.shape()[..] {
            [_, _, _] => Ok(GroupedLinear(Linear::of(weight, None))),
            ref shape => Err(invalid(format!(
                "a grouped layer needs a weight [groups, outputs, inputs], not {shape:?}"
            ))),
        }
    }

    /// Maps `[rows, inputs]` to `[rows, outputs]`.
    #[track_caller]
    pub fn forward(&self, x: &Tensor, groups: &Groups) -> Tensor {
        let (x, weight) = (x.autocast(), self.weight());
        let y = weight.packed_grouped_product(&x, groups).unwrap_or_else(|| {
            // The backward pass decodes a packed weight again, or all would be held wide at once.
            let region = weight.is_packed().then(Region::begin);
            let y = x.grouped_linear(&weight.tensor(), groups);
            if let Some(region) = region { region.end(y) } else { y }
        });
        match self.0.adapter.get() {
            Some(adapter) => y + adapter.forward_in_groups(&x, groups, self.0.mode.is_training()),
            None => y,
        }
    }

    /// The weight, `[groups, outputs, inputs]`.
    pub fn weight(&self) -> &Parameter {
        self.0.weight()
    }
}
