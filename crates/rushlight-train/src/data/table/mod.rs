//! Reads the rows of a table in any format, one at a time.

mod delimited;
mod grid;
mod json;
mod parquet;
mod workbook;

use std::ops::ControlFlow;

use rushlight::Result;
use serde_json::Value;

use super::file::{DataFile, Format};

pub(crate) struct Row {
    /// Its first line, or its number where the format has no lines.
    pub number: usize,
    pub cells: Vec<(String, Value)>,
    /// Whether empty rows were passed over just before it.
    pub follows_empty: bool,
}

impl Row {
    /// The cell of `column`, unless it is missing or null.
    pub fn get(&self, column: &str) -> Option<&Value> {
        let exact = self.cells.iter().find(|(name, _)| name == column);
        let cell = exact.or_else(|| self.cells.iter().find(|(name, _)| same_name(name, column)));
        cell.map(|(_, value)| value).filter(|value| !value.is_null())
    }
}

/// Whether two column names differ only in case, spaces, hyphens and underscores.
pub(crate) fn same_name(one: &str, other: &str) -> bool {
    let counts = |c: &char| !c.is_whitespace() && !matches!(c, '_' | '-' | '\u{feff}');
    let [one, other] =
        [one, other].map(|name| name.chars().filter(counts).flat_map(char::to_lowercase));
    one.eq(other)
}

/// Takes a row, and says whether to read on.
pub(crate) type Visit<'a> = &'a mut dyn FnMut(Row) -> Result<ControlFlow<()>>;

/// What a reader is told of the columns.
#[derive(Clone, Copy)]
pub(crate) struct Wanted<'a> {
    /// Names by which a header is told from the lines above it.
    pub likely: &'a [String],
    /// The columns whose values are needed. The others may come as null.
    pub needed: &'a [&'a str],
}

/// Visits the rows of `file` that are not empty. Returns a remark on each part that it passed over.
pub(crate) fn read(file: &DataFile, wanted: Wanted<'_>, visit: Visit<'_>) -> Result<Vec<String>> {
    match file.format {
        Format::Delimited => delimited::read(file, wanted, visit),
        Format::Workbook => workbook::read(file, wanted, visit),
        Format::Json => json::read(file, visit).map(|()| Vec::new()),
        Format::Parquet => parquet::read(file, wanted, visit).map(|()| Vec::new()),
        Format::Text => delimited::read_lines(file, visit).map(|()| Vec::new()),
    }
}

/// The size of the strings in a cell.
pub(crate) fn text_bytes(value: &Value) -> usize {
    match value {
        Value::String(text) => text.len(),
        Value::Array(values) => values.iter().map(text_bytes).sum(),
        Value::Object(values) => values.values().map(text_bytes).sum(),
        _ => 0,
    }
}
