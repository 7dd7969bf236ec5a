//! One line of a grid, before a header names its cells.

use super::same_name;
use crate::data::file::Format;

pub(super) struct Line {
    pub number: usize,
    pub cells: Vec<String>,
    /// The lines just before it that hold only separators.
    pub separators_before: usize,
}

impl Line {
    pub fn new(number: usize) -> Self {
        Self { number, cells: Vec::new(), separators_before: 0 }
    }

    pub fn filled(&self) -> usize {
        self.cells.iter().filter(|cell| !cell.trim().is_empty()).count()
    }

    pub fn likely_names(&self, likely: &[String]) -> usize {
        likely.iter().filter(|name| self.cells.iter().any(|cell| same_name(cell, name))).count()
    }

    /// Its cells as a header.
    pub fn names(&self) -> Vec<String> {
        let mut names: Vec<_> = self.cells.iter().map(|name| name.trim().to_owned()).collect();
        while names.pop_if(|name| name.is_empty()).is_some() {}
        names
    }

    /// Whether it holds `names` in any order, and nothing else.
    pub fn repeats(&self, names: &[String]) -> bool {
        let named = names.iter().filter(|name| !name.is_empty());
        match names {
            [only] => self.cells.first() == Some(only),
            _ => {
                named.clone().all(|name| self.cells.iter().any(|cell| same_name(cell, name)))
                    && self.filled() == named.count()
            }
        }
    }

    /// The number of the line after it.
    pub fn next(&self, format: Format) -> usize {
        let breaks = self.cells.iter().map(|cell| cell.matches('\n').count());
        self.number + 1 + if format == Format::Delimited { breaks.sum() } else { 0 }
    }
}
