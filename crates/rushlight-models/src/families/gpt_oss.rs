//! gpt-oss: Llama with experts, biases, a sink in each head, and a window in every other layer.

use std::sync::Arc;

use rushlight::Result;
use serde::Deserialize;

use super::decoder::{Defaults, Ends, Settings, Stored, StoredExperts};
use super::llama::{self, GgufForm, Llama, Sparse};
use crate::checks::check_factors;
use crate::export::{GgufLayout, Ropes};
use crate::layers::{ExpertSettings, StoredRope};
use crate::small_file::SmallFile;
use crate::{Architecture, ExpertFiles};

const DEFAULTS: Defaults = Defaults {
    class: "GptOssForCausalLM",
    vocab_size: 201_088,
    hidden_size: 2880,
    intermediate_size: 2880,
    num_hidden_layers: 36,
    num_attention_heads: 64,
    num_key_value_heads: Some(8),
    head_dim: Some(64),
    max_position_embeddings: 131_072,
    rms_norm_eps: 1e-5,
    sliding_window: Some(128),
    ..llama::DEFAULTS
};
const GGUF: GgufForm = GgufForm {
    architecture: "gpt-oss",
    ropes: Ropes { rounds_blend: true, ..Ropes::YARN },
    interleaves_heads: false,
    takes_biases: true,
    has_windows: true,
    finish: add_window,
};

#[derive(Deserialize)]
struct Own {
    swiglu_alpha: Option<f64>,
    swiglu_limit: Option<f64>,
    rope_parameters: Option<serde_json::Value>,
    rope_scaling: Option<serde_json::Value>,
}

pub(super) fn parse(file: &SmallFile) -> Result<Arc<dyn Architecture>> {
    let (mut stored, own): (Stored, Own) = (file.json()?, file.json()?);
    (stored.hidden_act, stored.attention_bias) = (None, stored.attention_bias.or(Some(true)));
    let settings = stored.checked(file, DEFAULTS)?;
    let windows = stored.windows(file, &settings, |layer| layer.is_multiple_of(2))?;
    let mut rope = StoredRope::of_all_layers(file)?.or("rope_theta", 150_000.0);
    if own.rope_parameters.is_none() && own.rope_scaling.is_none() {
        rope = rope.or("rope_type", "yarn").or("factor", 32.0).or("truncate", false);
        rope = rope.or("original_max_position_embeddings", 4096);
    }
    check_factors(file, &[("swiglu_alpha", own.swiglu_alpha), ("swiglu_limit", own.swiglu_limit)])?;
    let bounded = Some([own.swiglu_alpha.unwrap_or(1.702), own.swiglu_limit.unwrap_or(7.0)]);
    let experts =
        file.json::<StoredExperts>()?.checked(file, [128, 4], settings.intermediate_size)?;
    let mixture = ExpertSettings { bounded, ..experts }.named(["mlp", "router"]);
    let mut decoder = Llama::plain(settings, windows, rope)?;
    decoder.blocks.take_biases(&stored);
    decoder.blocks.sparse = Some(Sparse {
        mixture,
        dense_layers: Vec::new(),
        has_sinks: true,
        files: ExpertFiles::InputsFirst,
    });
    decoder.exported_as(GGUF).finished()
}

fn add_window(
    blocks: &Llama,
    _: &Settings,
    _: Ends,
    layout: &mut GgufLayout,
) -> Result<(), String> {
    let alternate = (0..).zip(&blocks.windows).all(|(layer, it)| it.is_some() == (layer % 2 == 0));
    if !alternate || !blocks.qkv_bias {
        return Err("other layer_types or attention_bias than gpt-oss has".into());
    }
    layout.names = &[("post_attention_layernorm", "post_attention_norm")];
    layout.set("attention.sliding_window", blocks.windows[0].unwrap_or(0));
    Ok(())
}
