//! JSON Lines, JSON arrays, and the objects that programs put around a table.

use std::io::BufRead;

use rushlight::Result;
use serde_json::Value;

use super::json_text::Scanner;
use super::{Row, Visit, same_name};
use crate::data::file::DataFile;
use crate::data::limits;
use crate::data::packing::extension;
use crate::data::shape::Shape;
use crate::errors::listed;

/// Keys whose list holds the rows, whatever stands beside it.
const LISTS: [&str; 7] = ["data", "examples", "instances", "items", "records", "rows", "samples"];

/// What a member holds is told from so many of its keys.
const MOST_INNER_KEYS: usize = 64;

/// A member of the object that a file starts with.
struct Member {
    key: String,
    holds: Holds,
    /// The keys of the member itself, or of its first element.
    inner_keys: Vec<String>,
}

#[derive(Clone, Copy, PartialEq)]
enum Holds {
    Scalar,
    Object,
    /// A list that starts with an object.
    Objects,
    OtherList,
}

impl Member {
    fn read(key: String, text: &mut Scanner<'_, impl BufRead>) -> Result<Self> {
        let is_list = text.take(b'[')?;
        let is_object = text.take(b'{')?;
        let mut inner_keys = Vec::new();
        while is_object && let Some(key) = text.key()? {
            if inner_keys.len() < MOST_INNER_KEYS {
                inner_keys.push(key);
            }
            text.pass(|_| true)?;
        }
        while is_list && text.has_element()? {
            text.pass(|_| true)?;
        }
        let holds = match (is_list, is_object) {
            (true, true) => Holds::Objects,
            (true, false) => Holds::OtherList,
            (false, true) => Holds::Object,
            (false, false) => text.pass(|_| true).map(|_| Holds::Scalar)?,
        };
        Ok(Self { key, holds, inner_keys })
    }

    fn is_chat(&self) -> bool {
        let has = |keys: [&str; 2]| self.inner_keys.iter().any(|key| keys.contains(&key.as_str()));
        let is_turn = has(["role", "from"]) && has(["content", "value"]);
        self.holds == Holds::Objects && is_turn
    }
}

/// Tells a file that is one object around its rows from one whose objects are the rows.
pub(super) fn survey(file: &DataFile, likely: &[String]) -> Result<Shape> {
    let (mut text, mut members) = (Scanner::new(file, file.text()?, 1), Vec::new());
    if !text.take(b'{')? {
        let is_array = text.take(b'[')? && file.line_ends <= 1;
        return Ok(if is_array { Shape::Array } else { Shape::Rows });
    }
    let mut read_members = || {
        while let Some(key) = text.key()? {
            let member = Member::read(key, &mut text)?;
            if members.len() <= limits::COLUMNS {
                members.push(member);
            }
        }
        text.peek()
    };
    match read_members() {
        Ok(None) => shape_of(&members, file, likely),
        // Reading it as a row says better what is wrong, unless it is too long for one.
        Err(error) if file.bytes > limits::ROW_BYTES as u64 && extension(&file.path) == "json" => {
            Err(error)
        }
        _ => Ok(Shape::Rows),
    }
}

fn shape_of(members: &[Member], file: &DataFile, likely: &[String]) -> Result<Shape> {
    let is_likely = |key: &String| likely.iter().any(|name| same_name(name, key));
    let has_likely_keys = |member: &Member| member.inner_keys.iter().any(is_likely);
    let all_hold = |holds| !members.is_empty() && members.iter().all(|it| it.holds == holds);
    let list_named = |keys: &[&str]| {
        let is_list = |member: &Member| matches!(member.holds, Holds::Objects | Holds::OtherList);
        members.iter().position(|member| is_list(member) && keys.contains(&member.key.as_str()))
    };
    if members.iter().any(Member::is_chat) {
        return Ok(Shape::Row);
    }
    let has_column = members.iter().any(|member| is_likely(&member.key));
    if all_hold(Holds::Object) {
        let is_numbered = |key: &String| key.parse::<i64>().is_ok();
        let is_keyed =
            members.iter().all(|it| is_numbered(&it.key)) || has_likely_keys(&members[0]);
        return Ok(match (has_column, is_keyed) {
            (false, true) => Shape::Keyed,
            (false, _) if !members[0].inner_keys.iter().all(is_numbered) => Shape::Settings,
            _ => Shape::Columns,
        });
    }

    let mut lists =
        Vec::from_iter((0..members.len()).filter(|&at| members[at].holds == Holds::Objects));
    if lists.iter().any(|&at| has_likely_keys(&members[at])) {
        lists.retain(|&at| has_likely_keys(&members[at]));
    }
    let is_row = members.iter().any(|it| it.holds == Holds::Scalar && is_likely(&it.key));
    let member = match (&lists[..], list_named(&LISTS)) {
        ([_, _, ..], _) if !is_row && has_likely_keys(&members[lists[0]]) => {
            let keys = Vec::from_iter(lists.iter().map(|&at| &members[at].key));
            return Err(file.refuse(format_args!(
                "it holds several lists of rows, {}; save each as a file of its own",
                listed(&keys)
            )));
        }
        (&[only], _) if !is_row && has_likely_keys(&members[only]) => only,
        (_, Some(named)) if !is_row || has_likely_keys(&members[named]) => named,
        _ if all_hold(Holds::OtherList) => return Ok(Shape::Columns),
        (&[only], _) if !has_column => only,
        _ => return Ok(if has_column { Shape::Row } else { Shape::Settings }),
    };
    // pandas' `split` names the columns apart from the rows.
    let names = match list_named(&["columns"]).filter(|&at| at != member) {
        Some(at) => at_member(file, at)?.value()?.as_array().cloned().unwrap_or_default(),
        None => Vec::new(),
    };
    let name = |name: Value| name.as_str().map_or_else(|| name.to_string(), str::to_owned);
    Ok(Shape::Listed { member, names: names.into_iter().map(name).collect() })
}

