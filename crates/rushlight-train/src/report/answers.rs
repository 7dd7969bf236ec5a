//! A few validation prompts, with the model's answers before, during and after training.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::html::{self, typed};
use crate::answer::Answer;
use crate::data::Prompt;
use crate::measures::shown;
use crate::task::SHOWN_PROMPTS;

/// A longer text keeps half as many from each of its ends.
const MOST_CHARACTERS: usize = 2000;
/// The steps whose graded answers a run keeps.
const MOST_STEPS: usize = 8;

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

/// An answer that a grader scored during a run. Long texts have their middle left out.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[non_exhaustive]
pub struct GradedAnswer {
    /// The step that it was written after, or for.
    pub step: usize,
    /// As in [`AnsweredPrompt`].
    pub prompt: String,
    /// What the model wrote.
    pub answer: String,
    /// What the grader gave that.
    pub grade: f64,
}

impl GradedAnswer {
    /// The first few of a step's.
    pub(crate) fn first_of(
        step: usize,
        prompts: &[&Prompt],
        answers: &[Answer],
        grades: &[f64],
    ) -> Vec<Self> {
        let graded = prompts.iter().zip(answers).zip(grades).take(SHOWN_PROMPTS);
        let shown = graded.map(|((prompt, answer), &grade)| Self {
            step,
            prompt: shortened(&transcript(&prompt.asked)),
            answer: shortened(&answer.text),
            grade,
        });
        shown.collect()
    }

    /// Adds the answers of a `later` step to those `kept`, and thins these out where steps lie closest.
    pub(crate) fn keep(kept: &mut Vec<Self>, later: Vec<Self>) {
        kept.extend(later);
        let mut steps = Vec::from_iter(kept.iter().map(|it| it.step));
        steps.dedup();
        if steps.len() > MOST_STEPS {
            let closest = steps.windows(3).min_by_key(|it| it[2] - it[0]).map(|it| it[1]);
            kept.retain(|it| Some(it.step) != closest);
        }
    }
}

/// Each prompt once, with its answers in the order of their steps.
pub(super) fn graded_table(all: &[GradedAnswer]) -> String {
    let mut sorted = Vec::from_iter(all);
    sorted.sort_by_cached_key(|own| all.iter().position(|first| first.prompt == own.prompt));
    let rows = sorted.chunk_by(|one, other| one.prompt == other.prompt).flat_map(|answers| {
        answers.iter().enumerate().map(|(number, it)| {
            let prompt = if number == 0 { it.prompt.clone() } else { String::new() };
            vec![prompt, format!("{} at step {}", shown("", it.grade), it.step), it.answer.clone()]
        })
    });
    html::table_of_texts(&["Prompt", "Grade", "Answer"], rows)
}

pub(super) fn table(answered: &[AnsweredPrompt], selected_step: usize) -> String {
    let selected = format!("At step {selected_step}");
    let rows = answered.iter().map(|it| {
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
