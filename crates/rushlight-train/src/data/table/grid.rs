//! Finds the header in a grid of cells, as a CSV file or a sheet has, and names the cells below it.

use rushlight::Result;
use serde_json::Value;

use super::{Row, Visit, same_name};
use crate::data::file::{DataFile, Format};

/// The header is among this many first lines that hold anything.
pub(super) const HEAD_LINES: usize = 20;

pub(super) struct Line {
    pub number: usize,
    pub cells: Vec<String>,
}

impl Line {
    pub fn filled(&self) -> usize {
        self.cells.iter().filter(|cell| !cell.trim().is_empty()).count()
    }

    pub fn likely_names(&self, likely: &[String]) -> usize {
        likely.iter().filter(|name| self.cells.iter().any(|cell| same_name(cell, name))).count()
    }
}

/// The header's index in `head`: the line with the most likely names, or else the first that is
/// about as full as the others.
pub(super) fn find_header(head: &[Line], likely: &[String]) -> usize {
    let widest = head.iter().map(Line::filled).max().unwrap_or(0);
    let full = head.iter().position(|line| line.filled() * 2 > widest).unwrap_or(0);
    let names = head.iter().map(|line| line.likely_names(likely)).enumerate();
    match names.rev().max_by_key(|&(_, names)| names) {
        Some((index, 2..)) => index,
        // One likely name further down may just be a label such as "question".
        Some((index, 1)) if index < full || widest == 1 => index,
        _ => full,
    }
}

pub(super) fn read(
    file: &DataFile,
    lines: impl Iterator<Item = Result<Line>>,
    likely: &[String],
    visit: Visit<'_>,
) -> Result<Vec<String>> {
    // A table of one column writes an empty text as `""`, which is a row, unlike a blank line.
    let is_blank = |line: &Line| {
        line.filled() == 0 && (file.format != Format::Delimited || line.cells != [""])
    };
    let mut lines = lines.filter(|line| !line.as_ref().is_ok_and(is_blank));
    let head = lines.by_ref().take(HEAD_LINES).collect::<Result<Vec<_>>>()?;
    let above = find_header(&head, likely);
    // Some programs end every row but the header with a separator.
    let usual = head.iter().skip(above + 1).map(|line| line.cells.len()).min().unwrap_or(0);
    let mut head = head.into_iter().skip(above);
    let Some(header) = head.next() else { return Ok(Vec::new()) };
    let mut names: Vec<_> = header.cells.iter().map(|name| name.trim()).collect();
    while names.pop_if(|name| name.is_empty()).is_some() {}

    let number_after = |number: usize, cells: &[String]| match file.format {
        Format::Delimited => {
            number + 1 + cells.iter().map(|cell| cell.matches('\n').count()).sum::<usize>()
        }
        _ => number + 1,
    };
    let mut next = number_after(header.number, &header.cells);
    for line in head.map(Ok).chain(lines) {
        let Line { number, cells } = line?;
        if cells == [""] && names.len() != 1 {
            continue;
        }
        // A separator that should have been quoted shifts the fields. A sheet's cells cannot shift.
        let overflows = cells.len() > header.cells.len().max(usual)
            || cells.iter().skip(names.len()).any(|cell| !cell.trim().is_empty());
        if file.format == Format::Delimited && overflows {
            let (found, expected, header) = (cells.len(), names.len(), header.number);
            return Err(file.at(number, format_args!(
                "{found} fields, but the header on line {header} has {expected}; put quotes around a text that holds the separator"
            )));
        }
        // Files that are joined end to end repeat their header.
        if cells == header.cells {
            return Err(file.at(number, "the header stands here a second time; remove it"));
        }
        let follows_empty = number > std::mem::replace(&mut next, number_after(number, &cells));
        let lacking = if file.format == Format::Delimited { Value::Null } else { "".into() };
        let values = cells.into_iter().map(Value::String).chain(std::iter::repeat(lacking));
        let cells = names.iter().map(|&name| name.to_owned()).zip(values);
        let cells = cells.filter(|(name, _)| !name.is_empty()).collect();
        if visit(Row { number, cells, follows_empty })?.is_break() {
            break;
        }
    }
    let remark = format!(
        "{}: took this as the header, and skipped what is above it",
        file.place(header.number)
    );
    Ok(Vec::from_iter((above > 0).then_some(remark)))
}
