//! What the columns of a table mean.

mod guess;
mod labelled;
mod preferred;
mod spare;
mod usual;

use std::fmt::{self, Display};

pub(crate) use self::preferred::judgement_among;
pub(crate) use self::spare::{Spare, Suspicion, is_media};
use self::usual::{
    ANCHOR, BESIDE_MESSAGES, CHAT, CONTEXT, DERIVED, FINAL_ANSWER, HISTORY, LABEL, PAIRS, POSITIVE,
    PREFERENCES, PROMPT, REASONING, RESPONSE, SUBJECT, TAGS, TEXT, WORDS, is_one_of,
};
use super::table::same_name;
use super::{Columns, Reading, Task};
use crate::errors::listed;

/// The names that a header is likely to hold, each once.
pub(super) fn likely_names(columns: &Columns, asked: &Asked) -> Vec<String> {
    let mut usual = [TEXT, LABEL, CHAT, PROMPT, RESPONSE, DERIVED].concat();
    if asked.purpose != Purpose::Language {
        usual.extend([PAIRS.as_flattened(), ANCHOR, POSITIVE, WORDS, TAGS].concat());
    } else if asked.may_prefer || asked.task == Some(Task::Dpo) {
        usual.extend(PREFERENCES.as_flattened());
    }
    let mut names = Vec::<String>::new();
    for name in columns.given().chain(asked.columns.iter().map(String::as_str)).chain(usual) {
        if !names.iter().any(|known| same_name(known, name)) {
            names.push(name.to_owned());
        }
    }
    names
}

/// What the rows are wanted for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Purpose {
    Language,
    /// Any other task, with its answers.
    Labelled,
    Predict,
}

/// What is known of the rows before they are read.
#[derive(Clone)]
pub(crate) struct Asked {
    pub purpose: Purpose,
    pub task: Option<Task>,
    /// The task that the model has a head for, which decides where the rows do not.
    pub head: Option<Task>,
    /// Whether rows for a language model may turn out to be for another task.
    pub may_switch: bool,
    /// Whether they may turn out to be preferences.
    pub may_prefer: bool,
    /// Whether prompts are to be answered, and so need no response.
    pub is_answering: bool,
    /// The columns that an objective of the user's own reads.
    pub columns: Vec<String>,
}

impl From<Purpose> for Asked {
    fn from(purpose: Purpose) -> Self {
        Self {
            purpose,
            task: None,
            head: None,
            may_switch: false,
            may_prefer: false,
            is_answering: false,
            columns: Vec::new(),
        }
    }
}

/// The columns that make a row, as the file spells them.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Layout {
    Text {
        text: String,
    },
    Labelled {
        text: String,
        pair: Option<String>,
        label: String,
    },
    /// Two texts that are to be labelled.
    Pair {
        text: String,
        pair: String,
    },
    Words {
        words: String,
        tags: Option<String>,
    },
    Similar {
        anchor: String,
        positive: String,
        negatives: Vec<String>,
    },
    /// Those that an objective of the user's own has named.
    Named(Vec<String>),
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
    /// Chats, each with a worse answer beside its own.
    Preference {
        chosen: Box<Layout>,
        rejected: String,
    },
    /// Chats, each with whether its answer is a good one.
    Judged {
        chat: Box<Layout>,
        label: String,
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
        /// Prompts that are to be answered may have none.
        response: Option<String>,
    },
}

impl Layout {
    pub fn columns(&self) -> Vec<&str> {
        let names = match self {
            Self::Text { text } | Self::Rendered { text } => vec![text],
            Self::Labelled { text, pair, label } => {
                [text].into_iter().chain(pair).chain([label]).collect()
            }
            Self::Pair { text, pair } => vec![text, pair],
            Self::Words { words, tags } => [words].into_iter().chain(tags).collect(),
            Self::Similar { anchor, positive, negatives } => {
                [anchor, positive].into_iter().chain(negatives).collect()
            }
            Self::Named(names) => names.iter().collect(),
            Self::Preference { chosen: chat, rejected: last }
            | Self::Judged { chat, label: last } => {
                return [chat.columns(), vec![last]].concat();
            }
            Self::Completion { prompt, completion } => vec![prompt, completion],
            Self::Chat { turns, beside } => {
                let mut names = match turns {
                    Turns::Listed(turns) => vec![turns],
                    Turns::Pair { history, prompt, context, reasoning, response } => {
                        let asked = history.iter().chain([prompt]).chain(context);
                        asked.chain(reasoning).chain(response).collect()
                    }
                };
                names.extend(beside.iter().map(|(_, name)| name));
                names
            }
        };
        names.into_iter().map(String::as_str).collect()
    }

