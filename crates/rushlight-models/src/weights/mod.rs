//! Moves parameters between a model and safetensors files.

mod read;
mod shard;
mod write;

pub(crate) use read::{Origin, Weights};
pub(crate) use write::write;

use rushlight::Parameter;

use crate::decoder::Storage;

const WEIGHTS: &str = "model.safetensors";

impl Storage {
    fn is_transposed(&self, name: &str) -> bool {
        self.transposed.iter().any(|end| name.ends_with(end))
    }

    fn stored_shape(&self, name: &str, parameter: &Parameter) -> Vec<usize> {
        let mut shape = parameter.shape();
        if self.is_transposed(name) {
            shape.reverse();
        }
        shape
    }
}
