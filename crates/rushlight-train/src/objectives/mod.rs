//! The built-in tasks, each an [`Objective`](crate::Objective).

mod chats;
mod classify;
mod embed;
mod images;
mod language;
mod multi_label;
mod regress;
mod tag;
mod texts;
mod windows;

use std::fmt::{self, Display};

use clap::ValueEnum;
use rushlight_models::{ModelConfig, ModelKind, Problem};
use serde::{Deserialize, Serialize};
use serde_json::Value;

#[cfg(test)]
pub(crate) use self::chats::Chats;
pub use self::classify::Classify;
pub use self::embed::{Embed, EmbedBatch};
pub use self::images::{ClassifyImages, ImageBatch, Images};
pub(crate) use self::language::even_tokens;
pub use self::language::{Language, LanguageRows};
pub use self::multi_label::MultiLabel;
pub use self::regress::Regress;
pub use self::tag::Tag;
pub use self::texts::Texts;
pub(crate) use self::windows::Windows;
use crate::Defaults;
use crate::objective::erased::{AnyObjective, erase};

/// What a model learns from the data.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Task {
    /// Every token of plain text.
    Text,
    /// The assistant's turns, through the chat template.
    Chat,
    /// The completion after each prompt, both as they stand.
    Completion,
    /// The label of each text, pair of texts or image.
    Classify,
    /// The labels that apply to each text or pair, which may be several or none.
    MultiLabel,
    /// The value of each text or pair.
    Regress,
    /// The tag of each word, as for named entities.
    Tag,
    /// Vectors that put each anchor nearest to its positive.
    Embed,
}

impl Display for Task {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl Task {
    /// Its objective for a model of `config`. Predictions list the `top_k` likeliest labels.
    pub(crate) fn objective(
        self,
        config: &ModelConfig,
        top_k: Option<usize>,
    ) -> Box<dyn AnyObjective> {
        match self {
            Self::Text | Self::Chat | Self::Completion => erase(Language),
            Self::Classify if config.kind() == ModelKind::ImageClassifier => {
                erase(ClassifyImages { top_k })
            }
            Self::Classify => erase(Classify { top_k }),
            Self::MultiLabel => erase(MultiLabel { top_k }),
            Self::Regress => erase(Regress),
            Self::Tag => erase(Tag),
            Self::Embed => erase(Embed),
        }
    }

    /// The task that a model's head was trained for. A language model and a bare encoder have none.
    pub(crate) fn of_head(config: &ModelConfig) -> Option<Self> {
        match (config.kind(), config.label_problem()) {
            (ModelKind::Embedder, _) => Some(Self::Embed),
            _ if config.label_names().is_empty() => None,
            (ModelKind::TokenClassifier, _) => Some(Self::Tag),
            (_, Problem::SeveralLabels) => Some(Self::MultiLabel),
            (_, Problem::Value) => Some(Self::Regress),
            _ => Some(Self::Classify),
        }
    }

    /// Whether it predicts tokens.
    pub(crate) fn is_of_language(self) -> bool {
        matches!(self, Self::Text | Self::Chat | Self::Completion)
    }
}

/// For a head with labels on a model of texts.
fn labelling_defaults(config: Option<&ModelConfig>) -> Defaults {
    // Wider models diverge at the rate that narrow ones need.
    let lr = match config.map_or(0, ModelConfig::hidden_size) {
        ..=512 => 2e-4,
        513..=768 => 5e-5,
        _ => 2e-5,
    };
    let lora_lr = if config.is_some_and(ModelConfig::is_decoder) { 2e-4 } else { 1e-3 };
    Defaults { lr, lora_lr, ..Defaults::default() }
}

/// With the fewest digits that give the same f32.
fn number(value: f32) -> Value {
    value.to_string().parse::<f64>().map_or(Value::Null, Value::from)
}
