//! What the columns of a table mean.

mod guess;
mod spare;
mod usual;

use std::fmt::{self, Display};

use serde::{Deserialize, Serialize};

pub(crate) use self::spare::{Spare, Suspicion};
use self::usual::{
    BESIDE_MESSAGES, CHAT, CONTEXT, DERIVED, HISTORY, LABEL, PROMPT, REASONING, RESPONSE, SUBJECT,
    TEXT, is_one_of,
};
use super::Task;
use super::table::same_name;

const MOST_LISTED: usize = 30;

/// Names the columns of a table, where guessing would fail or err.
///
/// Case, spaces, hyphens and underscores in a name do not matter.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Columns {
    /// The text to learn or to classify, or a chat's list of messages.
    pub text: Option<String>,
    /// A classifier's label.
    pub label: Option<String>,
    /// What the user says.
    pub prompt: Option<String>,
    /// What the model should answer.
    pub response: Option<String>,
}

impl Columns {
    fn given(&self) -> impl Iterator<Item = &str> {
        [&self.text, &self.label, &self.prompt, &self.response]
            .into_iter()
            .flatten()
            .map(String::as_str)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.given().next().is_none()
    }

    /// The names that a header is likely to hold, each once.
    pub(crate) fn likely(&self) -> Vec<String> {
        let mut names = Vec::<String>::new();
        for name in self.given().chain([TEXT, LABEL, CHAT, PROMPT, RESPONSE, DERIVED].concat()) {
            if !names.iter().any(|known| same_name(known, name)) {
                names.push(name.to_owned());
            }
        }
        names
    }
}

/// What the rows are wanted for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Purpose {
    Language,
    Classify,
    Predict,
}

/// The columns that make a row, as the file spells them.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Layout {
    Text {
        text: String,
    },
    Labelled {
        text: String,
        label: String,
    },
    /// Each column `beside` the turns comes after its key in the chat, such as `tools`.
    Chat {
        turns: Turns,
        beside: Vec<(&'static str, String)>,
    },
    /// Chats that have been through a template.
    Rendered {
        text: String,
    },
    Completion {
        prompt: String,
        completion: String,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Turns {
    Listed(String),
    Pair {
        history: Option<String>,
        prompt: String,
        /// What follows the prompt.
        context: Vec<String>,
        reasoning: Option<String>,
        response: String,
    },
}

impl Layout {
    pub fn columns(&self) -> Vec<&str> {
        let names = match self {
            Self::Text { text } | Self::Rendered { text } => vec![text],
            Self::Labelled { text, label } => vec![text, label],
            Self::Completion { prompt, completion } => vec![prompt, completion],
            Self::Chat { turns, beside } => {
                let mut names = match turns {
                    Turns::Listed(turns) => vec![turns],
                    Turns::Pair { history, prompt, context, reasoning, response } => {
                        let asked = history.iter().chain([prompt]).chain(context);
                        asked.chain(reasoning).chain([response]).collect()
                    }
                };
                names.extend(beside.iter().map(|(_, name)| name));
                names
            }
        };
        names.into_iter().map(String::as_str).collect()
    }

    /// What a language model, or a classifier in training, makes of such rows.
    pub fn task(&self) -> Task {
        match self {
            Self::Text { .. } => Task::Text,
            Self::Labelled { .. } => Task::Classify,
            Self::Chat { .. } | Self::Rendered { .. } => Task::Chat,
            Self::Completion { .. } => Task::Completion,
        }
    }
}

impl Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Text { text } => write!(f, "text in {text:?}"),
            Self::Labelled { text, label } => {
                write!(f, "texts in {text:?} with labels in {label:?}")
            }
            Self::Rendered { text } => write!(f, "chats in {text:?} that are rendered already"),
            Self::Completion { prompt, completion } => {
                write!(f, "prompts in {prompt:?} with completions in {completion:?}")
            }
            Self::Chat { turns, beside } => {
                write!(f, "{turns}")?;
                beside.iter().try_for_each(|(key, name)| match *key {
                    "system" => write!(f, ", after system prompts in {name:?}"),
                    _ => write!(f, ", with {name:?}"),
                })
            }
        }
    }
}

impl Display for Turns {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Listed(turns) => write!(f, "chats in {turns:?}"),
            Self::Pair { history, prompt, context, reasoning, response } => {
                history
                    .iter()
                    .try_for_each(|name| write!(f, "earlier turns in {name:?}, then "))?;
                write!(f, "prompts in {prompt:?}")?;
                context.iter().try_for_each(|name| write!(f, " and {name:?}"))?;
                write!(f, " with ")?;
                reasoning.iter().try_for_each(|name| write!(f, "reasoning in {name:?} and "))?;
                write!(f, "responses in {response:?}")
            }
        }
    }
}

/// Whether `name` is that of a column which only some chats fill.
pub(super) fn is_optional(name: &str) -> bool {
    let optional = [CONTEXT, SUBJECT, HISTORY, REASONING];
    optional.iter().chain(&BESIDE_MESSAGES).any(|usual| is_one_of(name, usual))
}

/// Such as ` (did you mean "text"?)`, or nothing if no name is close.
pub(crate) fn suggestion(mistyped: &str, names: &[impl AsRef<str>]) -> String {
    let mistyped = mistyped.to_lowercase();
    let names = names.iter().map(AsRef::as_ref).filter(|name| name.len() <= 2 * mistyped.len() + 8);
    let scored = names.map(|name| {
        (strsim::normalized_damerau_levenshtein(&mistyped, &name.to_lowercase()), name)
    });
    match scored.max_by(|one, other| one.0.total_cmp(&other.0)) {
        Some((likeness, name)) if likeness >= 0.6 => format!(" (did you mean {name:?}?)"),
        _ => String::new(),
    }
}

/// The first names, each quoted and kept short.
pub(crate) fn listed(names: &[impl AsRef<str>]) -> String {
    let quoted = |name: &str| format!("{:?}", name.chars().take(60).collect::<String>());
    let shown: Vec<_> = names.iter().take(MOST_LISTED).map(|name| quoted(name.as_ref())).collect();
    match names.len() - shown.len() {
        0 if shown.is_empty() => "none".into(),
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}
