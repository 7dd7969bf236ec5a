//! The fully connected layer.

use std::sync::{Arc, OnceLock};

use super::adapter::Adapter;
use super::init::fan_in_parameter;
use super::{Mode, Module, Visitor};
use crate::autograd::Region;
use crate::error::invalid;
use crate::{Device, Parameter, Result, Tensor};

/// `x · weightᵀ + bias` over the last dimension. A clone shares its parameters.
#[derive(Clone, Debug)]
pub struct Linear {
    weight: Parameter,
    bias: Option<Parameter>,
    pub(super) mode: Mode,
    /// Set by [`Lora::apply`](super::Lora::apply).
    pub(super) adapter: Arc<OnceLock<Adapter>>,
}

impl Module for Linear {
    fn visit<'a>(&'a self, visitor: &mut Visitor<'a>) {
        visitor.linear = Some(self);
        visitor.field("weight", &self.weight);
        visitor.field("bias", &self.bias);
        visitor.field("mode", &self.mode);
        if let Some(adapter) = self.adapter.get() {
            adapter.visit(visitor);
        }
    }
}

impl Linear {
    /// A layer whose weight and bias are uniform within `±1/√inputs`.
    pub fn new(inputs: usize, outputs: usize, device: &Device) -> Result<Linear> {
        let layer = Linear::without_bias(inputs, outputs, device)?;
        Ok(Linear { bias: Some(fan_in_parameter(&[outputs], inputs, device)?), ..layer })
    }

    /// A layer with no bias, whose weight is uniform within `±1/√inputs`.
    pub fn without_bias(inputs: usize, outputs: usize, device: &Device) -> Result<Linear> {
        Linear::from_parameters(fan_in_parameter(&[outputs, inputs], inputs, device)?, None)
    }

    /// A layer over a given weight `[outputs, inputs]` and bias `[outputs]`. Passing a clone of
    /// another layer's parameter ties the two.
    pub fn from_parameters(weight: Parameter, bias: Option<Parameter>) -> Result<Linear> {
        let (shape, bias_shape) = (weight.shape(), bias.as_ref().map(|bias| bias.shape()));
        if shape.len() != 2 || bias_shape.as_ref().is_some_and(|bias| *bias != shape[..1]) {
            let bias = bias_shape.map(|shape| format!(" and {shape:?}")).unwrap_or_default();
            return Err(invalid(format!(
                "a linear layer needs a weight [outputs, inputs] and a bias [outputs], not {shape:?}{bias}"
            )));
        }
        Ok(Linear::of(weight, bias))
    }

    pub(super) fn of(weight: Parameter, bias: Option<Parameter>) -> Linear {
        Linear { weight, bias, mode: Mode::new(), adapter: Arc::default() }
    }

    /// Maps `[.., inputs]` to `[.., outputs]`.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Tensor {
        let bias = self.bias.as_ref().map(|bias| bias.tensor());
        // Rounded once, so that the two gradients meet inside a product.
        let x = x.autocast();
        let y = match (self.weight.packed_product(&x), bias) {
            (Some(product), Some(bias)) => product + bias.autocast(),
            (Some(product), None) => product,
            (None, bias) => {
                // The backward pass decodes a packed weight again, or all would be held wide at once.
                let region = self.weight.is_packed().then(Region::begin);
                let y = x.linear(&self.weight.tensor(), bias.as_ref());
                if let Some(region) = region { region.end(y) } else { y }
            }
        };
        match self.adapter.get() {
            Some(adapter) => y + adapter.forward(&x, self.mode.is_training()),
            None => y,
        }
    }

    /// The weight, `[outputs, inputs]`.
    pub fn weight(&self) -> &Parameter {
        &self.weight
    }

    /// The bias, `[outputs]`.
    pub fn bias(&self) -> Option<&Parameter> {
        self.bias.as_ref()
    }
}
