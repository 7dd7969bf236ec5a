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

use rushlight::Result;
use rushlight_models::{ModelConfig, ModelFiles, ModelKind};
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
use crate::{Defaults, Guidance, Task};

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