/// A scanner at the value of the member with this index.
fn at_member(file: &DataFile, member: usize) -> Result<Scanner<'_, impl BufRead>> {
    let mut text = Scanner::new(file, file.text()?, 1);
    text.take(b'{')?;
    for _ in 0..member {
        text.key()?;
        text.pass(|_| true)?;
    }
    text.key().map(|_| text)
}

pub(super) fn read(file: &DataFile, visit: Visit<'_>) -> Result<()> {
    match &file.shape {
        Shape::Listed { member, names } => {
            let mut text = at_member(file, *member)?;
            text.take(b'[')?;
            visit_numbered(visit, || {
                if text.has_element()? { Ok(Some(cells(text.value()?, names))) } else { Ok(None) }
            })
        }
        Shape::Keyed => {
            let mut text = Scanner::new(file, file.text()?, 1);
            text.take(b'{')?;
            visit_numbered(visit, || text.key()?.map(|_| Ok(cells(text.value()?, &[]))).transpose())
        }
        Shape::Columns => read_columns(file, visit),
        _ => read_rows(file, visit),
    }
}

type Cells = Vec<(String, Value)>;

/// Visits the rows that `next` gives, which may all stand on one line.
fn visit_numbered(visit: Visit<'_>, mut next: impl FnMut() -> Result<Option<Cells>>) -> Result<()> {
    let mut number = 1;
    while let Some(cells) = next()?
        && visit(Row { number, cells, empty_before: 0 })?.is_continue()
    {
        number += 1;
    }
    Ok(())
}

/// A list is a chat, or else a row whose cells have `names` or their numbers.
fn cells(row: Value, names: &[String]) -> Cells {
    match row {
        Value::Object(cells) => cells.into_iter().collect(),
        Value::Array(values) if !names.is_empty() || !values.iter().all(Value::is_object) => {
            let name = |at: usize| names.get(at).cloned().unwrap_or_else(|| at.to_string());
            values.into_iter().enumerate().map(|(at, value)| (name(at), value)).collect()
        }
        turns @ Value::Array(_) => vec![("messages".into(), turns)],
        text => vec![("text".into(), text)],
    }
}

fn read_rows(file: &DataFile, visit: Visit<'_>) -> Result<()> {
    let mut text = Scanner::new(file, file.text()?, 1);
    let (is_array, mut rows) = (text.take(b'[')?, 0);
    while !is_array || text.has_element()? {
        while text.take(b',')? {}
        match text.peek()? {
            None => return Ok(()),
            Some(b'{' | b'[' | b'"') => {}
            Some(b'n') if is_array => {}
            _ => return Err(text.refuse(r#"not valid JSON: expected a row such as {"text": "…"}"#)),
        }
        rows += 1;
        let number = if file.shape == Shape::Array { rows } else { text.line };
        let cells = cells(text.value()?, &[]);
        if visit(Row { number, cells, empty_before: 0 })?.is_break() {
            return Ok(());
        }
    }
    match text.peek()? {
        None => Ok(()),
        _ => Err(text.refuse("more follows the array; give one array, or an object on each line")),
    }
}

/// Holds the text of each column, and reads them side by side.
fn read_columns(file: &DataFile, visit: Visit<'_>) -> Result<()> {
    if file.bytes > limits::COLUMNS_BYTES as u64 || !limits::has_memory(2 * file.bytes as usize) {
        return Err(file.refuse(
            "it lists one column after another, and is too large to hold; save it as JSON Lines, with orient=\"records\" and lines=True in pandas",
        ));
    }
    let (mut text, mut texts) = (Scanner::new(file, file.text()?, 1), Vec::new());
    text.take(b'{')?;
    while let Some(name) = text.key()? {
        let (line, mut bytes) = (text.line, Vec::new());
        text.pass(|block| {
            bytes.extend_from_slice(block);
            true
        })?;
        texts.push((name, line, bytes));
        if texts.len() > limits::COLUMNS {
            return Err(file.refuse(limits::too_many_columns()));
        }
    }
    let mut columns = Vec::new();
    for (name, line, bytes) in &texts {
        let mut text = Scanner::new(file, &bytes[..], *line);
        let is_list = !text.take(b'{')? && text.take(b'[')?;
        columns.push((name, is_list, text));
    }
    visit_numbered(visit, || {
        let (mut cells, mut first_key) = (Vec::new(), None);
        for (name, is_list, text) in &mut columns {
            let key = if *is_list { text.has_element()?.then(String::new) } else { text.key()? };
            if *first_key.get_or_insert_with(|| key.clone()) != key {
                let first = &texts[0].0;
                return Err(file.refuse(format_args!(
                    "the columns {first:?} and {name:?} do not have the same rows"
                )));
            }
            if key.is_some() {
                cells.push((name.to_string(), text.value()?));
            }
        }
        Ok((!cells.is_empty()).then_some(cells))
    })
}
