//! Excel workbooks, of which the sheets with the data's header are read.

use std::fmt::Display;
use std::io::{self, BufReader, Read};
use std::iter;
use std::ops::ControlFlow;

use calamine::{Data, DataRef, Reader, SheetType, SheetVisible, Xlsx, XlsxError};
use rushlight::{Error, Result};
use rushlight_models::catch_panic;
use zip::ZipArchive;

use super::header::{self, HEAD_LINES};
use super::line::Line;
use super::{Visit, Wanted, grid, same_name};
use crate::data::file::DataFile;
use crate::data::limits;
use crate::data::names::{Set, SetWord};
use crate::data::shape::{SHEET_ROWS, Shape};
use crate::errors::invalid;

type Workbook = Xlsx<BufReader<std::fs::File>>;

/// The first lines of a sheet that holds anything.
struct Sheet {
    name: String,
    /// The header's.
    names: Vec<String>,
    likely_names: usize,
    lines: usize,
}

impl Sheet {
    fn has(&self, name: &str) -> bool {
        self.names.iter().any(|own| same_name(own, name))
    }

    fn is_held_out(&self) -> bool {
        SetWord::of(&self.name).is_some_and(|word| word.is_alone && word.set != Set::Training)
    }

    /// Whether it has the columns of `main`, or at least those with usual names.
    fn continues(&self, main: &Self, likely: &[String]) -> bool {
        let is_usual = |name: &str| likely.iter().any(|it| same_name(it, name));
        let may_lack = |name: &str| main.likely_names >= 2 && !is_usual(name);
        main.names.iter().all(|name| self.has(name) || may_lack(name))
    }

    /// Whether it looks as much like data as `main` does, unlike a note or a summary.
    fn rivals(&self, main: &Self) -> bool {
        let is_as_large =
            self.names.len() >= main.names.len().min(2) && self.lines * 2 > main.lines;
        is_as_large || (self.lines > 1 && self.likely_names >= main.likely_names.max(1))
    }
}

/// The sheets to read, and a remark on each of the others.
pub(super) fn survey(file: &DataFile, likely: &[String]) -> Result<(Vec<String>, Vec<String>)> {
    check_size(file)?;
    let (mut workbook, mut sheets, mut remarks) = (open(file)?, Vec::new(), Vec::new());
    let mut skip = |name: &str, reason| {
        remarks.push(format!("{}: skipped the sheet {name:?} ({reason})", file.path.display()))
    };
    for sheet in workbook.sheets_metadata().to_vec() {
        if sheet.typ != SheetType::WorkSheet {
            continue;
        }
        if sheet.visible != SheetVisible::Visible {
            skip(&sheet.name, "hidden");
            continue;
        }
        let head = lines(file, &mut workbook, &sheet.name, 0)?.take(HEAD_LINES);
        let head = head.collect::<Result<Vec<_>>>()?;
        let above = header::find(&head, likely);
        if let Some(header) = head.get(above) {
            let names =
                header.cells.iter().filter(|name| !name.trim().is_empty()).cloned().collect();
            let (likely_names, lines) = (header.likely_names(likely), head.len() - above);
            sheets.push(Sheet { name: sheet.name, names, likely_names, lines });
        }
    }
    let rank = |sheet: &&Sheet| (sheet.likely_names, file.is_version_1 || !sheet.is_held_out());
    let Some(main) = sheets.iter().rev().max_by_key(rank) else { return Ok((Vec::new(), remarks)) };
    let mut chosen = Vec::new();
    for sheet in &sheets {
        if sheet.name == main.name {
            chosen.push(sheet.name.clone());
        } else if file.is_version_1 {
            skip(&sheet.name, "the run began without it");
        } else if sheet.is_held_out() && !main.is_held_out() {
            skip(&sheet.name, "named as data for validation or tests");
        } else if sheet.continues(main, likely) {
            chosen.push(sheet.name.clone());
        } else if sheet.rivals(main) {
            return Err(file.refuse(format_args!(
                "the sheets {:?} and {:?} have different headers; give them the same one, or hide the sheet that is not data",
                main.name, sheet.name
            )));
        } else {
            skip(&sheet.name, "not a table like the data");
        }
    }
    Ok((chosen, remarks))
}

