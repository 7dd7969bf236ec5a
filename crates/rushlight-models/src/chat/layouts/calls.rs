//! Tools, and the calls of them.

use serde_json::Value;

use super::values::{decoded, listed, object, take, text};
use super::{Object, Read, add_reasoning};
use crate::chat::message::{Call, Message, REASONING};

const CALL_BOOKKEEPING: [&str; 6] = ["id", "call_id", "type", "index", "status", "cache_control"];

/// A tool's description in OpenAI's form, which the templates are written for.
pub(super) fn tool(tool: Value) -> Option<Value> {
    let Value::Object(mut tool) = decoded(tool) else { return None };
    if !tool.contains_key("function") && tool.contains_key("name") {
        tool.shift_remove("type");
        if let Some(schema) = tool.shift_remove("input_schema") {
            tool.insert("parameters".into(), schema);
        }
        tool = Object::from_iter([
            ("type".into(), "function".into()),
            ("function".into(), tool.into()),
        ]);
    }
    // A table with a fixed schema holds these as JSON text.
    if let Some(function) = tool.get_mut("function") {
        *function = decoded(function.take());
        if let Some(parameters) = function.get_mut("parameters") {
            *parameters = decoded(parameters.take());
        }
    }
    Some(tool.into())
}

/// Reads ShareGPT's turn of calls: their JSON, perhaps after reasoning and inside tags.
pub(super) fn add_written_calls(
    message: &mut Message,
    written: Value,
    ignored: &[String],
) -> Read<()> {
    let mut calls = vec![written];
    if let Some(whole) = calls[0].as_str() {
        let thought = whole.trim_start().strip_prefix("<think>");
        let (reasoning, rest) =
            thought.and_then(|it| it.split_once("</think>")).unwrap_or(("", whole));
        add_reasoning(message, REASONING, reasoning.trim().to_owned());
        let pieces = rest.split("</tool_call>").map(str::trim).filter(|piece| !piece.is_empty());
        calls = pieces.map(|piece| piece.trim_start_matches("<tool_call>").into()).collect();
    }
    for given in calls.into_iter().flat_map(listed) {
        message.calls.push(call(given, ignored)?);
    }
    Ok(())
}

pub(super) fn call(given: Value, ignored: &[String]) -> Read<Call> {
    let malformed = r#"has a call that is not JSON such as {"name": "…", "arguments": {…}}"#;
    let mut call = object(decoded(given)).ok_or(malformed)?;
    let id = take(&mut call, &["id", "call_id"]).as_ref().and_then(text);
    if let Some(function) = call.shift_remove("function") {
        match object(function.clone()) {
            Some(fields) => call.extend(fields),
            None => drop(call.insert("name".into(), function)),
        }
    }
    let name = call.shift_remove("name").as_ref().and_then(text).ok_or(malformed)?;
    let arguments = match take(&mut call, &["arguments", "parameters", "params", "input", "args"]) {
        None => Object::new(),
        Some(blank) if blank == "" => Object::new(),
        Some(arguments) => match decoded(arguments) {
            Value::Object(arguments) => arguments,
            _ => {
                return Err(format!(
                    "calls {name:?} with \"arguments\" that are not a JSON object"
                ));
            }
        },
    };
    let is_lost =
        |key: &&String| !CALL_BOOKKEEPING.contains(&key.as_str()) && !ignored.contains(key);
    match call.keys().find(is_lost) {
        None => Ok(Call { id, name, arguments }),
        Some(key) => Err(format!(
            "has {key:?} in its call of {name:?}; move it into \"arguments\", or add --ignore {key}"
        )),
    }
}
