//! Reads the rows of a table in any format, one at a time.

pub(super) mod conll;
mod delimited;
mod grid;
mod header;
mod json;
mod json_text;
mod line;
mod parquet;
mod parquet_pages;
mod parquet_schema;
mod thrift;
mod workbook;

use std::ops::ControlFlow;

use rushlight::Result;
use serde_json::Value;

pub(super) use self::parquet::class_names;
use super::file::{DataFile, Format};
use super::limits;
use super::shape::Shape;

const MARK: &[u8] = "\u{feff}".as_bytes();

#[derive(Clone)]
pub(crate) struct Row {
    /// Its first line, or its number where the format has no lines.
    pub number: usize,
    pub cells: Vec<(String, Value)>,
    /// How many empty rows were passed over just before it.
    pub empty_before: usize,
}

impl Row {
    /// The empty rows that were passed over just before it.
    pub fn empty_rows_before(&self) -> impl Iterator<Item = Row> + use<> {
        let numbers = self.number - self.empty_before..self.number;
        numbers.map(|number| Row { number, cells: Vec::new(), empty_before: 0 })
    }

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

/// What a [`Visit`] returns.
pub(crate) fn read_on_if(is_wanted: bool) -> ControlFlow<()> {
    if is_wanted { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
}

/// What a reader is told of the columns.
#[derive(Clone, Copy)]
pub(crate) struct Wanted<'a> {
    /// Names by which a header is told from the lines above it.
    pub likely: &'a [String],
    /// The columns whose values are needed. The others may come as null.
    pub needed: &'a [&'a str],
    /// Further columns whose texts are looked at, and which may hold anything.
    pub spare: &'a [&'a str],
}

/// Finds where the rows of `file` are. Returns a remark on each part that holds none.
pub(crate) fn survey(file: &mut DataFile, likely: &[String]) -> Result<Vec<String>> {
    if file.format != Format::Workbook {
        survey_json(file, likely)?;
        return Ok(Vec::new());
    }
    let (sheets, remarks) = workbook::survey(file, likely)?;
    file.shape = Shape::Sheets(sheets);
    Ok(remarks)
}

pub(super) fn survey_json(file: &mut DataFile, likely: &[String]) -> Result<()> {
    if file.format == Format::Json && file.shape == Shape::Rows && !file.is_version_1 {
        file.shape = json::survey(file, likely)?;
    }
    Ok(())
}

/// Visits the rows of `file` that are not empty. Returns a remark on each part that it passed over.
pub(crate) fn read(file: &DataFile, wanted: Wanted<'_>, visit: Visit<'_>) -> Result<Vec<String>> {
    let visit = &mut |row: Row| {
        let bytes: usize = row.cells.iter().map(|(_, value)| least_bytes(value)).sum();
        if row.cells.len() > limits::COLUMNS {
            return Err(file.at(row.number, limits::too_many_columns()));
        }
        if bytes > limits::ROW_BYTES {
            return Err(file.at(row.number, limits::row_too_long()));
        }
        visit(row)
    };
    match file.format {
        Format::Delimited => delimited::read(file, wanted, visit),
        Format::Workbook => workbook::read(file, wanted, visit),
        Format::Json => json::read(file, visit).map(|()| Vec::new()),
        Format::Parquet => parquet::read(file, wanted, visit).map(|()| Vec::new()),
        Format::Conll => conll::read(file, visit).map(|()| Vec::new()),
        Format::Text => delimited::read_lines(file, visit).map(|()| Vec::new()),
    }
}

/// No more than a cell takes when it is written out: its strings, and a byte for each item.
fn least_bytes(value: &Value) -> usize {
    let item = |value| 1 + least_bytes(value);
    match value {
        Value::Array(values) => values.iter().map(item).sum(),
        Value::Object(values) => values.values().map(item).sum(),
        other => text_bytes(other),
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
