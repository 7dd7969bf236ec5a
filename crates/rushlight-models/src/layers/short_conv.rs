//! A causal convolution of each channel over a few tokens, which starts afresh in each row.

use rushlight::nn::Module;
use rushlight::{DType, Parameter, Result, Tensor};

use super::Layers;
use crate::{Pass, Tokens};

/// PyTorch's `Conv1d` with a group for each channel, padded on the left.
#[derive(Module)]
pub struct ShortConv {
    /// `[width, 1, taps]`. The last tap is the token's own.
    weight: Parameter,
    bias: Option<Parameter>,
}

impl ShortConv {
    /// One over `taps` tokens. In generation it keeps `width` numbers of each token.
    pub fn new(width: usize, taps: usize, bias: bool, layers: &Layers<'_>) -> Result<Self> {
        let bias = bias.then(|| layers.zeros(&[width])).transpose()?;
        Ok(Self { weight: layers.zeros(&[width, 1, taps])?, bias })
    }

    /// Maps `[count, width]` to the same in f32.
    pub fn forward(&self, x: &Tensor, tokens: &Tokens, pass: &mut Pass<'_>) -> Tensor {
        let taps = self.weight.tensor().squeeze(1).t().to(DType::F32);
        let reach = taps.size(0) - 1;
        let weighted =
            |distance: usize, x: &Tensor| x.to(DType::F32) * taps.narrow(0, reach - distance, 1);
        let mut sum = weighted(0, x);
        for (distance, earlier) in (1..).zip(pass.earlier(tokens, x, reach)) {
            sum = sum + weighted(distance, &earlier);
        }
        match &self.bias {
            Some(bias) => sum + bias.tensor().to(DType::F32),
            None => sum,
        }
    }
}
