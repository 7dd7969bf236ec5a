//! Qwen2: Llama with biases on the queries, keys and values, and optional windows in its later layers.

use std::sync::Arc;

use rushlight::Result;
use serde::Deserialize;

use super::decoder::{Decoder, Defaults, Stored};
use super::llama::{self, GgufForm, Llama};
use crate::Architecture;
use crate::export::Ropes;
use crate::layers::StoredRope;
use crate::small_file::SmallFile;

pub(super) const DEFAULTS: Defaults = Defaults {
    class: "Qwen2ForCausalLM",
    vocab_size: 151_936,
    intermediate_size: 22_016,
    num_key_value_heads: Some(32),
    max_position_embeddings: 32_768,
    sliding_window: Some(4096),
    ..llama::DEFAULTS
};
const GGUF: GgufForm = GgufForm {
    architecture: "qwen2",
    ropes: Ropes::YARN,
    interleaves_heads: false,
    finish: |_, settings, _, _| settings.check_heads_split_width(),
    ..llama::GGUF
};

#[derive(Deserialize)]
struct Own {
    max_window_layers: Option<usize>,
}

pub(super) fn parse(file: &SmallFile) -> Result<Arc<dyn Architecture>> {
    let mut decoder = without_biases(file, &file.json()?, DEFAULTS)?;
    decoder.blocks.qkv_bias = true;
    decoder.exported_as(GGUF).finished()
}

pub(super) fn without_biases(
    file: &SmallFile,
    stored: &Stored,
    defaults: Defaults,
) -> Result<Decoder<Llama>> {
    let mut settings = stored.checked(file, defaults)?;
    if stored.use_sliding_window != Some(true) {
        settings.sliding_window = None;
    }
    let first_sliding = file.json::<Own>()?.max_window_layers.unwrap_or(28);
    let windows = stored.windows(file, &settings, |layer| layer >= first_sliding)?;
    Llama::plain(settings, windows, StoredRope::of_all_layers(file)?)
}
