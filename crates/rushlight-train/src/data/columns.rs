//! Works out from a table's column names what its rows are.

use std::fmt::{self, Display};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::table::same_name;

// In each list, the first name wins over the others, which rank alike.
const TEXT: &[&str] = &[
    "text",
    "content",
    "sentence",
    "body",
    "document",
    "review",
    "comment",
    "message",
    "tweet",
    "utterance",
    "query",
    "article",
    "story",
    "review_text",
    "comment_text",
    "sms",
];
const LABEL: &[&str] =
    &["label", "labels", "category", "class", "intent", "sentiment", "target", "topic", "tag"];
const CHAT: &[&str] = &["messages", "conversations", "conversation", "chat", "dialog", "turns"];
// In these, an earlier name wins.
const PROMPT: &[&str] =
    &["prompt", "instruction", "question", "problem", "query", "input", "inputs", "user"];
const RESPONSE: &[&str] = &[
    "response",
    "completion",
    "output",
    "solution",
    "answer",
    "target",
    "targets",
    "assistant",
    "reply",
];
const CONTEXT: &[&str] = &["input", "context"];
const SYSTEM: &[&str] = &["system", "system_prompt"];
const HISTORY: &[&str] = &["history"];
const TOOLS: &[&str] = &["tools"];
const BOOKKEEPING: &[&str] = &["id", "idx", "index", "Unnamed: 0", "__index_level_0__"];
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
    pub(super) fn likely(&self) -> Vec<String> {
        let mut names = Vec::<String>::new();
        for name in self.given().chain([TEXT, LABEL, CHAT, PROMPT, RESPONSE].concat()) {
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
    Text { text: String },
    Labelled { text: String, label: String },
    Chat { turns: Turns, system: Option<String>, tools: Option<String> },
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Turns {
    Listed(String),
    Pair { history: Option<String>, prompt: String, context: Option<String>, response: String },
}

impl Layout {
    /// The error says what is missing, and which columns there are.
    pub fn guess(names: &[&str], given: &Columns, purpose: Purpose) -> Result<Self, String> {
        let header = Header(names);
        let layout = match purpose {
            Purpose::Language => header.for_language(given),
            Purpose::Classify => header.for_classifier(given),
            Purpose::Predict => header.text_to_classify(given).map(|text| Self::Text { text }),
        };
        let layout =
            layout.map_err(|problem| format!("{problem}. The columns are {}", listed(names)))?;
        let used = layout.columns();
        for name in &used {
            if names.iter().filter(|other| *other == name).count() > 1 {
                return Err(format!("two columns are named {name:?}; rename one"));
            }
            if used.iter().filter(|other| *other == name).count() > 1 {
                return Err(format!("the column {name:?} is named for two uses; give two columns"));
            }
        }
        Ok(layout)
    }

    /// A language model's one column holds chats if its first value is one, whatever its name, and
    /// a given column may hold plain text under a chat's name. `values` go with `names`.
    pub fn by_content(self, names: &[&str], values: &[Value], given: &Columns) -> Self {
        let first = |column: &str| values.get(names.iter().position(|name| *name == column)?);
        let is_prose = |text: &str| !text.is_empty() && !text.trim_start().starts_with('[');
        let is_chat = |list: &Vec<Value>| list.iter().all(Value::is_object);
        match self {
            Self::Text { text } if first(&text).and_then(Value::as_array).is_some_and(is_chat) => {
                Header(names).chat(Turns::Listed(text))
            }
            Self::Chat { turns: Turns::Listed(text), .. }
                if given.text.is_some()
                    && first(&text).and_then(Value::as_str).is_some_and(is_prose) =>
            {
                Self::Text { text }
            }
            layout => layout,
        }
    }

    pub fn columns(&self) -> Vec<&str> {
        let names = match self {
            Self::Text { text } => vec![Some(text)],
            Self::Labelled { text, label } => vec![Some(text), Some(label)],
            Self::Chat { turns: Turns::Listed(turns), system, tools } => {
                vec![Some(turns), system.as_ref(), tools.as_ref()]
            }
            Self::Chat {
                turns: Turns::Pair { history, prompt, context, response },
                system,
                tools,
            } => {
                vec![
                    history.as_ref(),
                    Some(prompt),
                    context.as_ref(),
                    Some(response),
                    system.as_ref(),
                    tools.as_ref(),
                ]
            }
        };
        names.into_iter().flatten().map(String::as_str).collect()
    }
}

impl Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Text { text } => write!(f, "text in {text:?}"),
            Self::Labelled { text, label } => {
                write!(f, "texts in {text:?} with labels in {label:?}")
            }
            Self::Chat { turns, system, .. } => {
                match turns {
                    Turns::Listed(turns) => write!(f, "chats in {turns:?}")?,
                    Turns::Pair { history, prompt, context, response } => {
                        history
                            .iter()
                            .try_for_each(|name| write!(f, "earlier turns in {name:?}, then "))?;
                        let context = context.as_ref().map(|name| format!(" and {name:?}"));
                        let context = context.unwrap_or_default();
                        write!(f, "prompts in {prompt:?}{context} with responses in {response:?}")?
                    }
                }
                system.iter().try_for_each(|name| write!(f, ", after system prompts in {name:?}"))
            }
        }
    }
}

