//! Gives a template the messages of a chat in the form that it takes.

use minijinja::Value;
use rushlight::Result;
use serde::Deserialize;
use serde_json::json;

use super::json::python_json;
use super::message::{Call, Chat, Message, SYSTEM};
use super::template::ChatTemplate;

/// Where templates disagree on how a message is spelled. The default is what most take.
#[derive(Clone, Copy, Default)]
pub(super) struct Spelling {
    pub content_as_parts: bool,
    pub arguments_as_text: bool,
    /// Mistral's templates want every call to have an id of nine characters.
    pub short_ids: bool,
    pub results_as_json: bool,
    /// Whether it knows OpenAI's newer name for the system's role.
    pub has_developer: bool,
}

/// Renders lists of messages with the tools and the variables of one chat.
pub(super) struct Renderer<'a> {
    template: &'a ChatTemplate,
    spelling: Spelling,
    tools: Option<Value>,
    variables: Vec<(String, Value)>,
}

impl<'a> Renderer<'a> {
    pub fn new(template: &'a ChatTemplate, spelling: Spelling, chat: &Chat) -> Self {
        let tools = (!chat.tools.is_empty()).then(|| chat.tools.iter().map(value).collect());
        let variables = chat.variables.iter().map(|(name, it)| (name.clone(), value(it)));
        Self { template, spelling, tools, variables: variables.collect() }
    }

    /// The text from which the model writes the turn after `messages`.
    pub fn prompt<'m>(&self, messages: impl IntoIterator<Item = &'m Message>) -> Result<String> {
        self.render(messages, true)
    }

    pub fn whole<'m>(&self, messages: impl IntoIterator<Item = &'m Message>) -> Result<String> {
        self.render(messages, false)
    }

    fn render<'m>(
        &self,
        messages: impl IntoIterator<Item = &'m Message>,
        is_prompt: bool,
    ) -> Result<String> {
        let mut ids = ShortIds::default();
        let messages = messages.into_iter().map(|message| self.message(message, &mut ids));
        let own = [
            ("messages", messages.collect()),
            ("tools", self.tools.clone().unwrap_or(().into())),
            ("add_generation_prompt", is_prompt.into()),
        ];
        let given = self.variables.iter().map(|(name, value)| (&**name, value.clone()));
        self.template.render(given.chain(own), self.tools.is_some())
    }

    fn message(&self, message: &Message, ids: &mut ShortIds) -> Value {
        let Spelling { content_as_parts, short_ids, results_as_json, .. } = self.spelling;
        let content = match &message.result {
            Some(result) if results_as_json => value(result),
            _ if content_as_parts => value(&json!([{"type": "text", "text": message.content}])),
            _ => message.content.as_str().into(),
        };
        let is_renamed = message.is_system() && !self.spelling.has_developer;
        let role = if is_renamed { SYSTEM } else { &message.role };
        let mut fields = vec![("role", role.into()), ("content", content)];
        fields.extend(message.others.iter().map(|(name, it)| (&**name, value(it))));
        if let Some(reasoning) = &message.reasoning {
            // Templates know it by either name, so `transformers` gives them both.
            let names = ["reasoning_content", "thinking", reasoning.field];
            fields.extend(names.map(|name| (name, reasoning.text.as_str().into())));
        }
        if !message.calls.is_empty() {
            let calls = message.calls.iter().map(|call| self.call(call, ids));
            fields.push(("tool_calls", calls.collect()));
        }
        if short_ids && message.is_result() {
            let given = message.others.get("tool_call_id").and_then(|id| id.as_str());
            fields.push(("tool_call_id", ids.of_result(given).into()));
        }
        Value::from_pairs(fields)
    }

    fn call(&self, call: &Call, ids: &mut ShortIds) -> Value {
        let mut arguments = call.arguments.clone().into();
        if self.spelling.arguments_as_text {
            arguments = python_json(&arguments).into();
        }
        let id = if self.spelling.short_ids {
            Some(ids.of_call(call.id.as_deref()))
        } else {
            call.id.clone()
        };
        let function = value(&json!({"name": call.name, "arguments": arguments}));
        let id = id.map(|id| ("id", id.into()));
        Value::from_pairs(
            id.into_iter().chain([("type", "function".into()), ("function", function)]),
        )
    }
}

/// Shortens the ids that are too long, and numbers the calls and results that have none.
#[derive(Default)]
struct ShortIds {
    calls: usize,
    results: usize,
}

impl ShortIds {
    fn of_call(&mut self, given: Option<&str>) -> String {
        self.calls += 1;
        short_id(given, self.calls)
    }

    fn of_result(&mut self, given: Option<&str>) -> String {
        self.results += 1;
        short_id(given, self.results)
    }
}

fn short_id(given: Option<&str>, number: usize) -> String {
    match given {
        Some(id) if id.chars().count() == 9 => id.to_owned(),
        Some(id) => format!("c{:08x}", crc32fast::hash(id.as_bytes())),
        None => format!("call{number:05}"),
    }
}

fn value(json: &serde_json::Value) -> Value {
    Value::deserialize(json).expect("a template's values include JSON's")
}
