//! JSON with the spelling of Python's `json.dumps`, and the `tojson` filter.

use std::fmt::Write;

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, State, Value};

use super::failure::refusal;

const DEEPEST_NESTING: usize = 128;
const WIDEST_INDENT: usize = 64;

struct Writer<'a, 'template, 'environment> {
    state: &'a State<'template, 'environment>,
    text: String,
    indent: Option<usize>,
    item_separator: String,
    key_separator: String,
    sort_keys: bool,
    ensure_ascii: bool,
}

pub(super) fn to_json(state: &State, value: &Value, options: Kwargs) -> Result<String, Error> {
    let indent = options.get::<Option<usize>>("indent")?.map(|indent| indent.min(WIDEST_INDENT));
    let separators = options.get::<Option<Value>>("separators")?;
    let separator = |position, usual: &str| match &separators {
        Some(given) => given.get_item_by_index(position).map(|text| text.to_string()),
        None => Ok(usual.to_owned()),
    };
    let mut writer = Writer {
        state,
        text: String::new(),
        indent,
        item_separator: separator(0, if indent.is_some() { "," } else { ", " })?,
        key_separator: separator(1, ": ")?,
        sort_keys: options.get::<Option<bool>>("sort_keys")?.unwrap_or(false),
        ensure_ascii: options.get::<Option<bool>>("ensure_ascii")?.unwrap_or(false),
    };
    options.assert_all_used()?;
    writer.value(value, 0)?;
    Ok(writer.text)
}

/// What `json.dumps` writes, with a space after each comma and colon.
pub(super) fn python_json(value: &serde_json::Value) -> String {
    use serde_json::Value::{Array, Number, Object};
    match value {
        Array(items) => format!("[{}]", Vec::from_iter(items.iter().map(python_json)).join(", ")),
        Object(entries) => {
            let entry = |(key, item): (&String, _)| {
                format!("{}: {}", serde_json::Value::from(&**key), python_json(item))
            };
            format!("{{{}}}", Vec::from_iter(entries.iter().map(entry)).join(", "))
        }
        Number(number) if number.is_f64() => float(number.as_f64().unwrap_or_default()),
        other => other.to_string(),
    }
}

/// The keys and values of a map, in its own order.
fn entries(map: &Value) -> Vec<(Value, Value)> {
    map.as_object().and_then(|map| map.try_iter_pairs()).into_iter().flatten().collect()
}

impl Writer<'_, '_, '_> {
    fn value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        if depth > DEEPEST_NESTING {
            return Err(refusal("tojson got a value that is nested too deeply"));
        }
        match value.kind() {
            ValueKind::None => self.write("null"),
            ValueKind::Bool => self.write(if value.is_true() { "true" } else { "false" }),
            ValueKind::Number if value.is_integer() => self.write(&value.to_string()),
            ValueKind::Number => self.write(&float(f64::try_from(value.clone())?)),
            ValueKind::String => self.string(&value.to_string()),
            ValueKind::Seq | ValueKind::Iterable => {
                self.collection(["[", "]"], value.try_iter()?.map(|item| (None, item)), depth)
            }
            ValueKind::Map => {
                let mut entries = entries(value);
                if self.sort_keys {
                    entries.sort_by(|left, right| left.0.cmp(&right.0));
                }
                let entries = entries.into_iter().map(|(key, item)| (Some(key), item));
                self.collection(["{", "}"], entries, depth)
            }
            other => Err(refusal(format!("tojson cannot write a value that is {other}"))),
        }
    }

    fn collection(
        &mut self,
        [open, close]: [&str; 2],
        items: impl Iterator<Item = (Option<Value>, Value)>,
        depth: usize,
    ) -> Result<(), Error> {
        self.write(open)?;
        let mut is_empty = true;
        for (key, item) in items {
            if !std::mem::replace(&mut is_empty, false) {
                self.write(&self.item_separator.clone())?;
            }
            self.new_line(depth + 1)?;
            if let Some(key) = key {
                self.string(&key.to_string())?;
                self.write(&self.key_separator.clone())?;
            }
            self.value(&item, depth + 1)?;
        }
        if !is_empty {
            self.new_line(depth)?;
        }
        self.write(close)
    }

    fn new_line(&mut self, depth: usize) -> Result<(), Error> {
        let Some(indent) = self.indent else { return Ok(()) };
        self.write(&format!("\n{:1$}", "", indent * depth))
    }

    fn string(&mut self, text: &str) -> Result<(), Error> {
        let quoted = serde_json::Value::from(text).to_string();
        if !self.ensure_ascii {
            return self.write(&quoted);
        }
        let mut escaped = String::new();
        for unit in quoted.encode_utf16() {
            match u8::try_from(unit) {
                Ok(byte @ ..0x7f) => escaped.push(byte.into()),
                _ => write!(escaped, "\\u{unit:04x}")?,
            }
        }
        self.write(&escaped)
    }

    fn write(&mut self, text: &str) -> Result<(), Error> {
        self.state.consume_fuel(1 + text.len() as u64 / 64)?;
        self.text.push_str(text);
        Ok(())
    }
}

/// Rust and Python turn to an exponent at the same sizes, but Python's has a sign and two digits.
fn float(number: f64) -> String {
    let text = format!("{number:?}");
    match text
        .split_once('e')
        .and_then(|(digits, power)| Some((digits, power.parse::<i32>().ok()?)))
    {
        Some((digits, power)) => format!("{digits}e{power:+03}"),
        None => text,
    }
}
