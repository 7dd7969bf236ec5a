//! Makes a text or a chat of a table's row. Errors say what is wrong with the row.

use serde_json::{Value, json};

use super::columns::Turns;
use super::python;
use super::table::Row;
use crate::errors::listed;

type Result<T> = std::result::Result<T, String>;

/// Marks a message as one that is only read.
const MASKED: &str = "masked";

pub(super) fn cell<'a>(row: &'a Row, column: &str) -> Result<&'a Value> {
    row.get(column).ok_or_else(|| {
        let filled = row.cells.iter().filter(|(_, value)| !value.is_null());
        let names: Vec<_> = filled.map(|(name, _)| name).collect();
        if names.is_empty() {
            return format!(
                "{column:?} has no value, since the row is empty; fill it in or remove it"
            );
        }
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

pub(super) fn plain(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.trim_start_matches('\u{feff}').replace("\r\n", "\n")),
        Value::Number(_) | Value::Bool(_) => Some(value.to_string()),
        _ => None,
    }
}

/// Whether a row has anything in a column that it may leave empty.
pub(super) fn is_filled(row: &Row, column: &str) -> bool {
    row.get(column).is_some_and(|value| value.as_str().is_none_or(|it| !it.trim().is_empty()))
}

/// A list or an object, which a CSV file or a sheet holds as JSON or as Python wrote it.
fn structure(value: &Value) -> Result<Value> {
    let Value::String(text) = value else { return Ok(value.clone()) };
    serde_json::from_str(text).or_else(|error| python::literal(text).ok_or(error.to_string()))
}

/// Whether a cell holds a chat rather than a text. Parquet shows any list as an empty one at first.
pub(super) fn is_list_of_objects(value: &Value) -> bool {
    match value {
        Value::Array(items) => items.iter().all(Value::is_object),
        other => messages_in(other).is_some(),
    }
}

/// The messages in a cell that may also be plain text, or text that is JSON of another kind.
fn messages_in(value: &Value) -> Option<Vec<Value>> {
    let items = as_list(value)?;
    (value.is_array() || items.first().is_some_and(is_message)).then_some(items)
}

/// The same, or a single message, but no other list or object.
pub(super) fn as_messages(value: &Value) -> Option<Vec<Value>> {
    let items = single_message(value).or_else(|| messages_in(value))?;
    items.first().is_some_and(is_message).then_some(items)
}

/// LLaMA-Factory's pairs of answers each hold one, which a CSV file has as text.
fn single_message(value: &Value) -> Option<Vec<Value>> {
    match value {
        Value::Object(_) => Some(vec![value.clone()]),
        Value::String(text) if text.trim_start().starts_with('{') => {
            let message = structure(value).ok()?;
            is_message(&message).then(|| vec![message])
        }
        _ => None,
    }
}

fn is_message(item: &Value) -> bool {
    let has = |keys: [&str; 2]| keys.iter().all(|key| item.get(key).is_some());
    has(["role", "content"]) || has(["from", "value"])
}

pub(super) fn is_question(message: &Value) -> bool {
    [&message["role"], &message["from"]].iter().any(|&role| role == "user" || role == "human")
}

/// Gives one of a [`chat`]'s messages a `role` and a `content`, if it was written as ShareGPT does.
pub(super) fn give_usual_keys(message: &mut Value) {
    let Some(fields) = message.as_object_mut() else { return };
    fields.shift_remove(MASKED);
    if let Some(speaker) = fields.shift_remove("from") {
        let role = match speaker.as_str() {
            Some("human") => "user".into(),
            Some("gpt" | "function_call") => "assistant".into(),
            Some("observation") => "tool".into(),
            _ => speaker,
        };
        fields.entry("role").or_insert(role);
    }
    if let Some(content) = fields.shift_remove("value") {
        fields.entry("content").or_insert(content);
    }
}

fn list(row: &Row, column: &str) -> Result<Vec<Value>> {
    match structure(cell(row, column)?) {
        Ok(Value::Array(values)) => Ok(values),
        Ok(_) => Err(format!("{column:?} is not a list")),
        Err(error) => Err(format!("{column:?} is not a list in JSON: {error}")),
    }
}

/// The items of a cell that is a list, or a text that spells one.
pub(super) fn as_list(value: &Value) -> Option<Vec<Value>> {
    if value.as_str().is_some_and(|text| !text.trim_start().starts_with('[')) {
        return None;
    }
    if let Ok(Value::Array(items)) = structure(value) { Some(items) } else { None }
}

pub(super) fn is_list(value: &Value) -> bool {
    as_list(value).is_some()
}