    /// Of `names`, the column with the answer to grade against, unless that is a chat's last turn.
    pub fn right_answer<'a>(&'a self, names: &'a [String], reading: &Reading) -> Option<&'a str> {
        let own = match self {
            Self::Chat { turns: Turns::Pair { response, .. }, .. } => response.as_deref(),
            Self::Completion { completion, .. } => Some(&**completion),
            _ => None,
        };
        let is_free = |name: &&str| {
            !reading.ignores(name) && (own == Some(name) || !self.columns().contains(name))
        };
        let first_of = |usual: &[&str]| {
            let free = || names.iter().map(String::as_str).filter(is_free);
            usual.iter().find_map(|usual| free().find(|name| same_name(name, usual)))
        };
        match self {
            Self::Preference { .. } | Self::Judged { .. } => first_of(FINAL_ANSWER),
            _ if reading.columns.response.is_some() => own,
            Self::Chat { turns: Turns::Listed(_), .. } => first_of(FINAL_ANSWER),
            _ => first_of(FINAL_ANSWER).or(own).or_else(|| first_of(&["chosen", "label"])),
        }
    }

    /// What a model learns from such rows, unless their labels say more.
    pub fn task(&self) -> Task {
        match self {
            Self::Text { .. } => Task::Text,
            Self::Labelled { .. } | Self::Pair { .. } | Self::Named(_) => Task::Classify,
            Self::Words { .. } => Task::Tag,
            Self::Similar { .. } => Task::Embed,
            Self::Chat { .. } | Self::Rendered { .. } => Task::Chat,
            Self::Completion { .. } => Task::Completion,
            Self::Preference { .. } => Task::Dpo,
            Self::Judged { .. } => Task::Kto,
        }
    }
}

impl Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Text { text } => write!(f, "text in {text:?}"),
            Self::Labelled { text, pair: None, label } => {
                write!(f, "texts in {text:?} with labels in {label:?}")
            }
            Self::Labelled { text, pair: Some(pair), label } => {
                write!(f, "pairs in {text:?} and {pair:?} with labels in {label:?}")
            }
            Self::Pair { text, pair } => write!(f, "pairs in {text:?} and {pair:?}"),
            Self::Words { words, tags } => {
                write!(f, "words in {words:?}")?;
                if let Some(tags) = tags {
                    write!(f, " with tags in {tags:?}")?;
                }
                Ok(())
            }
            Self::Similar { anchor, positive, negatives } => {
                write!(f, "anchors in {anchor:?} with positives in {positive:?}")?;
                if negatives.is_empty() {
                    Ok(())
                } else {
                    write!(f, " and negatives in {}", listed(negatives))
                }
            }
            Self::Named(names) => write!(f, "the columns {}", listed(names)),
            Self::Preference { chosen, rejected } => {
                write!(f, "{chosen}, preferred to those in {rejected:?}")
            }
            Self::Judged { chat, label } => write!(f, "{chat}, judged in {label:?}"),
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
                if let Some(name) = history {
                    write!(f, "earlier turns in {name:?}, then ")?;
                }
                write!(f, "prompts in {prompt:?}")?;
                context.iter().try_for_each(|name| write!(f, " and {name:?}"))?;
                let Some(response) = response else { return Ok(()) };
                write!(f, " with ")?;
                if let Some(name) = reasoning {
                    write!(f, "reasoning in {name:?} and ")?;
                }
                write!(f, "responses in {response:?}")
            }
        }
    }
}

/// Whether `name` is that of a column with what a model should say.
pub(super) fn is_answer(name: &str) -> bool {
    [RESPONSE, DERIVED, LABEL, REASONING, FINAL_ANSWER, &["chosen", "rejected"]]
        .iter()
        .any(|names| is_one_of(name, names))
}

/// Whether `name` is that of a column to grade against, also beside a worked solution.
pub(super) fn is_final_answer(name: &str) -> bool {
    is_one_of(name, FINAL_ANSWER)
}

/// Whether `name` is that of a column which only some chats fill.
pub(super) fn is_optional(name: &str) -> bool {
    let optional = [CONTEXT, SUBJECT, HISTORY, REASONING];
    optional.iter().chain(&BESIDE_MESSAGES).any(|usual| is_one_of(name, usual))
}
