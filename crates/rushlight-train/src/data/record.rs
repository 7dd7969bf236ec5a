//! Makes a text, a chat or a labelled text of a table's row. Errors say what is wrong with the row.

use serde_json::{Value, json};

use super::columns::{Turns, listed};
use super::table::Row;

type Result<T> = std::result::Result<T, String>;

fn cell<'a>(row: &'a Row, column: &str) -> Result<&'a Value> {
    row.get(column).ok_or_else(|| {
        let filled = row.cells.iter().filter(|(_, value)| !value.is_null());
        let names: Vec<_> = filled.map(|(name, _)| name).collect();
        format!(
            "{column:?} has no value; fill it in or remove the row. Values are in {}",
            listed(&names)
        )
    })
}

pub(super) fn text(row: &Row, column: &str) -> Result<String> {
    plain(cell(row, column)?)
        .ok_or_else(|| format!("{column:?} holds a list or an object, not text"))
}

fn plain(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.trim_start_matches('\u{feff}').replace("\r\n", "\n")),
        Value::Number(_) | Value::Bool(_) => Some(value.to_string()),
        _ => None,
    }
}

/// The text of a column that a row may leave empty.
fn optional(row: &Row, column: &Option<String>) -> Result<Option<String>> {
    let column = column.as_ref().filter(|column| row.get(column).is_some());
    Ok(column.map(|column| text(row, column)).transpose()?.filter(|text| !text.trim().is_empty()))
}

/// The chat as `{"messages", "tools"}`.
pub(super) fn chat(
    row: &Row,
    turns: &Turns,
    system: &Option<String>,
    tools: &Option<String>,
) -> Result<Value> {
    let mut messages = match turns {
        Turns::Listed(column) => listed_turns(list(row, column)?, column)?,
        Turns::Pair { history, prompt, context, response } => {
            let mut messages = earlier_turns(row, history)?;
            messages.extend(side(row, prompt, "user", optional(row, context)?)?);
            messages.extend(side(row, response, "assistant", None)?);
            messages
        }
    };
    if let Some(system) = optional(row, system)?
        && messages.first().is_none_or(|first| first["role"] != "system")
    {
        messages.insert(0, json!({"role": "system", "content": system}));
    }
    // `json!` would copy the messages.
    let mut chat = Value::from_iter([("messages", messages)]);
    if let Some(column) = tools
        && row.get(column).is_some_and(|tools| tools != "")
    {
        chat["tools"] = list(row, column)?.into();
    }
    Ok(chat)
}

/// A list, which a CSV file holds as JSON text.
fn list(row: &Row, column: &str) -> Result<Vec<Value>> {
    match cell(row, column)? {
        Value::Array(values) => Ok(values.clone()),
        Value::String(text) => serde_json::from_str(text)
            .map_err(|error| format!("{column:?} is not a list in JSON: {error}")),
        _ => Err(format!("{column:?} is not a list")),
    }
}

/// Alpaca's history: pairs of a prompt and its response, or else messages.
fn earlier_turns(row: &Row, column: &Option<String>) -> Result<Vec<Value>> {
    let is_filled = |column: &&String| row.get(column).is_some_and(|turns| turns != "");
    let Some(column) = column.as_ref().filter(is_filled) else { return Ok(Vec::new()) };
    let turns = list(row, column)?.into_iter().flat_map(|entry| match entry.as_array() {
        Some(pair) if pair.len() == 2 => vec![
            json!({"role": "user", "content": pair[0]}),
            json!({"role": "assistant", "content": pair[1]}),
        ],
        _ => vec![entry],
    });
    listed_turns(Vec::from_iter(turns), column)
}

/// A prompt or a response, which is a text or a list of messages.
fn side(row: &Row, column: &str, role: &str, context: Option<String>) -> Result<Vec<Value>> {
    if let Value::Array(turns) = cell(row, column)? {
        return listed_turns(turns.clone(), column);
    }
    let content = [Some(text(row, column)?), context].into_iter().flatten();
    Ok(vec![json!({"role": role, "content": content.collect::<Vec<_>>().join("\n\n")})])
}

fn listed_turns(turns: Vec<Value>, column: &str) -> Result<Vec<Value>> {
    let turns = turns.into_iter().zip(1..).map(|(turn, number)| {
        message(turn).map_err(|problem| format!("message {number} of {column:?} {problem}"))
    });
    turns.collect()
}

/// Takes OpenAI's and ShareGPT's keys and roles, and keeps what else a template may read.
fn message(turn: Value) -> Result<Value> {
    let Value::Object(mut turn) = turn else {
        return Err(r#"is not an object such as {"role": "user", "content": "…"}"#.into());
    };
    // Parquet gives each message the keys of all others, as null.
    turn.retain(|_, value| !value.is_null());
    let role = turn.remove("role").or_else(|| turn.remove("from")).as_ref().and_then(plain);
    let role = role.ok_or(r#"has no "role""#)?.trim().to_lowercase();
    let role = match role.as_str() {
        "human" => "user",
        "gpt" | "chatgpt" | "bot" | "model" | "ai" | "function_call" => "assistant",
        "observation" | "function" => "tool",
        role @ ("system" | "developer" | "user" | "assistant" | "tool" | "ipython") => role,
        _ => return Err(format!("has the role {role:?}; use system, user, assistant or tool")),
    };
    let content = match turn.remove("content").or_else(|| turn.remove("value")) {
        None if turn.contains_key("tool_calls") => Some(String::new()),
        None => return Err(r#"has no "content""#.into()),
        Some(Value::Array(parts)) => parts.iter().map(|part| plain(&part["text"])).collect(),
        Some(content) => plain(&content),
    };
    turn.insert("role".into(), role.into());
    turn.insert("content".into(), content.ok_or("holds something other than text")?.into());
    Ok(turn.into())
}
