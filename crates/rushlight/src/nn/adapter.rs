//! The two factors that [LoRA](super::Lora) adds to one linear layer.

use super::Module;
use super::init::fan_in_parameter;
use crate::{DType, Groups, Parameter, Result, Tensor, autocast};

#[derive(Debug, Module)]
pub(super) struct Adapter {
    #[module(rename = "lora_A")]
    down: Factor,
    #[module(rename = "lora_B")]
    up: Factor,
    scale: f64,
    dropout: f64,
}

#[derive(Debug, Module)]
struct Factor {
    weight: Parameter,
}

impl Adapter {
    /// One for `weight` that changes nothing yet.
    pub fn new(weight: &Parameter, rank: usize, alpha: f64, dropout: f64) -> Result<Adapter> {
        let (shape, device) = (weight.shape(), weight.device());
        let [groups @ .., outputs, inputs] = &shape[..] else { unreachable!("it is a layer's") };
        let zeros = Tensor::zeros([groups, &[*outputs, rank]].concat(), DType::F32, &device);
        Ok(Adapter {
            down: Factor {
                weight: fan_in_parameter(&[groups, &[rank, *inputs]].concat(), *inputs, &device)?,
            },
            up: Factor { weight: Parameter::new(&zeros)? },
            scale: alpha / rank as f64,
            dropout,
        })
    }

    #[track_caller]
    pub fn forward(&self, x: &Tensor, is_training: bool) -> Tensor {
        let [x, down, up] = self.operands(x, is_training);
        x.linear(&down, None).linear(&up, None)
    }

    #[track_caller]
    pub fn forward_in_groups(&self, x: &Tensor, groups: &Groups, is_training: bool) -> Tensor {
        let [x, mut down, mut up] = self.operands(x, is_training);
        // Tensor cores take rows of whole runs of eight.
        if let missing @ 1.. = down.size(1).next_multiple_of(8) - down.size(1) {
            let padded = |factor: &Tensor, axis| {
                let zeros = Tensor::zeros(factor.shape_with(axis, missing), x.dtype(), x.device());
                Tensor::cat(&[factor, &zeros], axis)
            };
            (down, up) = (padded(&down, 1), padded(&up, 2));
        }
        x.grouped_linear(&down, groups).grouped_linear(&up, groups)
    }

    /// The input and the two factors, in one type.
    #[track_caller]
    fn operands(&self, x: &Tensor, is_training: bool) -> [Tensor; 3] {
        let x = if is_training && self.dropout > 0.0 { x.dropout(self.dropout) } else { x.clone() };
        // Scaling rides on the rounding of a factor, and leaves nothing between the two products.
        let down = (self.down.weight.tensor() * self.scale).to(x.dtype());
        let up = self.up.weight.tensor().autocast().to(x.dtype());
        [x, down, up]
    }

    /// What it adds to the weight, in f32.
    pub fn change(&self) -> Tensor {
        let (up, down) = (in_f32(&self.up.weight), in_f32(&self.down.weight));
        autocast(DType::F32, || (up * self.scale).matmul(&down))
    }
}

pub(super) fn in_f32(parameter: &Parameter) -> Tensor {
    parameter.tensor().detach().to(DType::F32)
}
