//! Reads the chats of OpenAI, Anthropic, TRL, ShareGPT, LLaMA-Factory and Axolotl.

mod calls;
mod values;
mod weights;

use rushlight::{Error, ErrorKind, Result};
use serde::{Deserialize, Deserializer, de};
use serde_json::{Map, Value, json};

use self::calls::{add_written_calls, call, tool};
use self::values::{listed, object, take, text};
use self::weights::{is_learned, remove_zero_weights};
use super::json::python_json;
use super::message::{ASSISTANT, CALLS, REASONING, SYSTEM, TOOL, TOOLS, USER};
use super::message::{Chat, Message, Reasoning};

type Object = Map<String, Value>;
/// The error goes on from "message 3".
type Read<T> = std::result::Result<T, String>;

const REASONING_FIELDS: [&str; 3] = [REASONING, "thinking", "reasoning"];
const CALL_FIELDS: [&str; 2] = [CALLS, "function_call"];
const TOOL_FIELDS: [&str; 2] = [TOOLS, "functions"];
const VARIABLES: &str = "chat_template_kwargs";

impl Chat {
    /// Reads an object with `messages`, and perhaps `system`, `tools`, `documents` and
    /// `chat_template_kwargs`. The fields and roles that `ignored` names are left out.
    ///
    /// ```
    /// let row = serde_json::json!({"messages": [{"from": "human", "value": "Hello"}]});
    /// let chat = rushlight_models::Chat::from_json(row, &[])?;
    /// # Ok::<(), rushlight::Error>(())
    /// ```
    pub fn from_json(row: Value, ignored: &[String]) -> Result<Self> {
        chat(row, ignored).map_err(|problem| Error::new(ErrorKind::Invalid, problem))
    }
}

impl<'de> Deserialize<'de> for Chat {
    fn deserialize<D: Deserializer<'de>>(source: D) -> Result<Self, D::Error> {
        chat(Value::deserialize(source)?, &[]).map_err(de::Error::custom)
    }
}

fn chat(row: Value, ignored: &[String]) -> Read<Chat> {
    let mut row = object(row).ok_or("a chat must be an object with \"messages\"")?;
    let Some(Value::Array(turns)) = row.remove("messages") else {
        return Err("\"messages\" is not a list".into());
    };
    let mut chat = Chat::new(Vec::new());
    for (turn, number) in turns.into_iter().zip(1..) {
        add_turn(turn, ignored, &mut chat.messages)
            .map_err(|problem| format!("message {number} {problem}"))?;
    }
    if let Some(system) = row.get(SYSTEM).and_then(text) {
        match chat.messages.first().filter(|first| first.is_system()) {
            None => chat.messages.insert(0, Message::new(SYSTEM, system)),
            Some(first) if first.content.trim() == system.trim() => {}
            Some(_) => return Err(
                "the chat has one system prompt in its messages and another beside them; keep one"
                    .into(),
            ),
        }
    }
    if let Some(tools) = take(&mut row, &TOOL_FIELDS) {
        let tools = listed(tools).into_iter().map(tool).collect::<Option<_>>();
        chat.tools = tools.ok_or("\"tools\" is not a list of objects")?;
    }
    if let Some(variables) = row.remove(VARIABLES) {
        chat.variables = object(variables).ok_or(format!("{VARIABLES:?} is not an object"))?;
    }
    if let Some(documents) = row.remove("documents").filter(|it| it != &json!([])) {
        chat.variables.insert("documents".into(), documents);
    }
    for name in ignored {
        chat.variables.shift_remove(name);
        chat.remove(usual_name(name));
    }
    Ok(chat)
}

fn usual_name(name: &str) -> &str {
    let groups = [&REASONING_FIELDS[..], &CALL_FIELDS, &TOOL_FIELDS];
    groups.iter().find(|names| names.contains(&name)).map_or(name, |names| names[0])
}

