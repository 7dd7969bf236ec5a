//! Makes the layers of a network that is about to be filled.

use rushlight::nn::{Dropout, Embedding, LayerNorm, Linear, RmsNorm};
use rushlight::{DType, Device, Parameter, Result, Tensor};

/// The choices that a config's user has made. Matrices start as zeros in their final type, so that
/// no wider copy of the model ever exists.
pub(crate) struct Layers<'a> {
    pub device: &'a Device,
    pub dtype: DType,
    /// Overrides every rate.
    pub dropout: Option<f64>,
    pub labels: usize,
    pub recompute: Recompute,
}

impl Layers<'_> {
    pub fn linear(&self, inputs: usize, outputs: usize, bias: bool) -> Result<Linear> {
        let bias = bias.then(|| self.zeros(&[outputs])).transpose()?;
        Linear::from_parameters(self.zeros(&[outputs, inputs])?, bias)
    }

    pub fn embedding(&self, count: usize, width: usize) -> Result<Embedding> {
        Embedding::from_parameter(self.zeros(&[count, width])?)
    }

    pub fn layer_norm(&self, width: usize, eps: f64) -> Result<LayerNorm> {
        Ok(LayerNorm::new(width, self.device)?.eps(eps))
    }

    pub fn rms_norm(&self, width: usize, eps: f64) -> Result<RmsNorm> {
        Ok(RmsNorm::new(width, self.device)?.eps(eps))
    }

    pub fn dropout_rate(&self, configured: f64) -> f64 {
        self.dropout.unwrap_or(configured)
    }

    pub fn dropout(&self, configured: f64) -> Dropout {
        Dropout::new(self.dropout_rate(configured))
    }

    pub fn zeros(&self, shape: &[usize]) -> Result<Parameter> {
        Parameter::new(&Tensor::zeros(shape, self.dtype, self.device))
    }
}

/// Whether the backward pass computes each block's activations again.
#[derive(Clone, Copy, Default)]
pub(crate) struct Recompute(pub bool);

impl Recompute {
    pub fn block(self, forward: impl FnOnce() -> Tensor) -> Tensor {
        if self.0 { rushlight::recompute(forward) } else { forward() }
    }
}

/// The f32 vectors of `ids`. As in PyTorch, that of the `padding` id gets no gradient from here.
pub(crate) fn embed(table: &Embedding, ids: &Tensor, padding: Option<i64>) -> Tensor {
    detach_padding(table.forward(ids).to(DType::F32), ids, padding)
}

pub(crate) fn detach_padding(vectors: Tensor, ids: &Tensor, padding: Option<i64>) -> Tensor {
    match padding {
        Some(padding) => ids.eq(padding).unsqueeze(-1).select(vectors.detach(), &vectors),
        None => vectors,
    }
}
