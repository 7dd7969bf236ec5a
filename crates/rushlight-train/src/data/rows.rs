//! The rows of tables as they stand, for an objective that makes its own examples of them.

use std::ops::ControlFlow;

use rushlight::Result;
use serde_json::Value;

use super::file::DataFile;
use super::table::{self, Row, Wanted};
use super::{Source, record, targets};

/// One row of a table. Its errors name the file, the place and the column.
pub struct Record<'a> {
    row: &'a Row,
    file: &'a DataFile,
}

impl Record<'_> {
    /// The cell of `column`, unless it is missing or null. In CSV every cell is a string.
    pub fn get(&self, column: &str) -> Option<&Value> {
        self.row.get(column)
    }

    /// The cell as a text.
    pub fn text(&self, column: &str) -> Result<String> {
        record::text(self.row, column).map_err(|problem| self.refuse(problem))
    }

    /// The cell as a finite number.
    pub fn number(&self, column: &str) -> Result<f32> {
        targets::value(&self.text(column)?, column).map_err(|problem| self.refuse(problem))
    }

    /// An error at this row.
    pub fn refuse(&self, problem: impl std::fmt::Display) -> rushlight::Error {
        self.file.at(self.row.number, problem)
    }
}

impl Source {
    /// What `parse` makes of each row.
    pub fn rows<T>(&self, mut parse: impl FnMut(&Record<'_>) -> Result<T>) -> Result<Vec<T>> {
        let mut all = Vec::new();
        for part in &self.parts {
            let layout = part.layout.as_ref().ok_or_else(|| part.file.refuse("it is no table"))?;
            let wanted = Wanted { likely: &self.likely, needed: &layout.columns(), spare: &[] };
            table::read(&part.file, wanted, &mut |row| {
                all.push(parse(&Record { row: &row, file: &part.file })?);
                Ok(ControlFlow::Continue(()))
            })?;
        }
        Ok(all)
    }
}
