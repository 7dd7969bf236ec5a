//! The architectures that are built in, by their `model_type`.

mod bert;
mod decoder;
pub(crate) mod decoder_heads;
mod gemma3;
mod gemma4;
mod gpt2;
mod gpt_oss;
mod granite;
mod lfm2;
mod llama;
mod ministral3;
mod mistral;
mod modernbert;
mod phi3;
mod qwen2;
mod qwen3;
mod qwen3_5;
mod resnet;
mod smollm3;
mod vit;
mod wrappers;

use std::sync::Arc;

use rushlight::Result;
use serde_json::{Map, Value};

pub(crate) use self::wrappers::TEXT_CONFIG;
use self::wrappers::{WRAPPERS, Wrapper};
use crate::errors::unsupported;
use crate::small_file::SmallFile;
use crate::{Architecture, ModelKind};

/// A `model_type`, and what reads a config of that type.
pub(crate) type Family<'a> = (&'a str, fn(&SmallFile) -> Result<Arc<dyn Architecture>>);

const BUILT_IN: &[Family<'_>] = &[
    ("gpt2", gpt2::parse),
    ("llama", llama::parse),
    ("mistral", mistral::parse),
    ("qwen2", qwen2::parse),
    ("qwen3", qwen3::parse),
    ("qwen3_vl_text", qwen3::parse_within_vl),
    ("qwen3_moe", qwen3::parse_with_experts),
    ("qwen3_5_text", qwen3_5::parse),
    ("qwen3_5_moe_text", qwen3_5::parse_with_experts),
    ("gpt_oss", gpt_oss::parse),
    ("gemma3_text", gemma3::parse),
    ("gemma4_text", gemma4::parse),
    ("gemma4_unified_text", gemma4::parse_unified),
    ("phi3", phi3::parse),
    ("ministral3", ministral3::parse),
    ("smollm3", smollm3::parse),
    ("granite", granite::parse),
    ("granitemoe", granite::parse_with_experts),
    ("lfm2", lfm2::parse),
    ("bert", |file| bert::parse(file, bert::Family::Bert)),
    ("roberta", |file| bert::parse(file, bert::Family::Roberta)),
    ("distilbert", |file| bert::parse(file, bert::Family::DistilBert)),
    ("xlm-roberta", |file| bert::parse(file, bert::Family::XlmRoberta)),
    ("mpnet", |file| bert::parse(file, bert::Family::MpNet)),
    ("modernbert", modernbert::parse),
    ("resnet", resnet::parse),
    ("vit", vit::parse),
];

fn suits_encoder(kind: ModelKind) -> bool {
    matches!(kind, ModelKind::TextClassifier | ModelKind::TokenClassifier | ModelKind::Embedder)
}

/// Reads `config` by the first family that has its type, the user's `own` coming first. For a
/// multimodal model, it also returns the text model's config.
pub(crate) fn parse(
    file: &SmallFile,
    config: &Map<String, Value>,
    model_type: &str,
    own: &[Family<'_>],
) -> Result<(Arc<dyn Architecture>, Option<SmallFile>)> {
    let is_own = own.iter().any(|(name, _)| *name == model_type);
    if !is_own && let Some(wrapper) = Wrapper::of(model_type, config) {
        let (architecture, text) = wrapper.parse(file, config, own)?;
        return Ok((architecture, Some(text)));
    }
    Ok((parse_plain(file, model_type, own)?, None))
}

fn parse_plain(
    file: &SmallFile,
    model_type: &str,
    own: &[Family<'_>],
) -> Result<Arc<dyn Architecture>> {
    let families = own.iter().chain(BUILT_IN);
    if let Some((_, parse)) = families.clone().find(|(name, _)| *name == model_type) {
        return parse(file);
    }
    let mut names = Vec::from_iter(families.map(|(name, _)| *name));
    names.extend(WRAPPERS.iter().map(|wrapper| wrapper.model_type));
    let last = names.pop().expect("some are built in");
    let problem = format_args!(
        "the architecture \"{model_type}\" is not supported; use a model whose model_type is {} or {last}",
        names.join(", ")
    );
    Err(unsupported(&file.path, problem))
}
