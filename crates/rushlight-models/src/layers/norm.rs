//! A layer norm whose bias is optional.

use rushlight::nn::Module;
use rushlight::{DType, Parameter, Result, Tensor};

use super::Layers;

#[derive(Clone, Module)]
pub(crate) struct Norm {
    weight: Parameter,
    bias: Option<Parameter>,
    eps: f64,
}

impl Norm {
    pub fn new(width: usize, eps: f64, has_bias: bool, layers: &Layers<'_>) -> Result<Self> {
        let weight = Parameter::new(&Tensor::ones([width], DType::F32, layers.device))?;
        Ok(Self { weight, bias: has_bias.then(|| layers.zeros(&[width])).transpose()?, eps })
    }

    pub fn forward(&self, x: &Tensor) -> Tensor {
        let bias = self.bias.as_ref().map(|bias| bias.tensor());
        x.layer_norm(Some(&self.weight.tensor()), bias.as_ref(), self.eps)
    }
}
