//! CSV and TSV. The `csv` crate lets a quote that is never closed swallow the rows after it without
//! a word, so the fields are split here.

use std::io::{BufRead, Read};

use rushlight::Result;

use super::header::{self, HEAD_LINES};
use super::line::Line;
use super::{Row, Visit, Wanted, grid};
use crate::data::file::DataFile;
use crate::data::limits;
use crate::data::packing::extension;

const SAMPLED_BYTES: u64 = 256 << 10;

/// Takes the separator under which the first lines look most like a table.
pub(super) fn read(file: &DataFile, wanted: Wanted<'_>, visit: Visit<'_>) -> Result<Vec<String>> {
    let own = if extension(&file.path) == "csv" { b',' } else { b'\t' };
    let start = sample(file)?;
    let (line_end, mut best) = (line_end(&start), (own, false, (0, false, usize::MAX)));
    let separators = [own, b',', b';', b'\t', b'|'].into_iter();
    for (separator, is_spaced) in separators.flat_map(|byte| [(byte, false), (byte, true)]) {
        let lines = Splitter::new(file, &start[..], Dialect { separator, is_spaced, line_end });
        let lines = lines.map_while(Result::ok);
        let head: Vec<_> = lines.filter(|line| line.filled() > 0).take(HEAD_LINES).collect();
        let below = &head[header::find(&head, wanted.likely)..];
        let Some(header) = below.first() else { continue };
        if !is_spaced
            && header.cells.get(1).is_some_and(|name| name.starts_with(' ') && !name.ends_with(' '))
        {
            continue;
        }
        let width = header.cells.len();
        let alike = below.iter().filter(|line| line.cells.len() == width).count();
        let fit = (header.likely_names(wanted.likely), width > 1, alike);
        if fit > best.2 {
            best = (separator, is_spaced, fit);
        }
    }
    let dialect = Dialect { separator: best.0, is_spaced: best.1, line_end };
    let mut lines = Splitter::new(file, file.text()?, dialect);
    let remarks = grid::read(file, &mut lines, wanted.likely, visit)?;
    if let Some(number) = lines.first_stray_quote
        && !wanted.needed.is_empty()
    {
        log::warn!(
            "{}: took the quote for part of the text, since the lines up to the next are whole rows",
            file.place(number)
        );
    }
    Ok(remarks)
}

/// Reads a text file as a table with one column, `text`, and a row for each line.
pub(super) fn read_lines(file: &DataFile, visit: Visit<'_>) -> Result<()> {
    let line_end = line_end(&sample(file)?);
    let dialect = Dialect { separator: b'\n', is_spaced: false, line_end };
    let mut lines = Splitter::new(file, file.text()?, dialect);
    let mut empty_before = 0;
    while lines.add_line()? {
        let (number, text) =
            (lines.number, String::from_utf8_lossy(&lines.buffer).trim().to_owned());
        lines.finish(lines.buffer.len());
        let is_empty = text.is_empty();
        let cells = vec![("text".into(), text.into())];
        if !is_empty && visit(Row { number, cells, empty_before })?.is_break() {
            break;
        }
        empty_before = if is_empty { empty_before + 1 } else { 0 };
    }
    Ok(())
}

fn sample(file: &DataFile) -> Result<Vec<u8>> {
    let mut start = Vec::new();
    let read = file.text()?.take(SAMPLED_BYTES).read_to_end(&mut start);
    read.map(|_| start).map_err(|error| file.unreadable(error))
}

/// The last byte of a line, which old Mac programs write as a lone CR.
fn line_end(start: &[u8]) -> u8 {
    let mut rest = start.iter().skip_while(|byte| !b"\r\n".contains(byte));
    if rest.find(|&&byte| byte != b'\r').is_none_or(|&byte| byte == b'\n') { b'\n' } else { b'\r' }
}

#[derive(Clone, Copy)]
struct Dialect {
    separator: u8,
    /// Whether a space follows each separator.
    is_spaced: bool,
    line_end: u8,
}

struct Splitter<'a, R> {
    file: &'a DataFile,
    text: R,
    dialect: Dialect,
    /// Whole lines that each end with `\n`, up to the current record's last at least.
    buffer: Vec<u8>,
    /// Where in them that record starts.
    start: usize,
    /// The number of its first line.
    number: usize,
    first_stray_quote: Option<usize>,
}

impl<'a, R: BufRead> Splitter<'a, R> {
    fn new(file: &'a DataFile, text: R, dialect: Dialect) -> Self {
        Self {
            file,
            text,
            dialect,
            buffer: Vec::new(),
            start: 0,
            number: 1,
            first_stray_quote: None,
        }
    }

