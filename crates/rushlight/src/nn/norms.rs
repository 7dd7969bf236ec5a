//! Layer norm, RMS norm and group norm.

use super::{Mode, Module};
use crate::error::invalid;
use crate::{DType, Device, Parameter, Result, Tensor};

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

/// Divides the last dimension by its root mean square, then scales it.
#[derive(Clone, Debug, Module)]
pub struct RmsNorm {
    weight: Parameter,
    eps: f64,
    mode: Mode,
}

impl RmsNorm {
    /// A layer with a weight of ones, and the epsilon of `f32`.
    pub fn new(width: usize, device: &Device) -> Result<RmsNorm> {
        let weight = Parameter::new(&Tensor::ones([width], DType::F32, device))?;
        Ok(RmsNorm { weight, eps: f32::EPSILON.into(), mode: Mode::new() })
    }

    /// Sets the number that is added to the mean square.
    #[must_use]
    pub fn eps(self, eps: f64) -> RmsNorm {
        RmsNorm { eps, ..self }
    }

    /// Normalizes `[.., width]`.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Tensor {
        x.rms_norm(Some(&self.weight.tensor()), self.eps)
    }

    /// The scale, `[width]`.
    pub fn weight(&self) -> &Parameter {
        &self.weight
    }
}

/// Normalizes each sample's groups of channels, then scales and shifts each channel.
#[derive(Clone, Debug, Module)]
pub struct GroupNorm {
    weight: Parameter,
    bias: Parameter,
    groups: usize,
    eps: f64,
    mode: Mode,
}

impl GroupNorm {
    /// A layer with a weight of ones, a bias of zeros and an epsilon of 1e-5.
    pub fn new(groups: usize, channels: usize, device: &Device) -> Result<GroupNorm> {
        if groups == 0 || !channels.is_multiple_of(groups) {
            return Err(invalid(format!("{channels} channels do not make {groups} equal groups")));
        }
        Ok(GroupNorm {
            weight: Parameter::new(&Tensor::ones([channels], DType::F32, device))?,
            bias: Parameter::new(&Tensor::zeros([channels], DType::F32, device))?,
            groups,
            eps: 1e-5,
            mode: Mode::new(),
        })
    }

    /// Sets the number that is added to the variance.
    #[must_use]
    pub fn eps(self, eps: f64) -> GroupNorm {
        GroupNorm { eps, ..self }
    }

    /// Normalizes `[batch, channels, ..]`.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Tensor {
        x.group_norm(self.groups, Some(&self.weight.tensor()), Some(&self.bias.tensor()), self.eps)
    }

    /// The scale, `[channels]`.
    pub fn weight(&self) -> &Parameter {
        &self.weight
    }

    /// The shift, `[channels]`.
    pub fn bias(&self) -> &Parameter {
        &self.bias
    }
}
