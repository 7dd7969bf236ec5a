//! Phi-3 and Phi-4: Llama with its layers joined where they share an input, and positions in part of each head.

use std::sync::Arc;

use rushlight::Result;
use serde::Deserialize;
use serde_json::Value;

use super::decoder::{Decoder, Defaults, Stored};
use super::llama::{self, GgufForm, Llama};
use crate::Architecture;
use crate::checks::check_fractions;
use crate::export::Ropes;
use crate::layers::StoredRope;
use crate::small_file::SmallFile;

const DEFAULTS: Defaults = Defaults {
    class: "Phi3ForCausalLM",
    vocab_size: 32_064,
    hidden_size: 3072,
    intermediate_size: 8192,
    max_position_embeddings: 4096,
    rms_norm_eps: 1e-5,
    pad_token_id: Some(32_000),
    ..llama::DEFAULTS
};
const GGUF: GgufForm = GgufForm {
    architecture: "phi3",
    ropes: Ropes { long: true, ..Ropes::YARN },
    interleaves_heads: false,
    takes_biases: false,
    has_windows: false,
    finish: |_, settings, _, _| settings.check_heads_split_width(),
};
const ORIGINAL: &str = "original_max_position_embeddings";

#[derive(Deserialize)]
struct Own {
    resid_pdrop: Option<f64>,
    original_max_position_embeddings: Option<usize>,
    #[serde(default)]
    auto_map: Value,
}

pub(super) fn parse(file: &SmallFile) -> Result<Arc<dyn Architecture>> {
    let (mut stored, own): (Stored, Own) = (file.json()?, file.json()?);
    stored.layer_types = None;
    let settings = stored.checked(file, DEFAULTS)?;
    let windows = stored.windows(file, &settings, |_| true)?;
    let dropout = own.resid_pdrop.unwrap_or(0.0);
    check_fractions(file, &[("resid_pdrop", dropout)])?;

    let mut rope = StoredRope::of_all_layers(file)?;
    let original = own.original_max_position_embeddings.unwrap_or(4096);
    // The first two are its earlier names.
    let is_long = ["su", "yarn", "longrope"].iter().any(|name| rope.kind() == *name);
    if is_long {
        rope.own
            .extend([("rope_type".into(), "longrope".into()), (ORIGINAL.into(), original.into())]);
    }
    let rope = rope.checked_partial(settings.head_dim, settings.max_position_embeddings)?;

    let mut decoder = Decoder::new(settings, Llama::new(windows, rope));
    decoder.blocks.variations.is_joined = true;
    decoder.blocks.variations.branch_dropout = Some(dropout);
    decoder.rereads_past = is_long.then_some(original);
    // Microsoft's folders name their copy of the code that `transformers` has built in.
    let code = own.auto_map["AutoModelForCausalLM"].as_str();
    if code.is_some_and(|code| code.ends_with("modeling_phi3.Phi3ForCausalLM")) {
        decoder.accounts_for = &["auto_map"];
    }
    decoder.exported_as(GGUF).finished()
}