pub(super) fn read(file: &DataFile, wanted: Wanted<'_>, visit: Visit<'_>) -> Result<Vec<String>> {
    let Shape::Sheets(sheets) = &file.shape else { unreachable!("a workbook is surveyed first") };
    let (mut workbook, mut remarks, mut flow) =
        (open(file)?, Vec::new(), ControlFlow::Continue(()));
    for (index, sheet) in sheets.iter().enumerate() {
        let lines = lines(file, &mut workbook, sheet, index * SHEET_ROWS)?;
        remarks.extend(grid::read(file, lines, wanted.likely, &mut |row| {
            flow = visit(row)?;
            Ok(flow)
        })?);
        if flow.is_break() {
            break;
        }
    }
    Ok(remarks)
}

fn open(file: &DataFile) -> Result<Workbook> {
    let raw = file.raw()?;
    parse(file, || Xlsx::new(BufReader::new(raw)))
}

fn parse<T>(file: &DataFile, step: impl FnOnce() -> Result<T, XlsxError>) -> Result<T> {
    catch_panic(step).map_err(|cause| damaged(file, cause))?.map_err(|error| damaged(file, error))
}

fn damaged(file: &DataFile, error: impl Display) -> Error {
    file.refuse(format_args!(
        "the workbook is damaged or has a password ({error}); save it again as .xlsx or .csv"
    ))
}

fn check_size(file: &DataFile) -> Result<()> {
    let mut archive =
        ZipArchive::new(BufReader::new(file.raw()?)).map_err(|error| damaged(file, error))?;
    let mut left = limits::WORKBOOK_BYTES.min(limits::unpacked_bytes(file.bytes));
    for index in 0..archive.len() {
        let part = archive.by_index(index).map_err(|error| damaged(file, error))?;
        let mut size = part.size();
        if size <= left {
            // The size that a part states may be wrong.
            size = io::copy(&mut part.take(left + 1), &mut io::sink())
                .map_err(|error| damaged(file, error))?;
        }
        left = left.checked_sub(size).ok_or_else(|| {
            file.refuse("the workbook is too large once unpacked; save it as .csv")
        })?;
    }
    Ok(())
}

/// The rows of a sheet that hold anything, numbered after `before`.
fn lines<'a>(
    file: &'a DataFile,
    workbook: &'a mut Workbook,
    sheet: &str,
    before: usize,
) -> Result<impl Iterator<Item = Result<Line>> + use<'a>> {
    let mut reader = parse(file, move || workbook.worksheet_cells_reader(sheet))?;
    // The reader fails if it is asked again after its last cell.
    let mut cells = iter::from_fn(move || parse(file, || reader.next_cell()).transpose()).fuse();
    // The file cannot name the place before its sheets are surveyed.
    let place = format!("{}, sheet {sheet:?}", file.path.display());
    let refuse = move |number: usize, problem: String| {
        invalid(format_args!("{place}, row {}: {problem}", number - before))
    };
    let (mut current, mut bytes) = (Line::new(0), 0);
    let mut next = move || loop {
        let Some(cell) = cells.next().transpose()? else {
            let cells = std::mem::take(&mut current.cells);
            return Ok((!cells.is_empty()).then_some(Line { cells, ..Line::new(current.number) }));
        };
        if *cell.get_value() == DataRef::Empty {
            continue;
        }
        let (number, column) =
            (before + cell.get_position().0 as usize + 1, cell.get_position().1 as usize);
        let text = Data::from(cell.get_value().clone()).to_string();
        if column >= limits::COLUMNS {
            return Err(refuse(number, limits::too_many_columns()));
        }
        // Each cell has its own copy of a shared string, so the row is measured as it grows.
        bytes = text.len() + if number == current.number { bytes } else { 0 };
        if bytes > limits::ROW_BYTES {
            return Err(refuse(number, limits::row_too_long()));
        }
        let ended = if number == current.number {
            None
        } else {
            Some(std::mem::replace(&mut current, Line::new(number)))
        };
        current.cells.resize(current.cells.len().max(column + 1), String::new());
        current.cells[column] = text;
        if let Some(line) = ended.filter(|line| line.filled() > 0) {
            return Ok(Some(line));
        }
    };
    Ok(iter::from_fn(move || next().transpose()))
}
