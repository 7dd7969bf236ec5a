//! Mistral: Llama with a sliding window, and never a bias.

use std::sync::Arc;

use rushlight::Result;

use super::decoder::{Defaults, Stored};
use super::llama::{self, Llama};
use crate::Architecture;
use crate::layers::StoredRope;
use crate::small_file::SmallFile;

const DEFAULTS: Defaults = Defaults {
    class: "MistralForCausalLM",
    intermediate_size: 14_336,
    num_key_value_heads: Some(8),
    max_position_embeddings: 131_072,
    sliding_window: Some(4096),
    ..llama::DEFAULTS
};

pub(super) fn parse(file: &SmallFile) -> Result<Arc<dyn Architecture>> {
    let stored: Stored = file.json()?;
    let settings = stored.checked(file, DEFAULTS)?;
    let windows = stored.windows(file, &settings, |_| true)?;
    Llama::plain(settings, windows, StoredRope::of_all_layers(file)?)?
        .exported_as(llama::GGUF)
        .finished()
}
