//! How weights are kept in files: Hugging Face's safetensors, and `peft`'s adapters.

pub(crate) mod adapter;
mod weight_map;
pub(crate) mod weights;

pub use weight_map::{Nesting, WeightMap};
