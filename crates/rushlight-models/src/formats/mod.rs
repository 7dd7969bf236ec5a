//! How weights are kept in files: Hugging Face's safetensors, and `peft`'s adapters.

pub(crate) mod adapter;
pub(crate) mod expert_names;
pub(crate) mod weight_map;
pub(crate) mod weights;

pub use self::expert_names::ExpertFiles;
pub use self::weight_map::{Nesting, WeightMap};