/// A list of texts, such as a sentence's words.
pub(super) fn texts(row: &Row, column: &str) -> Result<Vec<String>> {
    let texts: Option<_> = list(row, column)?.iter().map(plain).collect();
    texts.ok_or_else(|| format!("{column:?} lists something that is no text"))
}

/// The chat as `Chat::from_json` takes it.
pub(super) fn chat(row: &Row, turns: &Turns, beside: &[(&str, String)]) -> Result<Value> {
    let messages = match turns {
        Turns::Listed(column) => list(row, column)?,
        Turns::Pair { history, prompt, context, reasoning, response } => {
            let mut messages = earlier_turns(row, history)?;
            let asked = asking(row, prompt, context)?;
            let answer = response.as_ref().map(|column| answering(row, column, reasoning));
            let answer = answer.transpose()?.unwrap_or_default();
            // The messages of a preferred answer often start with the prompt again.
            let is_same = |(one, other): (&Value, &Value)| {
                ["role", "content"].iter().all(|key| one[key].is_string() && one[key] == other[key])
            };
            let repeats = answer.len() > asked.len() && asked.iter().zip(&answer).all(is_same);
            let repeated = if repeats { asked.len() } else { 0 };
            messages.extend(asked.into_iter().chain(answer.into_iter().skip(repeated)));
            messages
        }
    };
    // `json!` would copy the messages.
    let mut chat = Value::from_iter([("messages", messages)]);
    for (key, column) in beside.iter().filter(|(_, column)| is_filled(row, column)) {
        chat[key] = match *key {
            "system" => text(row, column)?.into(),
            _ => structure(cell(row, column)?)
                .map_err(|error| format!("{column:?} is not JSON: {error}"))?,
        };
    }
    Ok(chat)
}

/// Alpaca's history: pairs of a prompt and its response, or else messages.
fn earlier_turns(row: &Row, column: &Option<String>) -> Result<Vec<Value>> {
    let Some(column) = column.as_ref().filter(|column| is_filled(row, column)) else {
        return Ok(Vec::new());
    };
    let turns = list(row, column)?.into_iter().flat_map(|entry| match entry.as_array() {
        Some(pair) if pair.len() == 2 => vec![
            json!({"role": "user", "content": pair[0]}),
            json!({"role": "assistant", "content": pair[1]}),
        ],
        _ => vec![entry],
    });
    Ok(turns.collect())
}

/// `row` with the answers in its history only read, since a preference is about the last.
pub(super) fn with_history_masked(row: &Row, turns: &Turns) -> Result<Row> {
    let mut row = row.clone();
    if let Turns::Pair { history: history @ Some(column), .. } = turns {
        let messages = masked(earlier_turns(&row, history)?);
        row.cells.insert(0, (column.clone(), messages.into()));
    }
    Ok(row)
}

fn masked(mut messages: Vec<Value>) -> Vec<Value> {
    for message in messages.iter_mut().filter_map(Value::as_object_mut) {
        message.insert(MASKED.into(), true.into());
    }
    messages
}

/// A prompt with its context, or a list of messages whose answers are only read.
fn asking(row: &Row, prompt: &str, context: &[String]) -> Result<Vec<Value>> {
    let context = context.iter().filter(|column| is_filled(row, column));
    if let Some(messages) = messages_in(cell(row, prompt)?) {
        refuse_beside_messages(context, prompt)?;
        return Ok(masked(messages));
    }
    let mut content = text(row, prompt)?;
    for column in context {
        content = format!("{content}\n\n{}", text(row, column)?);
    }
    Ok(vec![json!({"role": "user", "content": content})])
}

/// A response with its reasoning, or a list of messages.
fn answering(row: &Row, response: &str, reasoning: &Option<String>) -> Result<Vec<Value>> {
    let reasoning = reasoning.as_ref().filter(|column| is_filled(row, column));
    let value = cell(row, response)?;
    if let Some(messages) = single_message(value).or_else(|| messages_in(value)) {
        refuse_beside_messages(reasoning.into_iter(), response)?;
        return Ok(messages);
    }
    let mut message = json!({"role": "assistant", "content": text(row, response)?});
    if let Some(column) = reasoning {
        message["reasoning_content"] = text(row, column)?.into();
    }
    Ok(vec![message])
}

fn refuse_beside_messages<'a>(
    mut columns: impl Iterator<Item = &'a String>,
    messages: &str,
) -> Result<()> {
    match columns.next() {
        None => Ok(()),
        Some(column) => Err(format!(
            "{column:?} has no place, since {messages:?} holds messages; write it into them, or add --ignore {column}"
        )),
    }
}
