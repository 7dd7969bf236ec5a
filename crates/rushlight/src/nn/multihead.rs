//! Multi-head attention as a layer.

use std::sync::Arc;

use super::{Linear, Mode, Module, init};
use crate::error::invalid;
use crate::{AttentionOptions, DType, Device, Parameter, Result, Tensor};

/// Self-attention or cross-attention between projections in and out, with the parameter names and
/// first values of PyTorch's layer. Sequences are `[batch, positions, width]`.
///
/// ```
/// use rushlight::nn::MultiheadAttention;
/// # use rushlight::prelude::*;
///
/// # let device = Device::cpu()?;
/// let (text, image) = (Tensor::randn([2, 5, 32], &device), Tensor::randn([2, 9, 48], &device));
/// let causal = AttentionOptions::new().causal(true);
/// let text = MultiheadAttention::new(32, 4, &device)?.forward(&text, &text, &text, &causal);
/// let cross = MultiheadAttention::cross(32, 48, 4, &device)?;
/// assert_eq!(cross.forward(&text, &image, &image, &AttentionOptions::new()).shape(), [2, 5, 32]);
/// # Ok::<(), rushlight::Error>(())
/// ```
#[derive(Clone, Debug, Module)]
pub struct MultiheadAttention {
    /// All three projections, if they are equally wide.
    in_proj_weight: Option<Parameter>,
    q_proj_weight: Option<Parameter>,
    k_proj_weight: Option<Parameter>,
    v_proj_weight: Option<Parameter>,
    in_proj_bias: Parameter,
    out_proj: Linear,
    heads: usize,
    dropout: f64,
    mode: Mode,
}

impl MultiheadAttention {
    /// A layer whose queries, keys and values all have `width`, which `heads` must divide.
    pub fn new(width: usize, heads: usize, device: &Device) -> Result<MultiheadAttention> {
        MultiheadAttention::cross(width, width, heads, device)
    }

    /// A layer whose keys and values come from a sequence of `memory_width`.
    pub fn cross(
        width: usize,
        memory_width: usize,
        heads: usize,
        device: &Device,
    ) -> Result<MultiheadAttention> {
        if heads == 0 || !width.is_multiple_of(heads) {
            return Err(invalid(format!("a width of {width} does not make {heads} equal heads")));
        }
        let is_packed = width == memory_width;
        let weight = |exists: bool, shape: [usize; 2]| {
            if !exists {
                return Ok(None);
            }
            Parameter::new(&init::xavier_uniform(shape, 1.0, device)).map(Some)
        };
        let bias = |size| Parameter::new(&Tensor::zeros([size], DType::F32, device));
        let out_weight = init::fan_in_parameter(&[width, width], width, device)?;
        Ok(MultiheadAttention {
            in_proj_weight: weight(is_packed, [3 * width, width])?,
            q_proj_weight: weight(!is_packed, [width, width])?,
            k_proj_weight: weight(!is_packed, [width, memory_width])?,
            v_proj_weight: weight(!is_packed, [width, memory_width])?,
            in_proj_bias: bias(3 * width)?,
            out_proj: Linear::from_parameters(out_weight, Some(bias(width)?))?,
            heads,
            dropout: 0.0,
            mode: Mode::new(),
        })
    }

    /// Sets the share of attention weights that training mode drops.
    ///
    /// # Panics
    /// If `rate` is not in `0.0..1.0`.
    #[must_use]
    #[track_caller]
    pub fn dropout(self, rate: f64) -> MultiheadAttention {
        assert!((0.0..1.0).contains(&rate), "attention: the dropout rate {rate} is not in 0..1");
        MultiheadAttention { dropout: rate, ..self }
    }

    /// What each of `queries` finds among `keys` and `values`. `options` holds any mask, which is
    /// true where a key is seen: the reverse of PyTorch's layer.
    #[track_caller]
    pub fn forward(
        &self,
        queries: &Tensor,
        keys: &Tensor,
        values: &Tensor,
        options: &AttentionOptions,
    ) -> Tensor {
        let inputs = [queries, keys, values];
        let fits = inputs.iter().all(|input| input.rank() == 3)
            && queries.size(0) == keys.size(0)
            && keys.shape() == values.shape();
        let [q, k, v] = inputs.map(Tensor::shape);
        assert!(fits, "attention: the queries {q:?}, keys {k:?} and values {v:?} do not fit");

        let mut projected = self.project(inputs);
        for part in &mut projected {
            *part = part.unflatten(2, [self.heads, part.size(2) / self.heads]).transpose(1, 2);
        }
        let mut options = options.clone();
        if self.mode.is_training() && self.dropout > 0.0 {
            options = options.dropout(self.dropout);
        }
        let found = projected[0].attention(&projected[1], &projected[2], &options);
        self.out_proj.forward(&found.transpose(1, 2).flatten(2, 3))
    }

    #[track_caller]
    fn project(&self, inputs: [&Tensor; 3]) -> Vec<Tensor> {
        let bias = self.in_proj_bias.tensor();
        let is_one_input = inputs.iter().all(|input| Arc::ptr_eq(&input.0, &inputs[0].0));
        let weights = match &self.in_proj_weight {
            Some(packed) if is_one_input => {
                return inputs[0].linear(&packed.tensor(), Some(&bias)).chunk(3, 2);
            }
            Some(packed) => packed.tensor().chunk(3, 0),
            None => {
                let apart = [&self.q_proj_weight, &self.k_proj_weight, &self.v_proj_weight];
                apart.into_iter().flatten().map(|weight| weight.tensor()).collect()
            }
        };
        let mut projected = bias.chunk(3, 0);
        for ((part, input), weight) in projected.iter_mut().zip(inputs).zip(&weights) {
            *part = input.linear(weight, Some(part));
        }
        projected
    }
}
