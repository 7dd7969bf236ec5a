//! A few validation prompts, with the model's answers before and after training.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Summary;
use super::html::{self, typed};
use crate::data::Prompt;

/// A longer text keeps half as many from each of its ends.
const MOST_CHARACTERS: usize = 2000;

/// A validation prompt and its answers. Long texts have their middle left out.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[non_exhaustive]
pub struct AnsweredPrompt {
    /// Its text, or each of its messages after its role.
    pub prompt: String,
    /// The row's own answer, if it has one.
    pub expected: Option<String>,
    /// The answer of the starting weights.
    pub before: Option<String>,
    /// The answer of the selected weights.
    pub selected: Option<String>,
}

impl AnsweredPrompt {
    /// Each of `prompts` that has an answer in either list.
    pub(crate) fn list(prompts: &[Prompt], before: &[String], selected: &[String]) -> Vec<Self> {
        let answered = prompts.iter().take(before.len().max(selected.len()));
        let shown = answered.enumerate().map(|(row, prompt)| Self {
            prompt: shortened(&transcript(&prompt.asked)),
            expected: prompt.answer.as_deref().map(shortened),
            before: before.get(row).map(|text| shortened(text)),
            selected: selected.get(row).map(|text| shortened(text)),
        });
        shown.collect()
    }
}

pub(super) fn table(summary: &Summary) -> String {
    let selected = format!("At step {}", summary.selected_step);
    let rows = summary.answers.iter().map(|it| {
        let answers = [&it.expected, &it.before, &it.selected].map(Option::as_deref);
        [Some(&*it.prompt)]
            .into_iter()
            .chain(answers)
            .map(|text| text.unwrap_or("—").to_owned())
            .collect()
    });
    html::table_of_texts(&["Prompt", "Right answer", "Before training", &selected], rows)
}

fn transcript(asked: &Value) -> String {
    let Value::Array(messages) = asked else { return typed(asked) };
    let turn = |message: &Value| match &message["content"] {
        Value::Null => message.to_string(),
        content => format!("{}: {}", typed(&message["role"]), typed(content)),
    };
    Vec::from_iter(messages.iter().map(turn)).join("\n")
}

fn shortened(text: &str) -> String {
    let characters = Vec::from_iter(text.chars());
    if characters.len() <= MOST_CHARACTERS {
        return text.to_owned();
    }
    let (start, end) = (..MOST_CHARACTERS / 2, characters.len() - MOST_CHARACTERS / 2..);
    format!("{} […] {}", String::from_iter(&characters[start]), String::from_iter(&characters[end]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_text_keeps_both_of_its_ends() {
        let half = |letter: &str| letter.repeat(MOST_CHARACTERS / 2);
        let (start, end) = (half("ä"), half("語"));
        assert_eq!(shortened(&format!("{start}{end}")), format!("{start}{end}"));
        assert_eq!(shortened(&format!("{start}x{end}")), format!("{start} […] {end}"));
    }
}
