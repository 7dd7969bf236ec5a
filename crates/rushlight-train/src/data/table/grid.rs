//! Names the cells of a grid, as a CSV file or a sheet has, by its header.

use rushlight::Result;
use serde_json::Value;

use super::header::{self, HEAD_LINES};
use super::line::Line;
use super::{Row, Visit, same_name};
use crate::data::file::{DataFile, Format};

pub(super) fn read(
    file: &DataFile,
    lines: impl Iterator<Item = Result<Line>>,
    likely: &[String],
    visit: Visit<'_>,
) -> Result<Vec<String>> {
    let is_delimited = file.format == Format::Delimited;
    let mut lines = without_blanks(lines, is_delimited);
    let mut head = lines.by_ref().take(HEAD_LINES).collect::<Result<Vec<_>>>()?;
    let above = header::find(&head, likely);
    let Some(first) = head.get(above).map(|line| line.number) else { return Ok(Vec::new()) };
    // Some programs end every row but the header with a separator.
    let usual = head.iter().skip(above + 1).map(|line| line.cells.len()).min().unwrap_or(0);
    let has_header = file.is_version_1
        || header::is_header(&head, above, likely).map_err(|problem| file.at(first, problem))?;
    let (header, remark) = if has_header {
        let remark = (above > 0).then_some("took this as the header, and skipped what is above it");
        (head.drain(..=above).next_back().expect("it was found"), remark)
    } else {
        let number = if is_delimited { 0 } else { head[0].number - 1 };
        let header = Line { cells: vec!["text".into()], ..Line::new(number) };
        (header, Some("took this as a row, since it does not look like a header"))
    };

    let (mut names, mut next) = (header.names(), header.next(file.format));
    for line in head.into_iter().map(Ok).chain(lines) {
        let line = line?;
        let (number, gap) = (line.number, line.number.saturating_sub(next));
        next = line.next(file.format);
        if line.cells == [""] && names.len() != 1 {
            continue;
        }
        // Files that are joined end to end repeat their header.
        if has_header && !file.is_version_1 && line.repeats(&names) {
            names = line.names();
            continue;
        }
        // A separator that should have been quoted shifts the fields. A sheet's cells cannot shift.
        let overflows = line.cells.len() > header.cells.len().max(usual)
            || line.cells.iter().skip(names.len()).any(|cell| !cell.trim().is_empty());
        if is_delimited && overflows {
            let (found, expected) = (line.cells.len(), names.len());
            return Err(file.at(number, format_args!(
                "{found} fields, but line {first} has {expected}; put quotes around a text that holds the separator"
            )));
        }
        if !file.is_version_1 && is_other_header(&line, &names, likely) {
            return Err(
                file.at(number, "another header stands here; give joined files the same one")
            );
        }
        // A blank line cannot be a row of several fields.
        let empty_before =
            if is_delimited && names.len() > 1 { line.separators_before } else { gap };
        let lacking = if is_delimited { Value::Null } else { "".into() };
        let values = line.cells.into_iter().map(Value::String).chain(std::iter::repeat(lacking));
        let cells = names.iter().cloned().zip(values).filter(|(name, _)| !name.is_empty());
        if visit(Row { number, cells: cells.collect(), empty_before })?.is_break() {
            break;
        }
    }
    Ok(Vec::from_iter(remark.map(|remark| format!("{}: {remark}", file.place(first)))))
}

fn without_blanks(
    lines: impl Iterator<Item = Result<Line>>,
    is_delimited: bool,
) -> impl Iterator<Item = Result<Line>> {
    let mut separators = 0;
    lines.filter_map(move |line| match line {
        // A table of one column writes an empty text as `""`, which is a row, unlike a blank line.
        Ok(line) if line.filled() > 0 || (is_delimited && line.cells == [""]) => {
            Some(Ok(Line { separators_before: std::mem::take(&mut separators), ..line }))
        }
        Ok(line) => {
            separators += usize::from(line.cells.len() > 1);
            None
        }
        Err(error) => Some(Err(error)),
    })
}

/// Whether each cell is a likely name or one of `names`, and some are of either kind.
fn is_other_header(line: &Line, names: &[String], likely: &[String]) -> bool {
    let is_among = |cell: &String, names: &[String]| names.iter().any(|it| same_name(it, cell));
    line.cells.len() > 1
        // Nearly every row fails this at its first cell, which keeps a wide table quick.
&& line.cells.iter().all(|cell| is_among(cell, names) || is_among(cell, likely))
&& line.cells.iter().any(|cell| !cell.is_empty() && is_among(cell, names))
        && line.likely_names(likely) > 1
}
