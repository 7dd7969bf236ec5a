//! Finds the parts of a chat that do not reach the model.

use std::collections::HashSet;

use rushlight::Result;
use serde_json::Value;

use super::dialect::{MARK, unless_refused};
use super::message::{CALLS, CONTENT, Message, SYSTEM, TOOL, TOOLS};
use super::render::Renderer;
use super::writer::Writer;

/// Fields that say where a message came from. So does any whose name ends in `_id`.
const BOOKKEEPING: [&str; 18] = [
    "cache_control",
    "signature",
    "id",
    "uuid",
    "index",
    "type",
    "status",
    "timestamp",
    "time",
    "date",
    "created",
    "created_at",
    "model",
    "source",
    "lang",
    "language",
    "finish_reason",
    "metadata",
];
/// These only tie a result to its call, as the order of the messages does too.
const LINKS: [&str; 2] = ["name", "tool_call_id"];

/// A field of a chat that the model does not get to see.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Unused {
    /// Such as `reasoning_content` or `tools`, or the role of a message that is left out whole.
    pub field: String,
    /// Whether it is part of the conversation, unlike an id or a date.
    pub is_part: bool,
    /// What the template said, if it refused the chat until the field was left out.
    pub refusal: Option<String>,
}

impl Unused {
    pub(super) fn part(field: &str) -> Self {
        Self { field: field.to_owned(), is_part: true, refusal: None }
    }

    fn other(field: &str, value: &Value) -> Self {
        let is_bookkeeping = BOOKKEEPING.contains(&field) || field.ends_with("_id");
        // A mask is on for what is learned in some tools, and for what is not in others.
        let is_part = field == "mask" || (has_text(value) && !is_bookkeeping);
        Self { is_part, ..Self::part(field) }
    }
}

/// Adds `unused` to `all`, which has each field once.
pub(super) fn note(all: &mut Vec<Unused>, unused: Unused) {
    match all.iter_mut().find(|known| known.field == unused.field) {
        Some(known) => known.is_part |= unused.is_part,
        None => all.push(unused),
    }
}

impl Writer<'_> {
    /// What no prompt and no answer shows of the messages up to the last of `answers`. The text and
    /// the reasoning of those answers are checked where they are written.
    pub fn unused(&self, answers: &[usize]) -> Result<Vec<Unused>> {
        let messages = &self.chat.messages[..=answers[answers.len() - 1]];
        let mut unused = self.unmarked(messages, answers)?;
        let has_place = self.dialect.shows_reasoning || self.knows_think_tags();
        if !has_place && let Some(reasoning) = messages.iter().find_map(|it| it.reasoning.as_ref())
        {
            note(&mut unused, Unused::part(reasoning.field));
        }
        self.add_other_fields(messages, answers, &mut unused)?;

        if !self.chat.tools.is_empty() {
            let mut chat = super::Chat::new(Vec::new());
            chat.variables = self.chat.variables.clone();
            let without = Renderer::new(&self.tokenizer.chat, self.dialect.spelling, &chat);
            let text = |renderer: &Renderer<'_>| match answers[0] {
                0 => renderer.whole(messages),
                first => renderer.prompt(&messages[..first]),
            };
            if text(&self.renderer)? == unless_refused(text(&without))? {
                note(&mut unused, Unused::part(TOOLS));
            }
        }
        for (name, value) in &self.chat.variables {
            if !self.tokenizer.chat.mentions(name) {
                note(&mut unused, Unused::other(name, value));
            }
        }
        Ok(unused)
    }

    /// Puts a numbered mark into each text, call and list of arguments, and sees which are missing.
    /// Unlike a search for the texts themselves, this is not misled by trimming or escapes.
    fn unmarked(&self, messages: &[Message], answers: &[usize]) -> Result<Vec<Unused>> {
        let mut parts = Vec::new();
        let mut marked = Vec::new();
        for (at, message) in messages.iter().enumerate() {
            let mut mark = |field| {
                parts.push((at, field));
                format!("{MARK}{}x", parts.len() - 1)
            };
            let is_checked = !message.is_scored && !message.content.trim().is_empty();
            let mut message = if is_checked {
                message.marked(&mark(content_field(message)))
            } else {
                message.clone()
            };
            for call in &mut message.calls {
                call.name += &mark(CALLS);
                if !call.arguments.is_empty() {
                    call.arguments.insert("mark".into(), mark(CALLS).into());
                }
            }
            marked.push(message);
        }
        let mut seen = marks_in(&self.renderer.whole(&marked)?);
        let mut unused = Vec::new();
        for (number, (at, field)) in parts.into_iter().enumerate() {
            if seen.contains(&number) || unused.contains(&Unused::part(field)) {
                continue;
            }
            // It is enough that the next answer comes after it.
            seen.extend(marks_in(&self.up_to_next_answer(&marked, at, answers)?));
            if !seen.contains(&number) {
                unused.push(Unused::part(field));
            }
        }
        Ok(unused)
    }

    /// A field that only a template may know is used if the text changes without it.
    fn add_other_fields(
        &self,
        messages: &[Message],
        answers: &[usize],
        unused: &mut Vec<Unused>,
    ) -> Result<()> {
        let mut tried = HashSet::new();
        for (at, message) in messages.iter().enumerate() {
            for (name, value) in &message.others {
                let is_link = message.is_result() && LINKS.contains(&&**name);
                if is_link || is_empty(value) || !tried.insert((&message.role, name)) {
                    continue;
                }
                let mut without = messages.to_vec();
                without[at].others.shift_remove(name);
                let text = self.up_to_next_answer(messages, at, answers)?;
                if text == unless_refused(self.up_to_next_answer(&without, at, answers))? {
                    note(unused, Unused::other(name, value));
                }
            }
        }
        Ok(())
    }

    /// The first text that the model is trained on with the message `at` in it.
    fn up_to_next_answer(
        &self,
        messages: &[Message],
        at: usize,
        answers: &[usize],
    ) -> Result<String> {
        match answers[answers.partition_point(|&answer| answer < at)] {
            next if next == at => self.renderer.whole(&messages[..=at]),
            next => self.renderer.prompt(&messages[..next]),
        }
    }
}

fn content_field(message: &Message) -> &'static str {
    if message.is_system() {
        SYSTEM
    } else if message.is_result() {
        TOOL
    } else {
        CONTENT
    }
}

fn marks_in(text: &str) -> HashSet<usize> {
    let numbers = text.split(MARK).skip(1).filter_map(|rest| rest.split_once('x'));
    numbers.filter_map(|(number, _)| number.parse().ok()).collect()
}

fn has_text(value: &Value) -> bool {
    match value {
        Value::String(text) => !text.trim().is_empty(),
        Value::Array(values) => values.iter().any(has_text),
        Value::Object(values) => values.values().any(has_text),
        _ => false,
    }
}

fn is_empty(value: &Value) -> bool {
    value == "" || value.as_array().is_some_and(Vec::is_empty)
}
