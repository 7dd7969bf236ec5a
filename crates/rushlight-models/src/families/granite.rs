//! Granite: Llama with factors on its embedding, its branches, its scores and its logits. It may have experts.

use std::sync::Arc;

use rushlight::Result;
use serde::Deserialize;

use super::decoder::{Decoder, Defaults, Ends, Settings, StoredExperts};
use super::llama::{self, GgufForm, Llama, Sparse};
use crate::checks::check_factors;
use crate::small_file::SmallFile;
use crate::{Architecture, ExpertFiles, GgufLayout};

const DEFAULTS: Defaults = Defaults { class: "GraniteForCausalLM", ..llama::DEFAULTS };
const GGUF: GgufForm = GgufForm { architecture: "granite", finish: add_factors, ..llama::GGUF };

#[derive(Deserialize)]
struct Own {
    embedding_multiplier: Option<f64>,
    residual_multiplier: Option<f64>,
    attention_multiplier: Option<f64>,
    logits_scaling: Option<f64>,
}

pub(super) fn parse(file: &SmallFile) -> Result<Arc<dyn Architecture>> {
    with_factors(file, DEFAULTS)?.exported_as(GGUF).finished()
}

pub(super) fn parse_with_experts(file: &SmallFile) -> Result<Arc<dyn Architecture>> {
    let mut decoder = with_factors(file, Defaults { class: "GraniteMoeForCausalLM", ..DEFAULTS })?;
    let experts =
        file.json::<StoredExperts>()?.checked(file, [8, 2], decoder.settings.intermediate_size)?;
    let mixture = experts.named(["block_sparse_moe", "router"]);
    decoder.blocks.sparse = Some(Sparse {
        mixture,
        dense_layers: Vec::new(),
        has_sinks: false,
        files: ExpertFiles::Granite,
    });
    decoder.exported_as(GgufForm { architecture: "granitemoe", ..GGUF }).finished()
}

fn with_factors(file: &SmallFile, defaults: Defaults) -> Result<Decoder<Llama>> {
    let (own, mut decoder) = (file.json::<Own>()?, llama::without_windows(file, defaults)?);
    check_factors(file, &[("logits_scaling", own.logits_scaling)])?;
    decoder.ends.embedding_multiplier = own.embedding_multiplier;
    decoder.ends.logits_scaling = own.logits_scaling;
    decoder.blocks.variations.branch_multiplier = own.residual_multiplier;
    decoder.blocks.variations.attention_scale = own.attention_multiplier.or(Some(1.0));
    decoder.classifies_texts = false;
    Ok(decoder)
}

fn add_factors(
    blocks: &Llama,
    _: &Settings,
    ends: Ends,
    layout: &mut GgufLayout,
) -> Result<(), String> {
    for (key, factor) in [
        ("embedding_scale", ends.embedding_multiplier),
        ("residual_scale", blocks.variations.branch_multiplier),
        ("attention.scale", blocks.variations.attention_scale),
        ("logit_scale", ends.logits_scaling),
    ] {
        layout.set(key, factor.unwrap_or(1.0));
    }
    Ok(())
}
