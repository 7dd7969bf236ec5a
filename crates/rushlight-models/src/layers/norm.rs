//! The norms that files hold in other forms than `nn` has.

use rushlight::nn::Module;
use rushlight::{DType, Parameter, Result, Tensor};

use super::Layers;

/// A layer norm whose bias is optional.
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

/// The settings of an [`RmsNorm`].
#[derive(Clone, Copy, Debug)]
pub struct RmsForm {
    /// What is added to the mean square.
    pub eps: f64,
    /// Whether the scale is one plus the weight, which then starts at zero.
    pub adds_one: bool,
}

/// Divides the last dimension by its root mean square, then scales it.
#[derive(Module)]
pub struct RmsNorm {
    weight: Parameter,
    #[module(skip)]
    form: RmsForm,
}

impl Layers<'_> {
    /// An RMS norm that scales by its weight.
    pub fn rms_norm(&self, width: usize, eps: f64) -> Result<RmsNorm> {
        self.rms_norm_of(width, RmsForm { eps, adds_one: false })
    }

    /// One of any `form`.
    pub fn rms_norm_of(&self, width: usize, form: RmsForm) -> Result<RmsNorm> {
        let start = if form.adds_one { Tensor::zeros } else { Tensor::ones };
        Ok(RmsNorm { weight: Parameter::new(&start([width], DType::F32, self.device))?, form })
    }
}

impl RmsNorm {
    /// Normalizes `[.., width]`, and keeps its type.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Tensor {
        let weight = self.weight.tensor();
        let scale = if self.form.adds_one { weight.to(DType::F32) + 1.0 } else { weight };
        x.rms_norm(Some(&scale), self.form.eps)
    }

    /// The same in f32. Gemma scales its branches far beyond the range of f16 in this way.
    #[track_caller]
    pub fn forward_wide(&self, x: &Tensor) -> Tensor {
        self.forward(&x.to(DType::F32))
    }
}
