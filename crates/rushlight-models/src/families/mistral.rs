//! Mistral: Llama with a sliding window, and never a bias.

use std::sync::Arc;

use rushlight::Result;

use super::llama::{Defaults, Stored};
use crate::Architecture;
use crate::files::SmallFile;

const DEFAULTS: Defaults = Defaults {
    class: "MistralForCausalLM",
    vocab_size: 32_000,
    intermediate_size: 14_336,
    num_key_value_heads: Some(8),
    head_dim: None,
    max_position_embeddings: 131_072,
};

pub(super) fn parse(file: &SmallFile) -> Result<Arc<dyn Architecture>> {
    Ok(Arc::new(file.json::<Stored>()?.checked(file, DEFAULTS, Some(0))?))
}