fn add_turn(turn: Value, ignored: &[String], messages: &mut Vec<Message>) -> Read<()> {
    let mut turn =
        object(turn).ok_or(r#"is not an object such as {"role": "user", "content": "…"}"#)?;
    let role = take(&mut turn, &["role", "from"]).as_ref().and_then(text);
    let role = role.ok_or(r#"has no "role""#)?.trim().to_lowercase();
    let mut message = Message::new(usual_role(&role)?, "");
    let (content, calls) = (take(&mut turn, &["content", "value"]), take(&mut turn, &CALL_FIELDS));
    turn.retain(|name, _| !ignored.contains(name));

    for given in calls.into_iter().flat_map(listed) {
        message.calls.push(call(given, ignored)?);
    }
    for field in REASONING_FIELDS {
        if let Some(value) = turn.shift_remove(field) {
            let reasoning = text(&value).ok_or(format!("has a {field:?} that is not text"))?;
            add_reasoning(&mut message, field, reasoning);
        }
    }
    if message.role == ASSISTANT {
        message.is_scored = is_learned(&mut turn)?;
    } else {
        remove_zero_weights(&mut turn);
    }

    let count = messages.len();
    // OpenAI's models write a refusal in place of the content.
    match content.or_else(|| turn.shift_remove("refusal")) {
        None if message.calls.is_empty() && message.reasoning.is_none() => {
            return Err(r#"has no "content""#.into());
        }
        None => {}
        Some(calls) if matches!(&*role, "function_call" | "tool_call") => {
            add_written_calls(&mut message, calls, ignored)?;
        }
        Some(result) if message.is_result() => set_result(&mut message, result, ignored)?,
        Some(Value::Array(parts)) => add_parts(&mut message, parts, ignored, messages)?,
        Some(content) => {
            message.content = text(&content).ok_or("holds something other than text")?;
        }
    }
    message.others.extend(turn);
    // Anthropic's results stand in a user's turn, which may hold nothing else.
    if messages.len() == count || !message.content.is_empty() {
        messages.push(message);
    }
    Ok(())
}

fn usual_role(role: &str) -> Read<&str> {
    Ok(match role {
        "human" => USER,
        "gpt" | "chatgpt" | "bot" | "model" | "ai" | "function_call" | "tool_call" => ASSISTANT,
        "observation" | "function" | "function_response" | "tool_response" => TOOL,
        SYSTEM | "developer" | USER | ASSISTANT | TOOL | "ipython" | "environment" => role,
        _ => return Err(format!("has the role {role:?}; use system, user, assistant or tool")),
    })
}

fn add_reasoning(message: &mut Message, field: &'static str, text: String) {
    match &mut message.reasoning {
        _ if text.trim().is_empty() => {}
        None => message.reasoning = Some(Reasoning { field, text }),
        // Servers write the same text under two names.
        Some(known) if known.text == text => {}
        Some(known) => known.text += &text,
    }
}

/// Reads content that is a list of typed parts. The results among them go to `earlier`.
fn add_parts(
    message: &mut Message,
    parts: Vec<Value>,
    ignored: &[String],
    earlier: &mut Vec<Message>,
) -> Read<()> {
    for part in parts {
        if let Some(text) = text(&part) {
            message.content += &text;
            continue;
        }
        let mut part = object(part).ok_or("holds something other than text")?;
        part.retain(|name, _| !ignored.contains(name));
        if message.is_scored && !is_learned(&mut part)? {
            return Err("has a part that is not to be learned, but a turn is learned whole or not at all; split the turn".into());
        }
        let kind = part.get("type").and_then(text).unwrap_or("text".into());
        let mut body = || take(&mut part, &["text", "value", "content", &kind]);
        let mut body_text = || {
            body()
                .as_ref()
                .and_then(text)
                .ok_or(format!("has a part of the type {kind:?} with no text"))
        };
        match &*kind {
            _ if ignored.contains(&kind) => continue,
            "text" | "input_text" | "output_text" | "refusal" => message.content += &body_text()?,
            "reasoning" | "thinking" => add_reasoning(message, REASONING, body_text()?),
            "tool_call" | "tool_use" | "function_call" => {
                let given = body();
                message
                    .calls
                    .push(call(given.unwrap_or(std::mem::take(&mut part).into()), ignored)?);
            }
            "tool_result" => {
                let mut result = Message::new(TOOL, "");
                set_result(&mut result, body().unwrap_or("".into()), ignored)?;
                if let Some(id) = part.remove("tool_use_id") {
                    result.others.insert("tool_call_id".into(), id);
                }
                earlier.push(result);
            }
            _ => {
                return Err(format!(
                    "has a part of the type {kind:?}, and only text can be learned; remove it, or add --ignore {kind}"
                ));
            }
        }
        // What else a part holds, such as citations, is judged like a field of its message.
        part.shift_remove("type");
        message.others.extend(part);
    }
    Ok(())
}

fn set_result(message: &mut Message, result: Value, ignored: &[String]) -> Read<()> {
    let is_part = |part: &Value| part["type"] == "text";
    match result {
        Value::Array(parts) if parts.iter().any(is_part) => {
            add_parts(message, parts, ignored, &mut Vec::new())?;
        }
        Value::Array(_) | Value::Object(_) => {
            message.content = python_json(&result);
            message.result = Some(result);
        }
        other => message.content = text(&other).unwrap_or_default(),
    }
    Ok(())
}
