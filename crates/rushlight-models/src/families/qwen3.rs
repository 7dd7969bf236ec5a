//! Qwen3: Qwen2 with a norm on each head of the queries and keys, and biases only if it asks for them. It may have experts.

use std::sync::Arc;

use rushlight::Result;
use serde::Deserialize;

use super::decoder::{Decoder, Defaults, Stored, StoredExperts};
use super::llama::{self, GgufForm, Llama, Sparse};
use super::qwen2;
use crate::checks::check_sizes;
use crate::export::Ropes;
use crate::layers::{ExpertSettings, StoredRope};
use crate::small_file::SmallFile;
use crate::{Architecture, ExpertFiles};

const DEFAULTS: Defaults =
    Defaults { class: "Qwen3ForCausalLM", head_dim: Some(128), ..qwen2::DEFAULTS };

const WITH_EXPERTS: Defaults = Defaults {
    class: "Qwen3MoeForCausalLM",
    hidden_size: 2048,
    intermediate_size: 6144,
    num_hidden_layers: 24,
    num_key_value_heads: Some(4),
    ..qwen2::DEFAULTS
};

const GGUF: GgufForm = GgufForm {
    architecture: "qwen3",
    ropes: Ropes::YARN,
    interleaves_heads: false,
    takes_biases: false,
    ..llama::GGUF
};

#[derive(Deserialize)]
struct Routed {
    norm_topk_prob: Option<bool>,
    decoder_sparse_step: Option<usize>,
    mlp_only_layers: Option<Vec<usize>>,
}

pub(super) fn parse(file: &SmallFile) -> Result<Arc<dyn Architecture>> {
    let stored: Stored = file.json()?;
    with_own_attention(qwen2::without_biases(file, &stored, DEFAULTS)?, &stored, GGUF)
}

/// The text model of Qwen3-VL. Its positions have three axes, which are the same for text.
pub(super) fn parse_within_vl(file: &SmallFile) -> Result<Arc<dyn Architecture>> {
    let stored: Stored = file.json()?;
    let settings =
        stored.checked(file, Defaults { max_position_embeddings: 128_000, ..DEFAULTS })?;
    let (windows, rope) = (vec![None; settings.layers], StoredRope::of_all_layers(file)?);
    with_own_attention(
        Llama::plain(settings, windows, rope.or("rope_theta", 500_000.0))?,
        &stored,
        GGUF,
    )
}

pub(super) fn parse_with_experts(file: &SmallFile) -> Result<Arc<dyn Architecture>> {
    let stored: Stored = file.json()?;
    let own: Routed = file.json()?;
    let experts: StoredExperts = file.json()?;
    let settings = stored.checked(file, WITH_EXPERTS)?;
    // A window is in all layers or in none.
    let window =
        if stored.use_sliding_window == Some(true) { settings.sliding_window } else { None };
    let step = own.decoder_sparse_step.unwrap_or(1);
    let listed = own.mlp_only_layers.unwrap_or_default();
    check_sizes(file, &[("decoder_sparse_step", step), ("sliding_window", window.unwrap_or(1))])?;
    let is_dense = |layer: &usize| listed.contains(layer) || !(layer + 1).is_multiple_of(step);
    let dense_layers = Vec::from_iter((0..settings.layers).filter(is_dense));
    let windows = vec![window; settings.layers];
    let experts = experts.checked(file, [128, 8], experts.moe_intermediate_size.unwrap_or(768))?;
    let mixture = ExpertSettings { renormalizes: own.norm_topk_prob == Some(true), ..experts }
        .named(["mlp", "gate"]);
    let mut decoder = Llama::plain(settings, windows, StoredRope::of_all_layers(file)?)?;
    if dense_layers.len() < decoder.settings.layers {
        decoder.blocks.sparse =
            Some(Sparse { mixture, dense_layers, has_sinks: false, files: ExpertFiles::Apart });
    }
    with_own_attention(decoder, &stored, GgufForm { architecture: "qwen3moe", ..GGUF })
}

fn with_own_attention(
    mut decoder: Decoder<Llama>,
    stored: &Stored,
    form: GgufForm,
) -> Result<Arc<dyn Architecture>> {
    let (blocks, has_biases) = (&mut decoder.blocks, stored.attention_bias == Some(true));
    (blocks.qkv_bias, blocks.output_bias, blocks.qk_norm) = (has_biases, has_biases, true);
    decoder.exported_as(form).finished()
}
