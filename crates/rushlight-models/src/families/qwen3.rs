//! Qwen3: Qwen2 with a norm on each head of the queries and keys, and biases only if it asks for them.

use std::sync::Arc;

use rushlight::Result;

use super::decoder::{Decoder, Defaults, Stored};
use super::llama::Llama;
use super::qwen2;
use crate::Architecture;
use crate::files::SmallFile;
use crate::layers::StoredRope;

const DEFAULTS: Defaults =
    Defaults { class: "Qwen3ForCausalLM", head_dim: Some(128), ..qwen2::DEFAULTS };

pub(super) fn parse(file: &SmallFile) -> Result<Arc<dyn Architecture>> {
    let stored: Stored = file.json()?;
    with_own_attention(qwen2::without_biases(file, &stored, DEFAULTS)?, &stored)
}

/// The text model of Qwen3-VL. Its positions have three axes, which are the same for text.
pub(super) fn parse_within_vl(file: &SmallFile) -> Result<Arc<dyn Architecture>> {
    let stored: Stored = file.json()?;
    let settings =
        stored.checked(file, Defaults { max_position_embeddings: 128_000, ..DEFAULTS })?;
    let (windows, rope) = (vec![None; settings.layers], StoredRope::of_all_layers(file)?);
    with_own_attention(Llama::plain(settings, windows, rope.or("rope_theta", 500_000.0))?, &stored)
}

fn with_own_attention(
    mut decoder: Decoder<Llama>,
    stored: &Stored,
) -> Result<Arc<dyn Architecture>> {
    let (blocks, has_biases) = (&mut decoder.blocks, stored.attention_bias == Some(true));
    (blocks.qkv_bias, blocks.output_bias, blocks.qk_norm) = (has_biases, has_biases, true);
    decoder.finished()
}