    /// Appends a line to the buffer, unless the file has ended.
    fn add_line(&mut self) -> Result<bool> {
        let (before, most) = (self.buffer.len(), self.start + limits::ROW_BYTES);
        let mut text = self.text.by_ref().take(most.saturating_sub(before) as u64 + 1);
        let read = text.read_until(self.dialect.line_end, &mut self.buffer);
        if read.map_err(|error| self.file.unreadable(error))? == 0 {
            return Ok(false);
        }
        if self.buffer.len() > most {
            let advice = if before > 0 { ", or close its quote" } else { "" };
            return Err(self.file.at(self.number, limits::row_too_long() + advice));
        }
        while self.buffer.len() > before
            && self.buffer.pop_if(|byte| b"\r\n".contains(byte)).is_some()
        {}
        self.buffer.push(b'\n');
        Ok(true)
    }

    /// Goes on from the offset `end`.
    fn finish(&mut self, end: usize) {
        self.number += self.buffer[self.start..end].iter().filter(|&&byte| byte == b'\n').count();
        self.start = end;
        // The search for a closing quote may have read far ahead, which is too much to move for each row.
        if 2 * end >= self.buffer.len() {
            self.buffer.drain(..end);
            self.start = 0;
        }
    }

    fn record(&mut self) -> Result<Option<Line>> {
        if self.buffer.is_empty() && !self.add_line()? {
            return Ok(None);
        }
        // Files that are joined end to end keep their byte-order marks.
        if self.buffer[self.start..].starts_with(super::MARK) && !self.file.is_version_1 {
            self.finish(self.start + super::MARK.len());
        }
        let (mut line, mut start) = (Line::new(self.number), self.start);
        if self.buffer[start] == b'\n' {
            self.finish(start + 1);
            return Ok(Some(line));
        }
        loop {
            let (cell, end) = self.field(start)?;
            line.cells.push(cell);
            if line.cells.len() > limits::COLUMNS {
                return Err(self.file.at(line.number, limits::too_many_columns()));
            }
            if self.buffer[end] == b'\n' {
                self.finish(end + 1);
                return Ok(Some(line));
            }
            start = end + 1 + usize::from(self.dialect.is_spaced && self.buffer[end + 1] == b' ');
        }
    }

    /// The field at `start`, and the offset of the separator or line end after it.
    fn field(&mut self, start: usize) -> Result<(String, usize)> {
        let separator = self.dialect.separator;
        let ends = |byte: u8| byte == separator || byte == b'\n';
        if self.buffer[start] == b'"' {
            let closing = self.closing_quote(start + 1)?;
            if let Some(closing) = closing
                && let Some(end) = (closing + 1..).find(|&at| self.buffer[at] != b' ')
                && ends(self.buffer[end])
                && !self.spans_whole_rows(start, closing)
            {
                let text = String::from_utf8_lossy(&self.buffer[start + 1..closing]);
                return Ok((text.replace("\"\"", "\""), end));
            }
            // A text may just begin with a quotation, and many TSV files know no quoting at all.
            let is_on_one_line = closing.is_some_and(|at| !self.buffer[start..at].contains(&b'\n'));
            if !is_on_one_line && separator != b'\t' {
                let problem = "a field opens with a quote, but no quote closes it; inside a field, write \"\" for \"";
                return Err(self.file.at(self.number, problem));
            }
        }
        let end = (start..).find(|&at| ends(self.buffer[at])).expect("each line has an end");
        Ok((String::from_utf8_lossy(&self.buffer[start..end]).into_owned(), end))
    }

    /// Whether these two quotes of a TSV file stand in separate lines that each look like a row.
    fn spans_whole_rows(&mut self, opening: usize, closing: usize) -> bool {
        let is_break = |byte: &u8| *byte == b'\n';
        if self.dialect.separator != b'\t' || !self.buffer[opening..closing].iter().any(is_break) {
            return false;
        }
        let lines =
            1 + self.buffer[self.start..closing].iter().filter(|byte| is_break(byte)).count();
        let tabs = |line: &[u8]| line.iter().filter(|&&byte| byte == b'\t').count();
        let mut counts = self.buffer[self.start..].split(is_break).take(lines).map(tabs);
        let are_rows = counts.next().is_some_and(|first| first > 0 && counts.all(|it| it == first));
        if are_rows {
            self.first_stray_quote.get_or_insert(self.number);
        }
        are_rows
    }

    /// The first quote from `at` on that is not doubled.
    fn closing_quote(&mut self, mut at: usize) -> Result<Option<usize>> {
        while at < self.buffer.len() || self.add_line()? {
            match self.buffer[at..] {
                [b'"', b'"', ..] => at += 2,
                [b'"', ..] => return Ok(Some(at)),
                _ => at += 1,
            }
        }
        Ok(None)
    }
}

impl<R: BufRead> Iterator for Splitter<'_, R> {
    type Item = Result<Line>;

    fn next(&mut self) -> Option<Result<Line>> {
        self.record().transpose()
    }
}
