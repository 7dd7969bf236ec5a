//! Judges the cells that a layout does not use.

use std::borrow::Cow;
use std::collections::HashSet;

use serde_json::Value;

use super::usual::{
    BESIDE_MESSAGES, CHAT, CLASS, CONTEXT, DERIVED, HEADINGS, HISTORY, INDEX, LABEL, MEDIA,
    OF_MEDIA, OTHER_PARTS, PROMPT, PROVENANCE, REASONING, RESPONSE, SPLIT, TEXT, VALUE, VERDICT,
    is_one_of,
};
use super::{Layout, Purpose, Turns};
use crate::data::table::{Row, same_name};
use crate::data::{Reading, Task, names, record};

const BAD: [&str; 12] = [
    "false",
    "0",
    "0.0",
    "-1",
    "-1.0",
    "no",
    "bad",
    "wrong",
    "incorrect",
    "negative",
    "rejected",
    "undesirable",
];

/// What an unused cell is to its row.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Spare {
    /// Such as an id or a date.
    Aside,
    /// It repeats what is used.
    Copy,
    /// Text under a name that says nothing. A column with that in most rows is part of the example.
    Prose,
    /// Plainly part of the example.
    Part,
    /// It says that the row's answer is a bad one.
    Veto,
    /// It says that the row is for validation or tests.
    HeldOut,
}

/// What the name of an unused column says of its cells.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Suspicion {
    Aside,
    Unknown,
    Part,
    /// A part that is no copy just because the question holds it too.
    Answer,
    /// A part even where the chat names its file, or the user has chosen the columns.
    Media,
    Verdict,
    Split,
    /// A label beside texts that are learned without one. It may be one of their words too.
    Class,
}

impl Layout {
    /// What `name` says of a column, in a table that has `columns` of them.
    pub fn suspicion(
        &self,
        name: &str,
        columns: usize,
        reading: &Reading,
        purpose: Purpose,
    ) -> Suspicion {
        if let Self::Preference { chosen: chat, .. } | Self::Judged { chat, .. } = self {
            return chat.suspicion(name, columns, reading, purpose);
        }
        let has_answers =
            matches!(self, Self::Chat { .. } | Self::Completion { .. } | Self::Similar { .. });
        // Who names the input's column has chosen among them.
        let given = &reading.columns;
        let is_chosen = given.text.is_some()
            || given.prompt.is_some()
            || matches!(self, Self::Words { .. })
            || reading.task == Some(Task::Text)
            || (given.response.is_some() && same_name(name, "rejected"));
        if reading.ignores(name) {
            Suspicion::Aside
        } else if has_answers && is_media(name) {
            Suspicion::Media
        } else if has_answers && is_one_of(name, VERDICT) {
            Suspicion::Verdict
        } else if matches!(self, Self::Similar { .. }) && is_one_of(name, VALUE) {
            Suspicion::Class
        } else if purpose != Purpose::Predict && is_one_of(name, SPLIT) {
            Suspicion::Split
        } else if is_chosen || is_one_of(name, INDEX) || name.to_lowercase().starts_with("original")
        {
            Suspicion::Aside
        } else if purpose == Purpose::Language {
            beside_language(name, has_answers, columns)
        } else {
            beside_text_to_classify(name, reading, purpose)
        }
    }

    /// What the cell `value` of an unused column is to `row`.
    pub fn spare(&self, suspicion: Suspicion, value: &Value, row: &Row) -> Spare {
        let own = texts([value]);
        let is_copy = || {
            let used = match suspicion {
                Suspicion::Answer => texts(self.last_answer(row)),
                _ => texts(self.columns().iter().filter_map(|column| row.get(column))),
            };
            // A list of numbers, such as choices, repeats nothing by sharing digits.
            let is_text = !value.as_array().is_some_and(|items| items.iter().all(Value::is_number));
            is_text && (is_within(&own, &used) || (used.len() > 1 && is_within(&used, &own)))
        };
        match suspicion {
            Suspicion::Verdict if is_bad(value) => Spare::Veto,
            Suspicion::Split if value.as_str().is_some_and(names::is_held_out) => Spare::HeldOut,
            _ if own.is_empty() => Spare::Aside,
            Suspicion::Class | Suspicion::Media => Spare::Part,
            Suspicion::Part | Suspicion::Answer if is_copy() => Spare::Copy,
            Suspicion::Part | Suspicion::Answer => Spare::Part,
            Suspicion::Unknown if own.iter().any(|it| is_prose(it)) && !is_copy() => Spare::Prose,
            // Answers that merely open alike would pass for having their prompt in them.
            Suspicion::Unknown
                if own.iter().any(|it| it.contains(' '))
                    && self.finds_prompt_in_texts(row)
                    && !is_copy() =>
            {
                Spare::Prose
            }
            _ => Spare::Aside,
        }
    }

    fn finds_prompt_in_texts(&self, row: &Row) -> bool {
        let Self::Preference { chosen, rejected } = self else { return false };
        matches!(**chosen, Self::Chat { turns: Turns::Listed(_), .. })
            && row.get(rejected).is_some_and(|cell| !record::is_list(cell))
    }

