//! Granite: Llama with factors on its embedding, its branches, its scores and its logits.

use std::sync::Arc;

use rushlight::Result;
use serde::Deserialize;

use super::decoder::Defaults;
use super::llama;
use crate::Architecture;
use crate::config::checks::check_factors;
use crate::files::SmallFile;

const DEFAULTS: Defaults = Defaults { class: "GraniteForCausalLM", ..llama::DEFAULTS };

#[derive(Deserialize)]
struct Own {
    embedding_multiplier: Option<f64>,
    residual_multiplier: Option<f64>,
    attention_multiplier: Option<f64>,
    logits_scaling: Option<f64>,
}

pub(super) fn parse(file: &SmallFile) -> Result<Arc<dyn Architecture>> {
    let (own, mut decoder) = (file.json::<Own>()?, llama::without_windows(file, DEFAULTS)?);
    check_factors(file, &[("logits_scaling", own.logits_scaling)])?;
    decoder.ends.embedding_multiplier = own.embedding_multiplier;
    decoder.ends.logits_scaling = own.logits_scaling;
    decoder.blocks.variations.branch_multiplier = own.residual_multiplier;
    decoder.blocks.variations.attention_scale = own.attention_multiplier.or(Some(1.0));
    decoder.other_classes = ("Granite", false);
    decoder.finished()
}
