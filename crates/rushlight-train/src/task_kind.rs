//! The names of the built-in tasks, and what follows from a name alone.

use std::fmt::{self, Display};

use clap::ValueEnum;
use rushlight_models::{ModelConfig, ModelKind, Problem};
use serde::{Deserialize, Serialize};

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
    /// Which of two answers is the better.
    Dpo,
    /// Whether each answer is a good one.
    Kto,
    /// Which of its own answers a grader rewards.
    Grpo,
    /// What a teacher predicts at each scored token.
    Distill,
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
            || self.is_of_preferences()
            || self.takes_any_text()
    }

    pub(crate) fn is_of_preferences(self) -> bool {
        matches!(self, Self::Dpo | Self::Kto)
    }

    /// Whether its rows are those of `text`, `chat` or `completion`, so that no columns imply it.
    pub(crate) fn takes_any_text(self) -> bool {
        matches!(self, Self::Grpo | Self::Distill)
    }
}
