//! The layers that architectures share, and what makes them for a network that is about to be filled.

pub(crate) mod attending;
mod attention;
mod balance;
mod delta_net;
mod experts;
mod feed_forward;
mod gated_mlp;
mod norm;
pub(crate) mod paths;
mod placement;
mod projections;
mod rope;
mod rope_settings;
mod short_conv;
pub(crate) mod token_table;

use rushlight::nn::{Dropout, Embedding, GroupedLinear, LayerNorm, Linear};
use rushlight::{DType, Device, FourBit, Parameter, Result, Tensor, on_host};

pub use self::attention::{Attention, AttentionSettings};
pub(crate) use self::balance::Balance;
pub use self::delta_net::{DeltaNet, DeltaNetSettings};
pub use self::experts::{ExpertSettings, Experts, Routing};
pub(crate) use self::feed_forward::{FeedForward, Mixture, MixtureSettings};
pub use self::gated_mlp::{GatedMlp, MlpNames};
pub(crate) use self::norm::Norm;
pub use self::norm::{RmsForm, RmsNorm};
pub(crate) use self::placement::Placement;
use self::projections::Projections;
pub use self::rope::{Angles, Rope};
pub(crate) use self::rope_settings::{RopeSettings, StoredRope};
pub use self::short_conv::ShortConv;
pub use self::token_table::TokenTable;
use crate::config::Fp8Layers;

/// Makes layers as a config's user has chosen. Matrices start as zeros in their final type, so that
/// no wider copy of the model ever exists.
pub struct Layers<'a> {
    pub(crate) device: &'a Device,
    pub(crate) dtype: DType,
    pub(crate) has_four_bits: bool,
    pub(crate) has_mxfp4: bool,
    pub(crate) fp8_layers: Fp8Layers,
    /// Overrides every rate.
    pub(crate) dropout: Option<f64>,
    pub(crate) labels: usize,
    pub(crate) predicts_tokens: bool,
    pub(crate) recompute: Recompute,
    pub(crate) placement: Placement,
}

impl Layers<'_> {
    /// A linear layer, which LoRA can adapt.
    pub fn linear(&self, inputs: usize, outputs: usize, bias: bool) -> Result<Linear> {
        let bias = bias.then(|| self.zeros(&[outputs])).transpose()?;
        let is_on_host = self.placement.offloads_linear(inputs, outputs);
        Linear::from_parameters(on_host(is_on_host, || self.matrix(&[outputs, inputs]))?, bias)
    }

    /// One without a bias for each of `count` experts.
    pub fn grouped_linear(
        &self,
        count: usize,
        inputs: usize,
        outputs: usize,
    ) -> Result<GroupedLinear> {
        let (shape, block) = ([count, outputs, inputs], FourBit::MXFP4_BLOCK);
        let weight = || {
            if self.has_mxfp4 {
                Parameter::packed_zeros_in_blocks(&shape, block, self.dtype, self.device)
            } else {
                self.matrix(&shape)
            }
        };
        let is_on_host = self.placement.offloads_linear(count * inputs, outputs);
        GroupedLinear::from_parameter(on_host(is_on_host, weight)?)
    }

    fn matrix(&self, shape: &[usize]) -> Result<Parameter> {
        match *shape {
            _ if self.has_four_bits => Parameter::packed_zeros(shape, self.dtype, self.device),
            [outputs, inputs] if self.fp8_layers.include([outputs, inputs]) => {
                Parameter::fp8_zeros([outputs, inputs], self.device)
            }
            _ => self.zeros(shape),
        }
    }

    /// A language model's output layer, unless it is tied to the embedding or another head takes its place.
    pub fn language_output(
        &self,
        width: usize,
        vocabulary: usize,
        is_tied: bool,
    ) -> Result<Option<TokenTable<Linear>>> {
        if is_tied || !self.predicts_tokens {
            return Ok(None);
        }
        Ok(Some(self.linear(width, vocabulary, false)?.into()))
    }

    /// A table of `count` vectors.
    pub fn embedding(&self, count: usize, width: usize) -> Result<Embedding> {
        let table = on_host(self.placement.offloads_embedding(), || self.zeros(&[count, width]));
        Embedding::from_parameter(table?)
    }

    /// A table that no head is tied to, and that may be larger than all other weights together.
    pub fn lookup_table(&self, count: usize, width: usize) -> Result<Embedding> {
        let is_on_host =
            self.placement.offloads_lookup(count * width * self.dtype.size(), self.device);
        Embedding::from_parameter(on_host(is_on_host, || self.zeros(&[count, width]))?)
    }

    /// A layer norm with a weight and a bias.
    pub fn layer_norm(&self, width: usize, eps: f64) -> Result<LayerNorm> {
        Ok(LayerNorm::new(width, self.device)?.eps(eps))
    }

    /// The rate that is `configured`, unless the user has overridden all rates.
    pub fn dropout_rate(&self, configured: f64) -> f64 {
        self.dropout.unwrap_or(configured)
    }

    /// Dropout at that [rate](Self::dropout_rate).
    pub fn dropout(&self, configured: f64) -> Dropout {
        Dropout::new(self.dropout_rate(configured))
    }

    /// Any other parameter.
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
