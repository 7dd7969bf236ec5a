//! Judges the cells that a layout does not use.

use serde_json::Value;

use super::usual::{
    BESIDE_MESSAGES, CHAT, CLASS, CONTEXT, DERIVED, HEADINGS, HISTORY, INDEX, LABEL, OTHER_PARTS,
    PROMPT, PROVENANCE, REASONING, RESPONSE, TEXT, VERDICT, is_one_of,
};
use super::{Layout, Purpose};
use crate::data::table::{Row, same_name};
use crate::data::{Reading, Task};

const BAD: [&str; 11] = [
    "false",
    "0",
    "0.0",
    "-1",
    "-1.0",
    "no",
    "bad",
    "wrong",
    "incorrect",
    "rejected",
    "undesirable",
];

/// What an unused cell is to its row.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Spare {
    /// Such as an id, a date or a copy of what is used.
    Aside,
    /// Text under a name that says nothing. A column with that in most rows is part of the example.
    Prose,
    /// Plainly part of the example.
    Part,
    /// It says that the row's answer is a bad one.
    Veto,
}

/// What the name of an unused column says of its cells.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Suspicion {
    Aside,
    Unknown,
    Part,
    Verdict,
    /// A label beside a language model's text, which may be one of its words too.
    Class,
}

impl Layout {
    pub fn suspicion(&self, name: &str, reading: &Reading, purpose: Purpose) -> Suspicion {
        let is_language = purpose == Purpose::Language;
        let has_answers = matches!(self, Self::Chat { .. } | Self::Completion { .. });
        if reading.ignores(name) {
            return Suspicion::Aside;
        }
        if has_answers && is_one_of(name, VERDICT) {
            return Suspicion::Verdict;
        }
        // Who names the input's column has chosen among them.
        let given = &reading.columns;
        let is_chosen = given.text.is_some()
            || given.prompt.is_some()
            || reading.task == Some(Task::Text)
            || (given.response.is_some() && same_name(name, "rejected"));
        let is_label = is_one_of(name, LABEL) || given.label.iter().any(|it| same_name(name, it));
        // Such as `sentence2`.
        let stem = name.trim_end_matches(|c: char| c.is_ascii_digit());
        let parts =
            [TEXT, CHAT, PROMPT, RESPONSE, DERIVED, CONTEXT, HISTORY, REASONING, OTHER_PARTS];
        let is_answer = purpose == Purpose::Predict && is_one_of(name, RESPONSE);
        if is_chosen || is_answer || (is_label && !is_language) {
            Suspicion::Aside
        } else if parts.iter().chain(&BESIDE_MESSAGES).any(|names| is_one_of(stem, names)) {
            Suspicion::Part
        } else if is_language && !has_answers && is_one_of(name, CLASS) {
            Suspicion::Class
        } else if is_one_of(name, HEADINGS) {
            if is_language { Suspicion::Aside } else { Suspicion::Part }
        } else if is_one_of(name, INDEX) || is_one_of(name, PROVENANCE) {
            Suspicion::Aside
        } else {
            Suspicion::Unknown
        }
    }

    /// What the cell `value` of an unused column is to `row`.
    pub fn spare(&self, suspicion: Suspicion, value: &Value, row: &Row) -> Spare {
        let mut own = Vec::new();
        add_texts(value, &mut own);
        let is_copy = || {
            let mut used = Vec::new();
            self.columns()
                .iter()
                .filter_map(|it| row.get(it))
                .for_each(|it| add_texts(it, &mut used));
            is_within(&own, &used) || (used.len() > 1 && is_within(&used, &own))
        };
        let is_filled = match value {
            Value::Array(items) => !items.is_empty(),
            Value::Number(_) | Value::Bool(_) => true,
            _ => !own.is_empty(),
        };
        match suspicion {
            Suspicion::Verdict if is_bad(value) => Spare::Veto,
            Suspicion::Class if is_filled => Spare::Part,
            Suspicion::Part if is_filled && (own.is_empty() || !is_copy()) => Spare::Part,
            Suspicion::Unknown if own.iter().any(|text| is_prose(text)) && !is_copy() => {
                Spare::Prose
            }
            _ => Spare::Aside,
        }
    }
}

fn add_texts<'a>(value: &'a Value, texts: &mut Vec<&'a str>) {
    match value {
        Value::String(text) if !text.trim().is_empty() => texts.push(text.trim()),
        Value::Array(values) => values.iter().for_each(|value| add_texts(value, texts)),
        Value::Object(values) => values.values().for_each(|value| add_texts(value, texts)),
        _ => {}
    }
}

fn is_within(parts: &[&str], wholes: &[&str]) -> bool {
    parts.iter().all(|part| wholes.iter().any(|whole| whole.contains(part)))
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
    (words().count() >= 3 && ordinary >= 2)
        || text.chars().take(200).filter(is_caseless).count() >= 8
}
