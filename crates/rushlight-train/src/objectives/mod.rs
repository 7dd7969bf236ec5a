//! The built-in tasks, each an [`Objective`](crate::Objective).

mod chats;
mod classify;
mod distill;
mod dpo;
mod embed;
mod grpo;
mod guided;
mod images;
mod kto;
mod language;
mod multi_label;
mod preferences;
mod regress;
mod tag;
mod texts;
mod windows;

use std::fmt::{self, Display};

use clap::ValueEnum;
use rushlight::Result;
use rushlight_models::{ModelConfig, ModelFiles, ModelKind, Problem};
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub(crate) use self::chats::Chats;
pub use self::classify::Classify;
use self::distill::Distill;
pub use self::dpo::Dpo;
pub use self::embed::{Embed, EmbedBatch};
pub(crate) use self::grpo::{Grpo, Prompts, Rollouts, is_even};
pub use self::images::{ClassifyImages, ImageBatch, Images};
pub use self::kto::Kto;
pub use self::language::{Language, LanguageRows};
pub use self::multi_label::MultiLabel;
pub use self::preferences::{PreferenceBatch, Preferences};
pub use self::regress::Regress;
pub use self::tag::Tag;
pub use self::texts::Texts;
pub(crate) use self::windows::{Document, Windows, even_tokens};
use crate::errors::invalid;
use crate::objective::erased::{AnyObjective, erase};
use crate::{Defaults, Guidance};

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
    /// Its objective for the model of `files` and `config`, unless it needs a run's other settings, as
    /// [`Grpo`] does. Predictions list the `top_k` likeliest labels.
    pub(crate) fn objective(
        self,
        (files, config): (&ModelFiles, &ModelConfig),
        guidance: &Guidance,
        top_k: Option<usize>,
    ) -> Result<Box<dyn AnyObjective>> {
        let beta = || guidance.beta(self).expect("the task has one");
        Ok(match self {
            Self::Text | Self::Chat | Self::Completion => erase(Language),
            Self::Dpo => erase(Dpo::new(beta())),
            Self::Kto => erase(Kto::new(beta())),
            Self::Grpo => {
                return Err(invalid(
                    "--task grpo has no loss to evaluate; give a --grader or a --grader-command",
                ));
            }
            Self::Distill => {
                let teacher = guidance.teacher.as_ref().expect("the settings were checked");
                erase(Distill::open(teacher, guidance.teacher_bits.is_some(), files)?)
            }
            Self::Classify if config.kind() == ModelKind::ImageClassifier => {
                erase(ClassifyImages { top_k })
            }
            Self::Classify => erase(Classify { top_k }),
            Self::MultiLabel => erase(MultiLabel { top_k }),
            Self::Regress => erase(Regress),
            Self::Tag => erase(Tag),
            Self::Embed => erase(Embed),
        })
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

/// For a model that answers well already. The rates are TRL's default, and what its guides give adapters.
fn refining_defaults() -> Defaults {
    Defaults { batch: 8, lr: 1e-6, lora_lr: 1e-5, epochs: 1..=1, dropout: None }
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
