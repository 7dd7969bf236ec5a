//! Moves parameters between a model and safetensors files.

mod checksums;
mod overlay;
mod read;
mod rounding;
mod shard;
mod write;

pub(crate) use overlay::adapter_outputs;
pub(crate) use read::{Origin, Weights};
pub(crate) use rounding::round_unbiased;
pub(crate) use shard::Shard;
pub(crate) use write::{Entry, write};

use rushlight::nn::{Buffer, Tree};
use rushlight::{DType, Device, Parameter, Tensor};
use safetensors::Dtype;

use crate::adapter;
use crate::architecture::Storage;

pub(crate) const WEIGHTS: &str = "model.safetensors";
pub(crate) const INDEX: &str = "model.safetensors.index.json";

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

impl Storage {
    pub fn is_transposed(&self, name: &str) -> bool {
        self.transposed.iter().any(|end| name.ends_with(end))
    }

    fn stored_shape(&self, name: &str, parameter: &Parameter) -> Vec<usize> {
        let mut shape = parameter.shape();
        if self.is_transposed(name) {
            shape.reverse();
        }
        shape
    }

    fn older_name(&self, name: &str) -> String {
        self.renamed.iter().fold(name.to_owned(), |name, (old, new)| name.replace(new, old))
    }

    /// What `transformers` 5 calls the parameter `name` in memory, and so `peft` in its files.
    pub fn newer_name(&self, name: &str) -> String {
        self.renamed.iter().fold(name.to_owned(), |name, (old, new)| name.replace(old, new))
    }

    /// The spelling that the forms of a name have in common.
    pub fn key(&self, name: &str) -> String {
        let name = name.strip_prefix(adapter::PREFIX).unwrap_or(name);
        let name = name.strip_prefix(self.prefix).unwrap_or(name);
        // The first BERT files have TensorFlow's names, and `peft` nests a layer that it adapts.
        (self.older_name(name).replace("LayerNorm.gamma", "LayerNorm.weight"))
            .replace("LayerNorm.beta", "LayerNorm.bias")
            .replace(".token_adapter.base_layer.", ".")
            .replace(".base_layer.", ".")
    }

    fn is_unwanted(&self, key: &str) -> bool {
        self.ignored.iter().any(|end| key.ends_with(end))
            || self.other_heads.iter().any(|start| key.starts_with(start))
    }
}
