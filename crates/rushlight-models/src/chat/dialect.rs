//! What a template expects and how it frames a turn, found by rendering small chats.

use rushlight::{ErrorKind, Result};
use serde_json::json;

use super::message::{ASSISTANT, Chat, Message, SYSTEM, USER};
use super::render::{Renderer, Spelling};
use super::template::ChatTemplate;

/// Stands where a text would. It is plain letters, which no template escapes or trims.
pub(super) const MARK: &str = "Rushlightzqxmark";

pub(crate) struct Dialect {
    pub(super) spelling: Spelling,
    /// The special token that ends an answer, if the template writes one.
    pub end: Option<String>,
    /// The one that it writes there once the chat has gone on.
    pub earlier_end: Option<String>,
    /// What follows the last answer's end, which the model does not write.
    pub epilogue: String,
    /// What stands between a question and its answer.
    pub handover: String,
    /// What stands before the first question, and before a system prompt.
    pub preambles: [String; 2],
    /// What stands between an earlier answer's end and the next question.
    pub interlude: String,
    /// Whether a message's reasoning is shown.
    pub shows_reasoning: bool,
}

impl Dialect {
    /// The part of the handover that every answer has, whether or not it thinks.
    pub fn bare_handover(&self) -> &str {
        self.handover.split("<think>").next().unwrap_or_default().trim()
    }

    /// `special` lists the texts of the tokenizer's special tokens.
    pub fn of(template: &ChatTemplate, special: &[&str]) -> Result<Self> {
        let spelling = spelling(template)?;
        let renderer = Renderer::new(template, spelling, &Chat::new(Vec::new()));
        let [question, answer] = [USER, ASSISTANT].map(|role| Message::new(role, MARK));
        let needs_system = unless_refused(renderer.prompt([&question]))?.is_empty();
        let system = needs_system.then(|| Message::new(SYSTEM, "a"));
        let prompt = unless_refused(renderer.prompt(system.iter().chain([&question])))?;
        let exchange = || system.iter().chain([&question, &answer]);
        let last = unless_refused(renderer.whole(exchange()))?;
        let earlier = unless_refused(renderer.prompt(exchange().chain([&question])))?;
        let reasoned = [Message::new(USER, "a"), Message::new(ASSISTANT, "a").with_reasoning(MARK)];
        let reasoned = unless_refused(renderer.whole(system.iter().chain(&reasoned)))?;
        let instructed = unless_refused(renderer.prompt([&Message::new(SYSTEM, MARK), &question]))?;

        let piece = |text, index| str::split(text, MARK).nth(index).unwrap_or_default();
        let (tail, earlier_tail) = (piece(&last, 2), piece(&earlier, 2));
        let end = end_of_turn(tail, earlier_tail, special);
        let earlier_end = first_special(earlier_tail, special);
        let kept = end.map_or(tail.trim_end().len(), |(after, _)| after);
        let opening = piece(&prompt, 1);
        Ok(Self {
            spelling,
            end: end.map(|(_, token)| token.to_owned()),
            earlier_end: earlier_end.map(|(_, token)| token.to_owned()),
            epilogue: tail[kept..].to_owned(),
            handover: opening[..shared_start(opening, piece(&earlier, 1))].to_owned(),
            preambles: [&prompt, &instructed].map(|text| piece(text, 0).to_owned()),
            interlude: earlier_end
                .map_or(earlier_tail, |(at, it)| &earlier_tail[at + it.len()..])
                .to_owned(),
            shows_reasoning: reasoned.contains(MARK),
        })
    }
}

/// The first spelling under which each part of a message shows.
fn spelling(template: &ChatTemplate) -> Result<Spelling> {
    let render = |spelling, chat: &Chat| {
        unless_refused(Renderer::new(template, spelling, chat).prompt(&chat.messages))
    };
    let has_developer = ["'developer'", "\"developer\""].iter().any(|it| template.mentions(it));
    let mut usual = Spelling { has_developer, ..Spelling::default() };
    let question = Chat::new(vec![Message::new(USER, MARK)]);
    let as_parts = Spelling { content_as_parts: true, ..usual };
    // A template that knows no parts may still print their list.
    let shows = |text: String| text.contains(MARK) && !text.contains("'type'");
    if !render(usual, &question)?.contains(MARK) && shows(render(as_parts, &question)?) {
        usual = as_parts;
    }

    let parameters = json!({"type": "object", "required": ["x"],
        "properties": {"x": {"type": "string", "description": "a"}}});
    let exchange = |result| {
        let tool = json!({"name": "f", "description": "a", "parameters": parameters});
        let call = json!({"name": "f", "arguments": {"x": MARK}});
        let messages = json!([{"role": "user", "content": "a"},
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "name": "f", "content": result}]);
        Chat::from_json(json!({"messages": messages, "tools": [tool]}), &[])
    };
    let plain = exchange(json!("a"))?;
    for (arguments_as_text, short_ids) in [(false, false), (true, false), (false, true)] {
        let spelling = Spelling { arguments_as_text, short_ids, ..usual };
        let text = render(spelling, &plain)?;
        // A template that joins an object to a text as it stands writes it as Python would.
        let is_python = format!("{{'x': '{MARK}'}}");
        if text.contains(MARK) && !text.contains(&is_python) {
            usual = spelling;
            break;
        }
    }
    let as_json = Spelling { results_as_json: true, ..usual };
    let shows_json = render(as_json, &exchange(json!({"y": 1}))?)?.contains(r#"{"y": 1}"#);
    Ok(if shows_json { as_json } else { usual })
}

/// A template may refuse a chat, but one that is broken or endless is an error.
pub(super) fn unless_refused(rendered: Result<String>) -> Result<String> {
    match rendered {
        Err(error) if error.kind() == ErrorKind::Invalid => Ok(String::new()),
        other => other,
    }
}

/// The token that ends a turn in `tail`, the text after the last answer, and the offset after it.
/// `earlier` is the text after an answer that is not the last.
///
/// Some templates close a turn with two tokens. A second one that only the last turn has ends the
/// document instead, and one with text behind it opens the next turn.
fn end_of_turn<'a>(tail: &str, earlier: &str, special: &[&'a str]) -> Option<(usize, &'a str)> {
    let (at, mut token) = first_special(tail, special)?;
    let mut after = at + token.len();
    while let Some((0, next)) = first_special(&tail[after..], special) {
        let (closed, rest) = tail.split_at(after + next.len());
        let opens =
            !rest.trim().is_empty() && !matches!(first_special(rest, special), Some((0, _)));
        if opens || !earlier.starts_with(closed) {
            break;
        }
        (after, token) = (closed.len(), next);
    }
    Some((after, token))
}

fn first_special<'a>(text: &str, special: &[&'a str]) -> Option<(usize, &'a str)> {
    let found = special.iter().filter_map(|&token| Some((text.find(token)?, token)));
    found.min_by_key(|&(at, token)| (at, usize::MAX - token.len()))
}

/// The bytes that two texts start with alike, short of a `<tag>` in which they differ.
pub(super) fn shared_start(one: &str, other: &str) -> usize {
    let pairs = one.chars().zip(other.chars()).take_while(|(left, right)| left == right);
    let length = pairs.map(|(c, _)| c.len_utf8()).sum();
    match one[..length].rfind(['<', '>']) {
        Some(at) if length < one.len() && one[at..].starts_with('<') => at,
        _ => length,
    }
}
