//! Qwen2: Llama with biases on the queries, keys and values, and optional windows in its later layers.

use std::sync::Arc;

use rushlight::Result;
use serde::Deserialize;

use super::decoder::{Decoder, Defaults, Stored};
use super::llama::{self, Llama};
use crate::Architecture;
use crate::files::SmallFile;
use crate::layers::StoredRope;

pub(super) const DEFAULTS: Defaults = Defaults {
    class: "Qwen2ForCausalLM",
    vocab_size: 151_936,
    intermediate_size: 22_016,
    num_key_value_heads: Some(32),
    max_position_embeddings: 32_768,
    sliding_window: Some(4096),
    ..llama::DEFAULTS
};

#[derive(Deserialize)]
struct Own {
    max_window_layers: Option<usize>,
}

pub(super) fn parse(file: &SmallFile) -> Result<Arc<dyn Architecture>> {
    let mut decoder = without_biases(file, &file.json()?, DEFAULTS)?;
    decoder.blocks.qkv_bias = true;
    decoder.finished()
}

pub(super) fn without_biases(
    file: &SmallFile,
    stored: &Stored,
    defaults: Defaults,
) -> Result<Decoder<Llama>> {
    let mut settings = stored.checked(file, defaults)?;
    settings.sliding_window.take_if(|_| stored.use_sliding_window != Some(true));
    let first_sliding = file.json::<Own>()?.max_window_layers.unwrap_or(28);
    let windows = stored.windows(file, &settings, |layer| layer >= first_sliding)?;
    Llama::plain(settings, windows, StoredRope::of_all_layers(file)?)
}
