//! JSON as data sets hold it: perhaps encoded once more, and padded with nulls.

use serde_json::{Value, json};

use super::Object;

/// What a text of JSON stands for, however often it was encoded. Other values stay as they are.
pub(super) fn decoded(mut value: Value) -> Value {
    while let Some(inner) = value.as_str().and_then(|text| text.parse().ok()) {
        value = inner;
    }
    value
}

/// The items of a list, or the one value that stands in place of a list.
pub(super) fn listed(value: Value) -> Vec<Value> {
    match decoded(value) {
        Value::Array(items) => items,
        Value::Null => Vec::new(),
        blank if blank == "" => Vec::new(),
        only => vec![only],
    }
}

/// Without its nulls, which Parquet gives each message for the keys of all others.
pub(super) fn object(value: Value) -> Option<Object> {
    let Value::Object(mut object) = decoded(value) else { return None };
    object.retain(|_, value| !value.is_null());
    Some(object)
}

/// Removes the first of `names` that holds anything, or else the first that is there.
pub(super) fn take(object: &mut Object, names: &[&str]) -> Option<Value> {
    let is_filled =
        |name: &&&str| object.get(**name).is_some_and(|it| it != "" && *it != json!([]));
    let name =
        names.iter().find(is_filled).or(names.iter().find(|it| object.contains_key(**it)))?;
    object.shift_remove(*name)
}

pub(super) fn text(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.trim_start_matches('\u{feff}').replace("\r\n", "\n")),
        Value::Number(_) | Value::Bool(_) => Some(value.to_string()),
        _ => None,
    }
}
