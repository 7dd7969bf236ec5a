//! SmolLM3: Llama with some layers that have no positions, and optional windows in those.

use std::sync::Arc;

use rushlight::Result;
use serde::Deserialize;

use super::decoder::{Defaults, Ends, Settings, Stored};
use super::llama::{self, GgufForm, Llama};
use crate::Architecture;
use crate::checks::check_sizes;
use crate::errors::invalid;
use crate::export::{GgufLayout, Ropes};
use crate::layers::StoredRope;
use crate::small_file::SmallFile;

const DEFAULTS: Defaults = Defaults {
    class: "SmolLM3ForCausalLM",
    vocab_size: 128_256,
    hidden_size: 2048,
    num_hidden_layers: 36,
    num_attention_heads: 16,
    num_key_value_heads: Some(4),
    max_position_embeddings: 32_768,
    pad_token_id: Some(128_004),
    tie_word_embeddings: true,
    ..llama::DEFAULTS
};
const GGUF: GgufForm = GgufForm {
    architecture: "smollm3",
    ropes: Ropes::YARN,
    takes_biases: false,
    finish: check_layers_without_angles,
    ..llama::GGUF
};

#[derive(Deserialize)]
struct Own {
    /// Despite its name, 0 marks a layer without positions.
    no_rope_layers: Option<Vec<u8>>,
    no_rope_layer_interval: Option<usize>,
}

pub(super) fn parse(file: &SmallFile) -> Result<Arc<dyn Architecture>> {
    let (stored, own): (Stored, Own) = (file.json()?, file.json()?);
    let settings = stored.checked(file, DEFAULTS)?;
    let (layers, interval) = (settings.layers, own.no_rope_layer_interval.unwrap_or(4));
    check_sizes(file, &[("no_rope_layer_interval", interval)])?;
    let without_angles: Vec<_> = match own.no_rope_layers {
        Some(flags) if flags.len() < layers => {
            let problem =
                format_args!("no_rope_layers has {} entries for {layers} layers", flags.len());
            return Err(invalid(&file.path, problem));
        }
        Some(flags) => (0..layers).filter(|&layer| flags[layer] == 0).collect(),
        None => (interval - 1..layers).step_by(interval).collect(),
    };
    let slides = |layer| stored.use_sliding_window == Some(true) && without_angles.contains(&layer);
    let windows = stored.windows(file, &settings, slides)?;
    let rope = StoredRope::of_all_layers(file)?.or("rope_theta", 2_000_000.0);
    let mut decoder = Llama::plain(settings, windows, rope)?;
    decoder.blocks.take_biases(&stored);
    decoder.blocks.variations.layers_without_angles = without_angles;
    decoder.exported_as(GGUF).finished()
}

fn check_layers_without_angles(
    blocks: &Llama,
    settings: &Settings,
    _: Ends,
    _: &mut GgufLayout,
) -> Result<(), String> {
    if blocks.variations.layers_without_angles != Vec::from_iter((3..settings.layers).step_by(4)) {
        return Err("no_rope_layers other than each fourth".into());
    }
    Ok(())
}
