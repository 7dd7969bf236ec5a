//! The architectures that are built in, by their `model_type`.

mod bert;
pub(crate) mod decoder_heads;
mod gpt2;
mod llama;
mod mistral;
mod modernbert;
mod qwen2;
mod qwen3;
mod resnet;
mod vit;

use std::sync::Arc;

use rushlight::Result;

use crate::errors::unsupported;
use crate::files::SmallFile;
use crate::{Architecture, ModelKind};

/// A `model_type`, and what reads a config of that type.
pub(crate) type Family<'a> = (&'a str, fn(&SmallFile) -> Result<Arc<dyn Architecture>>);

const BUILT_IN: [Family<'_>; 13] = [
    ("gpt2", gpt2::parse),
    ("llama", llama::parse),
    ("mistral", mistral::parse),
    ("qwen2", qwen2::parse),
    ("qwen3", qwen3::parse),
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

/// Reads a config by the first family that has its type, the user's `own` coming first.
pub(crate) fn parse(
    file: &SmallFile,
    model_type: &str,
    own: &[Family<'_>],
) -> Result<Arc<dyn Architecture>> {
    let families = own.iter().chain(&BUILT_IN);
    if let Some((_, parse)) = families.clone().find(|(name, _)| *name == model_type) {
        return parse(file);
    }
    let mut names = Vec::from_iter(families.map(|(name, _)| *name));
    let last = names.pop().expect("some are built in");
    let problem = format_args!(
        "the architecture \"{model_type}\" is not supported; use a model whose model_type is {} or {last}",
        names.join(", ")
    );
    Err(unsupported(&file.path, problem))
}