    fn last_answer<'a>(&self, row: &'a Row) -> Option<&'a Value> {
        match self {
            Self::Preference { chosen: chat, .. } | Self::Judged { chat, .. } => {
                chat.last_answer(row)
            }
            Self::Completion { completion: answer, .. }
            | Self::Chat { turns: Turns::Pair { response: Some(answer), .. }, .. } => {
                row.get(answer)
            }
            Self::Chat { turns: Turns::Listed(turns), .. } => match row.get(turns)? {
                Value::Array(turns) => turns.last().filter(|turn| !record::is_question(turn)),
                written => Some(written),
            },
            _ => None,
        }
    }
}

fn beside_language(name: &str, has_answers: bool, columns: usize) -> Suspicion {
    let is_class = is_one_of(name, CLASS) || (columns == 2 && is_one_of(name, LABEL));
    if has_answers && (is_one_of(name, RESPONSE) || is_one_of(name, DERIVED)) {
        Suspicion::Answer
    } else if is_part(name) {
        Suspicion::Part
    } else if is_class && !has_answers {
        Suspicion::Class
    } else if is_one_of(name, HEADINGS) || is_one_of(name, PROVENANCE) {
        Suspicion::Aside
    } else {
        Suspicion::Unknown
    }
}

fn beside_text_to_classify(name: &str, reading: &Reading, purpose: Purpose) -> Suspicion {
    let is_label =
        is_one_of(name, LABEL) || reading.columns.label.iter().any(|it| same_name(name, it));
    // Such as `product_title`.
    let noun = name.rsplit(['_', ' ', '-']).next().unwrap_or(name);
    match purpose {
        Purpose::Predict if is_label || is_one_of(name, RESPONSE) => Suspicion::Aside,
        _ if is_one_of(name, PROVENANCE) => Suspicion::Aside,
        // Beside a label, a `target` is what the text takes a stance on.
        _ if is_part(name) || is_one_of(noun, HEADINGS) => Suspicion::Part,
        // The model has learned from one text, so notes beside it are nothing to it.
        Purpose::Predict => Suspicion::Aside,
        _ if is_label => Suspicion::Aside,
        _ => Suspicion::Unknown,
    }
}

pub(crate) fn is_media(name: &str) -> bool {
    match name.split_once(['_', ' ', '-']) {
        Some((noun, suffix)) => is_one_of(noun, MEDIA) && is_one_of(suffix, OF_MEDIA),
        None => is_one_of(name, MEDIA),
    }
}

/// Whether `name` is a usual one for a part of an example, or one such as `sentence2` or `option_a`.
fn is_part(name: &str) -> bool {
    let unnumbered = name.trim_end_matches(|c: char| c.is_ascii_digit());
    let unlettered =
        name.rsplit_once('_').filter(|(_, letter)| letter.len() == 1).map_or(name, |it| it.0);
    let parts =
        [TEXT, CHAT, PROMPT, RESPONSE, DERIVED, CONTEXT, HISTORY, REASONING, OTHER_PARTS, MEDIA];
    let mut parts = parts.iter().chain(&BESIDE_MESSAGES);
    parts.any(|names| is_one_of(unnumbered, names) || is_one_of(unlettered, names))
}

fn texts<'a>(values: impl IntoIterator<Item = &'a Value>) -> Vec<Cow<'a, str>> {
    let (mut waiting, mut texts) = (Vec::from_iter(values), Vec::new());
    while let Some(value) = waiting.pop() {
        match value {
            Value::String(text) if !text.trim().is_empty() => texts.push(text.trim().into()),
            Value::Number(_) | Value::Bool(_) => texts.push(value.to_string().into()),
            Value::Array(values) => waiting.extend(values),
            Value::Object(values) => waiting.extend(values.values()),
            _ => {}
        }
    }
    texts
}

fn is_within(parts: &[Cow<'_, str>], wholes: &[Cow<'_, str>]) -> bool {
    // The copy of a long list has the same items, which then need no search.
    let mut found = HashSet::<_>::from_iter(wholes);
    parts.iter().all(|part| !found.insert(part) || wholes.iter().any(|it| it.contains(&**part)))
}

fn is_bad(verdict: &Value) -> bool {
    let text = verdict.as_str().map_or_else(|| verdict.to_string(), str::to_lowercase);
    BAD.contains(&text.trim())
}

/// Whether `text` reads like a sentence, unlike a name, a date or an address.
fn is_prose(text: &str) -> bool {
    let words = || text.split_whitespace().take(50);
    let ordinary = words().filter(|word| word.starts_with(char::is_lowercase)).count();
    // Many scripts have no capitals, and some have no spaces.
    let is_caseless = |c: &char| c.is_alphabetic() && !c.is_lowercase() && !c.is_uppercase();
    match words().count() {
        10.. => true,
        3.. if ordinary >= 2 => true,
        _ => text.chars().take(200).filter(is_caseless).count() >= 8,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_is_within_another_if_each_item_is_or_is_part_of_one() {
        let wholes = Vec::from_iter((0..50_000).map(|at| Cow::from(format!("item {at}."))));
        let with = |more: &'static str| [&wholes[..], &[more.into(), more.into()]].concat();
        assert!(is_within(&with("m 7."), &wholes));
        assert!(!is_within(&with("item 50000."), &wholes));
    }

    #[test]
    fn a_column_of_media_is_named_with_or_without_a_suffix() {
        assert!(["image", "Audio", "image_url", "video path"].into_iter().all(is_media));
        assert!(!["path", "image_", "image_caption", "text_url"].into_iter().any(is_media));
    }
}
