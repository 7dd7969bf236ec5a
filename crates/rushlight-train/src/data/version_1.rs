//! The tokens that version 1 of the trainer made of a chat's row. By them a stored run of that
//! version tells whether its data is the same, and which rows it has.

use rushlight_models::Tokenizer;
use serde_json::{Value, json};

use super::columns::{Layout, Turns};
use super::record;
use super::store::SCORED;
use super::table::{Row, same_name};

/// A chat as version 1 gave it to the template.
pub(super) struct FormerChat {
    messages: Vec<Value>,
    tools: Option<Value>,
}

impl FormerChat {
    /// There is none for a row that version 1 refused.
    pub fn of(row: &Row, layout: &Layout) -> Option<Self> {
        let Layout::Chat { mut turns, mut beside } = layout.clone() else { return None };
        if let Turns::Pair { history, prompt, context, .. } = &mut turns {
            if !same_name(prompt, "instruction") {
                *history = None;
            }
            context.truncate(1);
        }
        let is_known =
            |name: &str| ["system", "system_prompt", "tools"].iter().any(|it| same_name(name, it));
        beside.retain(|(_, name)| is_known(name));
        let chat = record::chat(row, &turns, &beside).ok()?;
        let mut messages: Vec<_> =
            chat["messages"].as_array()?.iter().map(message).collect::<Option<_>>()?;
        if let Some(system) = chat.get("system")
            && messages.first().is_none_or(|first| first["role"] != "system")
        {
            messages.insert(0, json!({"role": "system", "content": system}));
        }
        Some(Self { messages, tools: chat.get("tools").cloned() })
    }

    /// As a store holds them. A row that version 1 left out has none.
    pub fn tokens(&self, tokenizer: &Tokenizer, seq: usize) -> Vec<u32> {
        let Ok(chat) = tokenizer.encode_chat_as_version_1(&self.messages, self.tools.as_ref())
        else {
            return Vec::new();
        };
        let is_scored = |at: usize| at > 0 && chat.scored[at];
        let kept =
            (0..seq.min(chat.ids.len())).rfind(|&at| is_scored(at)).map_or(0, |last| last + 1);
        (0..kept).map(|at| chat.ids[at] | if is_scored(at) { SCORED } else { 0 }).collect()
    }
}

fn message(turn: &Value) -> Option<Value> {
    let mut turn = turn.as_object()?.clone();
    turn.retain(|_, value| !value.is_null());
    let role = record::plain(&turn.remove("role").or_else(|| turn.remove("from"))?)?;
    let role = match &*role.trim().to_lowercase() {
        "human" => "user".to_owned(),
        "gpt" | "chatgpt" | "bot" | "model" | "ai" | "function_call" => "assistant".into(),
        "observation" | "function" => "tool".into(),
        role => role.into(),
    };
    let content = match turn.remove("content").or_else(|| turn.remove("value")) {
        None => String::new(),
        Some(Value::Array(parts)) => {
            parts.iter().map(|part| record::plain(&part["text"])).collect::<Option<_>>()?
        }
        Some(content) => record::plain(&content)?,
    };
    turn.extend([("role".into(), role.into()), ("content".into(), content.into())]);
    Some(turn.into())
}
