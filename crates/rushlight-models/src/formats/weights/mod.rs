//! Moves parameters between a model and safetensors files.

mod bitsandbytes;
mod carried;
mod checksums;
mod experts;
mod four_bit;
mod fp8;
mod merged;
mod overlay;
mod read;
mod rounding;
mod shard;
mod stored;
mod streamed;
mod unrounded;
mod write;

pub(crate) use carried::CARRIED;
pub(crate) use merged::Merged;
pub(crate) use overlay::adapter_outputs;
pub(crate) use read::{Origin, Weights, has_one_that_ends_in};
pub(crate) use rounding::round_unbiased;
use rushlight::nn::{Buffer, Tree};
use rushlight::{DType, Device, Tensor};
use safetensors::Dtype;
pub(crate) use shard::Shard;
pub(crate) use write::{Entry, Raw, write};

const DTYPES: [(DType, Dtype); 3] =
    [(DType::F32, Dtype::F32), (DType::BF16, Dtype::BF16), (DType::F16, Dtype::F16)];

pub(crate) fn saved_buffers(tree: &Tree<'_>) -> impl Iterator<Item = (String, Buffer)> + use<> {
    tree.buffers().into_iter().filter(|(_, buffer)| buffer.is_persistent())
}

/// What a file holds beside the parameters: the running statistics and counts of batch norms.
pub(crate) fn statistics(tree: &Tree<'_>, device: &Device) -> Vec<(String, Tensor)> {
    let counts = (tree.counters().into_iter())
        .map(|(name, counter)| (name, Tensor::from_vec(vec![counter.get()], [], device)));
    saved_buffers(tree).map(|(name, buffer)| (name, buffer.tensor())).chain(counts).collect()
}
