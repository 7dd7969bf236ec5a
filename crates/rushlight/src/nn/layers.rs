//! The common layers, with PyTorch's names and initialization. A clone shares its parameters.

use super::{Mode, Module, invalid};
use crate::{DType, Device, Parameter, Result, Tensor};

/// `x · weightᵀ + bias` over the last dimension.
#[derive(Clone, Debug, Module)]
pub struct Linear {
    weight: Parameter,
    bias: Option<Parameter>,
    mode: Mode,
}

impl Linear {
    /// A layer whose weight and bias are uniform within `±1/√inputs`.
    pub fn new(inputs: usize, outputs: usize, device: &Device) -> Result<Linear> {
        let layer = Linear::without_bias(inputs, outputs, device)?;
        Ok(Linear { bias: Some(uniform(&[outputs], inputs, device)?), ..layer })
    }

    /// A layer with no bias, whose weight is uniform within `±1/√inputs`.
    pub fn without_bias(inputs: usize, outputs: usize, device: &Device) -> Result<Linear> {
        Linear::from_parameters(uniform(&[outputs, inputs], inputs, device)?, None)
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
        Ok(Linear { weight, bias, mode: Mode::new() })
    }

    /// Maps `[.., inputs]` to `[.., outputs]`.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Tensor {
        x.linear(&self.weight.tensor(), self.bias.as_ref().map(|bias| bias.tensor()).as_ref())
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

fn uniform(shape: &[usize], fan_in: usize, device: &Device) -> Result<Parameter> {
    let bound = if fan_in == 0 { 0.0 } else { (fan_in as f64).sqrt().recip() };
    Parameter::new(&(Tensor::rand(shape, device) * (2.0 * bound) - bound))
}

/// A table of vectors, looked up by id.
#[derive(Clone, Debug, Module)]
pub struct Embedding {
    weight: Parameter,
    mode: Mode,
}

impl Embedding {
    /// A table of `count` vectors from the standard normal distribution.
    pub fn new(count: usize, width: usize, device: &Device) -> Result<Embedding> {
        let weight = Parameter::new(&Tensor::randn([count, width], device))?;
        Ok(Embedding { weight, mode: Mode::new() })
    }

    /// Maps integer ids `[..]` to vectors `[.., width]`.
    #[track_caller]
    pub fn forward(&self, ids: &Tensor) -> Tensor {
        ids.embedding(&self.weight.tensor())
    }

    /// The table, `[count, width]`.
    pub fn weight(&self) -> &Parameter {
        &self.weight
    }
}

/// Normalizes the last dimension to mean 0 and variance 1, then scales and shifts it.
#[derive(Clone, Debug, Module)]
pub struct LayerNorm {
    weight: Parameter,
    bias: Parameter,
    eps: f64,
    mode: Mode,
}

impl LayerNorm {
    /// A layer with a weight of ones, a bias of zeros and an epsilon of 1e-5.
    pub fn new(width: usize, device: &Device) -> Result<LayerNorm> {
        Ok(LayerNorm {
            weight: Parameter::new(&Tensor::ones([width], DType::F32, device))?,
            bias: Parameter::new(&Tensor::zeros([width], DType::F32, device))?,
            eps: 1e-5,
            mode: Mode::new(),
        })
    }

    /// Sets the number that is added to the variance.
    #[must_use]
    pub fn eps(self, eps: f64) -> LayerNorm {
        LayerNorm { eps, ..self }
    }

    /// Normalizes `[.., width]`.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Tensor {
        x.layer_norm(Some(&self.weight.tensor()), Some(&self.bias.tensor()), self.eps)
    }

    /// The scale, `[width]`.
    pub fn weight(&self) -> &Parameter {
        &self.weight
    }

    /// The shift, `[width]`.
    pub fn bias(&self) -> &Parameter {
        &self.bias
    }
}

/// In training mode, zeroes elements at random and scales the rest up to keep the mean.
#[derive(Clone, Debug, Module)]
pub struct Dropout {
    rate: f64,
    mode: Mode,
}

impl Dropout {
    /// A layer that zeroes each element with probability `rate`.
    ///
    /// # Panics
    /// If `rate` is not between 0 and 1.
    #[track_caller]
    pub fn new(rate: f64) -> Dropout {
        assert!((0.0..=1.0).contains(&rate), "a dropout rate lies between 0 and 1, not at {rate}");
        Dropout { rate, mode: Mode::new() }
    }

    /// Applies dropout in training mode, and returns `x` itself in evaluation mode.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Tensor {
        if self.mode.is_training() { x.dropout(self.rate) } else { x.clone() }
    }
}
