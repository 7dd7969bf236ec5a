//! Qwen2: Llama with biases on the queries, keys and values, and optional windows in its later layers.

use std::sync::Arc;

use rushlight::Result;

use super::llama::{Defaults, Stored};
use crate::Architecture;
use crate::files::SmallFile;

pub(super) const DEFAULTS: Defaults = Defaults {
    class: "Qwen2ForCausalLM",
    vocab_size: 151_936,
    intermediate_size: 22_016,
    num_key_value_heads: Some(32),
    head_dim: None,
    max_position_embeddings: 32_768,
};

pub(super) fn parse(file: &SmallFile) -> Result<Arc<dyn Architecture>> {
    let stored: Stored = file.json()?;
    let mut config = stored.checked(file, DEFAULTS, first_sliding_layer(&stored))?;
    config.qkv_bias = true;
    Ok(Arc::new(config))
}

pub(super) fn first_sliding_layer(stored: &Stored) -> Option<usize> {
    (stored.use_sliding_window == Some(true)).then(|| stored.max_window_layers.unwrap_or(28))
}