/// A column of `names` that looks like a classifier's label.
pub(super) fn label_among(names: &[&str]) -> Option<String> {
    Header(names).first_of(LABEL, &[])
}

/// Whether `name` is that of a column which only some chats fill.
pub(super) fn is_optional(name: &str) -> bool {
    [CONTEXT, HISTORY, SYSTEM, TOOLS].iter().any(|usual| is_one_of(name, usual))
}

struct Header<'a>(&'a [&'a str]);

impl Header<'_> {
    fn for_language(&self, given: &Columns) -> Result<Layout, String> {
        if given.label.is_some() {
            return Err("a language model takes no --label-column; train a classifier from an encoder such as \
                        sentence-transformers/all-MiniLM-L6-v2, or name the label with --response-column"
                .into());
        }
        let [text, prompt, response] =
            [&given.text, &given.prompt, &given.response].map(|name| self.named(name));
        let (text, prompt, response) = (text?, prompt?, response?);
        let is_pair = prompt.is_some() || response.is_some();
        let chat = |turns| Ok(self.chat(turns));
        match text {
            Some(_) if is_pair => {
                return Err(
                    "give --text-column, or --prompt-column with --response-column, but not both"
                        .into(),
                );
            }
            Some(text) if is_one_of(&text, CHAT) => return chat(Turns::Listed(text)),
            Some(text) => return Ok(Layout::Text { text }),
            None => {}
        }
        if !is_pair && let Some(turns) = self.first_of(CHAT, &[]) {
            return chat(Turns::Listed(turns));
        }
        let is_prompt_given = prompt.is_some();
        let mut prompt = prompt.or_else(|| self.first_of(PROMPT, &[&response]));
        let mut response = response.or_else(|| self.first_of(RESPONSE, &[&prompt]));
        if is_pair {
            prompt = prompt.or_else(|| self.only_other(&response));
            response = response.or_else(|| self.only_other(&prompt));
        }
        // A named column is taken as it is, unless it is Alpaca's, which means little alone.
        let is_alpaca = prompt.as_ref().is_some_and(|name| same_name(name, "instruction"));
        let context =
            self.first_of(CONTEXT, &[&prompt, &response]).filter(|_| is_alpaca || !is_prompt_given);
        let history = self.first_of(HISTORY, &[&response]).filter(|_| is_alpaca);
        match (prompt, response) {
            (Some(prompt), Some(response)) => chat(Turns::Pair { history, prompt, context, response }),
            _ if is_pair => Err("name both --prompt-column and --response-column".into()),
            _ if self.first_of(&["role"], &[]).is_some() => {
                Err("each row is a single message; put a chat's messages in a list named \"messages\"".into())
            }
            _ => match self.one_of(TEXT, "--text-column", &None)?.or_else(|| self.only_other(&None)) {
                Some(text) => Ok(Layout::Text { text }),
                None => Err("no column is plainly the text; name it with --text-column, or give --prompt-column and --response-column".into()),
            },
        }
    }

    fn chat(&self, turns: Turns) -> Layout {
        Layout::Chat { turns, system: self.first_of(SYSTEM, &[]), tools: self.first_of(TOOLS, &[]) }
    }

    fn for_classifier(&self, given: &Columns) -> Result<Layout, String> {
        let (text, label) = self.text_and_label(given)?;
        let label = match label {
            Some(label) => Some(label),
            None => self.one_of(LABEL, "--label-column", &text)?,
        };
        let label = label.or_else(|| text.as_ref().and_then(|_| self.only_other(&text)));
        match (text.or_else(|| label.as_ref().and_then(|_| self.only_other(&label))), label) {
            (Some(text), Some(label)) => Ok(Layout::Labelled { text, label }),
            (Some(_), None) => Err("no column is plainly the label, which a classifier needs; name it with --label-column".into()),
            (None, Some(_)) => Err(NO_TEXT.into()),
            (None, None) => Err("no columns are plainly the text and the label; name them with --text-column and \
                                 --label-column, or add a header if the file has none"
                .into()),
        }
    }

    fn text_to_classify(&self, given: &Columns) -> Result<String, String> {
        // The rows to label need not have the label's column.
        let label = self.named(&given.label).ok().flatten().or_else(|| label_among(self.0));
        let (text, _) = self.text_and_label(&Columns { label: None, ..given.clone() })?;
        text.or_else(|| self.only_other(&label)).ok_or_else(|| NO_TEXT.into())
    }

    /// The text if it is given or has a usual name, and the label if it is given.
    fn text_and_label(&self, given: &Columns) -> Result<(Option<String>, Option<String>), String> {
        if given.prompt.is_some() || given.response.is_some() {
            return Err(
                "this model is a classifier, which takes --text-column and --label-column; \
                        for prompts and responses use a language model"
                    .into(),
            );
        }
        let label = self.named(&given.label)?;
        match self.named(&given.text)? {
            None => Ok((self.one_of(TEXT, "--text-column", &label)?, label)),
            text => Ok((text, label)),
        }
    }

    fn find(&self, wanted: &str) -> Option<String> {
        let exact = self.0.iter().find(|name| **name == wanted);
        exact
            .or_else(|| self.0.iter().find(|name| same_name(name, wanted)))
            .map(|&name| name.to_owned())
    }

    fn named(&self, given: &Option<String>) -> Result<Option<String>, String> {
        let Some(given) = given else { return Ok(None) };
        let missing = || format!("there is no column {given:?}{}", suggestion(given, self.0));
        self.find(given).map(Some).ok_or_else(missing)
    }

    fn first_of(&self, usual: &[&str], taken: &[&Option<String>]) -> Option<String> {
        usual
            .iter()
            .map(|name| self.find(name))
            .find(|name| name.is_some() && !taken.contains(&name))?
    }

    /// The column with the first of the `usual` names, or else the only one with any of them.
    fn one_of(
        &self,
        usual: &[&str],
        flag: &str,
        taken: &Option<String>,
    ) -> Result<Option<String>, String> {
        let found: Vec<_> =
            usual.iter().filter_map(|name| self.first_of(&[name], &[taken])).collect();
        match &found[..] {
            [one, other, ..] if !same_name(one, usual[0]) => Err(format!(
                "both {one:?} and {other:?} could be the {}; choose with {flag}",
                usual[0]
            )),
            _ => Ok(found.into_iter().next()),
        }
    }

    /// The one column that is left beside `taken`, if it has a name rather than a first row's text.
    fn only_other(&self, taken: &Option<String>) -> Option<String> {
        let mut others = self
            .0
            .iter()
            .filter(|name| Some(**name) != taken.as_deref() && !is_one_of(name, BOOKKEEPING));
        let is_name =
            |name: &str| name.split_whitespace().count() <= 3 && !name.contains(['.', '?', '!']);
        let only = others.next().filter(|name| others.next().is_none() && is_name(name));
        only.map(|&name| name.to_owned())
    }
}

const NO_TEXT: &str = "no column is plainly the text; name it with --text-column";

fn is_one_of(name: &str, usual: &[&str]) -> bool {
    usual.iter().any(|usual| same_name(name, usual))
}

/// Such as ` (did you mean "text"?)`, or nothing if no name is close.
pub(super) fn suggestion(mistyped: &str, names: &[impl AsRef<str>]) -> String {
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
pub(super) fn listed(names: &[impl AsRef<str>]) -> String {
    let quoted = |name: &str| format!("{:?}", name.chars().take(60).collect::<String>());
    let shown: Vec<_> = names.iter().take(MOST_LISTED).map(|name| quoted(name.as_ref())).collect();
    match names.len() - shown.len() {
        0 if shown.is_empty() => "none".into(),
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}
