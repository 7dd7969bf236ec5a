//! What the columns of a table mean.

mod guess;
mod labelled;
mod preferred;
mod spare;
mod usual;

use std::fmt::{self, Display};

use clap::Args;
use serde::{Deserialize, Serialize};

pub(crate) use self::preferred::judgement_among;
pub(crate) use self::spare::{Spare, Suspicion, is_media};
use self::usual::{
    ANCHOR, BESIDE_MESSAGES, CHAT, CONTEXT, DERIVED, FINAL_ANSWER, HISTORY, LABEL, PAIRS, POSITIVE,
    PREFERENCES, PROMPT, REASONING, RESPONSE, SUBJECT, TAGS, TEXT, WORDS, is_one_of,
};
use super::table::same_name;
use super::{Reading, Task};

const MOST_LISTED: usize = 30;

/// Names the columns of a table, where guessing would fail or err.
///
/// Case, spaces, hyphens and underscores in a name do not matter.
#[derive(Args, Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Columns {
    /// The column with the text, the words or the anchor, or with a chat's messages.
    #[arg(id = "text_column", long = "text-column", value_name = "NAME", conflicts_with_all = ["prompt_column", "response_column"])]
    #[serde(rename = "text_column")]
    pub text: Option<String>,
    /// The column with the second text of a pair, or with the positive of an anchor.
    #[arg(id = "pair_column", long = "pair-column", value_name = "NAME")]
    #[serde(rename = "pair_column")]
    pub pair: Option<String>,
    /// The column with a text that an anchor should be far from, or with the rejected answer.
    #[arg(id = "negative_column", long = "negative-column", value_name = "NAME")]
    #[serde(rename = "negative_column")]
    pub negative: Option<String>,
    /// The column with the label, the labels, the value or the tags, or that says whether an answer is good.
    #[arg(id = "label_column", long = "label-column", value_name = "NAME")]
    #[serde(rename = "label_column")]
    pub label: Option<String>,
    /// The column with what the user says.
    #[arg(id = "prompt_column", long = "prompt-column", value_name = "NAME")]
    #[serde(rename = "prompt_column")]
    pub prompt: Option<String>,
    /// The column with what the model should answer.
    #[arg(id = "response_column", long = "response-column", value_name = "NAME")]
    #[serde(rename = "response_column")]
    pub response: Option<String>,
}

impl Columns {
    fn given(&self) -> impl Iterator<Item = &str> {
        [&self.text, &self.pair, &self.negative, &self.label, &self.prompt, &self.response]
            .into_iter()
            .flatten()
            .map(String::as_str)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.given().next().is_none()
    }

    /// The names that a header is likely to hold, each once.
    pub(crate) fn likely(&self, asked: &Asked) -> Vec<String> {
        let (mut names, mut usual) =
            (Vec::<String>::new(), [TEXT, LABEL, CHAT, PROMPT, RESPONSE, DERIVED].concat());
        if asked.purpose != Purpose::Language {
            usual.extend([PAIRS.as_flattened(), ANCHOR, POSITIVE, WORDS, TAGS].concat());
        } else if asked.may_prefer || asked.task == Some(Task::Dpo) {
            usual.extend(PREFERENCES.as_flattened());
        }
        for name in self.given().chain(asked.columns.iter().map(String::as_str)).chain(usual) {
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
                tags.iter().try_for_each(|tags| write!(f, " with tags in {tags:?}"))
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
                history
                    .iter()
                    .try_for_each(|name| write!(f, "earlier turns in {name:?}, then "))?;
                write!(f, "prompts in {prompt:?}")?;
                context.iter().try_for_each(|name| write!(f, " and {name:?}"))?;
                let Some(response) = response else { return Ok(()) };
                write!(f, " with ")?;
                reasoning.iter().try_for_each(|name| write!(f, "reasoning in {name:?} and "))?;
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
