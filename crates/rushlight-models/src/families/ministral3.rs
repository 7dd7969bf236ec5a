//! Ministral 3: Mistral with queries that grow with their position, past the context that it was first trained for.

use std::sync::Arc;

use rushlight::Result;
use serde_json::{Value, json};

use super::decoder::{Defaults, Ends, Settings, Stored};
use super::llama::{self, GgufForm, Llama};
use crate::Architecture;
use crate::checks::check_sizes;
use crate::errors::invalid;
use crate::export::{GgufLayout, Ropes};
use crate::layers::StoredRope;
use crate::small_file::SmallFile;

const DEFAULTS: Defaults = Defaults {
    class: "Ministral3ForCausalLM",
    vocab_size: 131_072,
    intermediate_size: 14_336,
    num_hidden_layers: 34,
    num_key_value_heads: Some(8),
    head_dim: Some(128),
    max_position_embeddings: 262_144,
    rms_norm_eps: 1e-5,
    pad_token_id: Some(11),
    ..llama::DEFAULTS
};
const GGUF: GgufForm = GgufForm {
    architecture: "mistral3",
    ropes: Ropes { own_blend: true, ..llama::GGUF.ropes },
    finish: add_growth,
    ..llama::GGUF
};
const GROWTH: &str = "llama_4_scaling_beta";

pub(super) fn parse(file: &SmallFile) -> Result<Arc<dyn Architecture>> {
    let mut stored: Stored = file.json()?;
    stored.layer_types = None;
    let settings = stored.checked(file, DEFAULTS)?;
    let windows = stored.windows(file, &settings, |_| true)?;
    let (config, mut rope) = (file.json::<Value>()?, StoredRope::of_all_layers(file)?);
    if config["rope_parameters"].is_null() && config["rope_scaling"].is_null() {
        let usual = json!({
            "rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, "mscale": 1.0, "mscale_all_dim": 1.0,
            "original_max_position_embeddings": 16_384, GROWTH: 0.1,
        });
        rope.own = usual.as_object().cloned().unwrap_or_default();
    }
    let Some(beta) = rope.own.get(GROWTH).and_then(Value::as_f64) else {
        return Err(invalid(
            &file.path,
            format_args!("rope_parameters needs a number for {GROWTH}"),
        ));
    };
    let span = rope.original_context().unwrap_or(settings.max_position_embeddings);
    check_sizes(file, &[("original_max_position_embeddings", span)])?;
    let mut decoder = Llama::plain(settings, windows, rope)?;
    decoder.blocks.variations.query_growth = Some((beta, span));
    decoder.exported_as(GGUF).finished()
}

fn add_growth(
    blocks: &Llama,
    _: &Settings,
    _: Ends,
    layout: &mut GgufLayout,
) -> Result<(), String> {
    if let Some((growth, span)) = blocks.variations.query_growth {
        layout.set("attention.temperature_scale", growth);
        layout.set("rope.scaling.original_context_length", span);
    }
    Ok(())
}
