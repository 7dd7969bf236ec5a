//! Qwen3: Qwen2 with a norm on each head of the queries and keys, and biases only if it asks for them.

use std::sync::Arc;

use rushlight::Result;

use super::llama::{Defaults, Stored};
use super::qwen2;
use crate::Architecture;
use crate::files::SmallFile;

const DEFAULTS: Defaults =
    Defaults { class: "Qwen3ForCausalLM", head_dim: Some(128), ..qwen2::DEFAULTS };

pub(super) fn parse(file: &SmallFile) -> Result<Arc<dyn Architecture>> {
    let stored: Stored = file.json()?;
    let mut config = stored.checked(file, DEFAULTS, qwen2::first_sliding_layer(&stored))?;
    config.qkv_bias = stored.attention_bias == Some(true);
    config.output_bias = config.qkv_bias;
    config.qk_norm = true;
    Ok(Arc::new(config))
}
