//! JSON Lines and JSON arrays, of which one row is in memory at a time.

use std::io::{BufRead, BufReader, Read};

use rushlight::Result;
use serde_json::Value;

use super::{Row, Visit};
use crate::data::file::DataFile;
use crate::data::limits;

pub(super) fn read(file: &DataFile, visit: Visit<'_>) -> Result<()> {
    let mut rows = Scanner { file, text: file.text()?, line: 1 };
    let is_array = rows.peek()? == Some(b'[');
    rows.text.consume(usize::from(is_array));
    loop {
        match rows.peek()? {
            None if is_array => {
                return Err(file.at(rows.line, "the array is never closed; is the file cut short?"));
            }
            None => return Ok(()),
            Some(b',') => rows.text.consume(1),
            Some(b']') if is_array => break,
            Some(_) => {
                let number = rows.line;
                let cells = match rows.value()? {
                    Value::Object(cells) => cells.into_iter().collect(),
                    text @ Value::String(_) => vec![("text".into(), text)],
                    turns => vec![("messages".into(), turns)],
                };
                if visit(Row { number, cells, follows_empty: false })?.is_break() {
                    return Ok(());
                }
            }
        }
    }
    rows.text.consume(1);
    match rows.peek()? {
        None => Ok(()),
        Some(_) => {
            Err(file
                .at(rows.line, "more follows the array; give one array, or an object on each line"))
        }
    }
}

struct Scanner<'a> {
    file: &'a DataFile,
    text: BufReader<Box<dyn Read>>,
    line: usize,
}

impl Scanner<'_> {
    /// Goes to the next byte that is not white space.
    fn peek(&mut self) -> Result<Option<u8>> {
        loop {
            match self.text.fill_buf().map_err(|error| self.file.unreadable(error))?.first() {
                Some(byte) if byte.is_ascii_whitespace() => {
                    self.line += usize::from(*byte == b'\n')
                }
                other => return Ok(other.copied()),
            }
            self.text.consume(1);
        }
    }

    /// Reads an object, an array or a string. Only its end is found here; `serde_json` judges it.
    fn value(&mut self) -> Result<Value> {
        let (file, first_line) = (self.file, self.line);
        if !matches!(self.peek()?, Some(b'{' | b'[' | b'"')) {
            return Err(
                file.at(first_line, r#"not valid JSON: expected a row such as {"text": "…"}"#)
            );
        }
        let (mut bytes, mut end, mut is_whole) = (Vec::new(), EndFinder::default(), false);
        while !is_whole && bytes.len() <= limits::ROW_BYTES {
            let block = self.text.fill_buf().map_err(|error| file.unreadable(error))?;
            let last = block.iter().position(|&byte| end.is_at(byte));
            let count = last.map_or(block.len(), |last| last + 1);
            is_whole = last.is_some() || block.is_empty();
            bytes.extend_from_slice(&block[..count]);
            self.text.consume(count);
        }
        self.line += end.line_ends;
        if bytes.len() > limits::ROW_BYTES {
            // A missing brace makes a row seem endless, and is the likelier cause.
            let checked = serde_json::from_slice::<serde::de::IgnoredAny>(&bytes);
            if !checked.is_err_and(|error| error.is_syntax()) {
                return Err(file.at(first_line, limits::row_too_long()));
            }
        }
        serde_json::from_slice(&bytes).map_err(|error| {
            let message = error.to_string();
            let cause = match message.split(" at line ").next().unwrap_or_default() {
                "recursion limit exceeded" => "it is nested more than 128 deep",
                _ if bytes.ends_with(b"\n") && end.in_string => {
                    "a string is not closed; inside one, write a line break as \\n"
                }
                cause => cause,
            };
            let place = match error.line() {
                2.. if !end.in_string => format!("line {}", first_line + error.line() - 1),
                _ => format!("column {}", error.column()),
            };
            let place = if error.column() == 0 { String::new() } else { format!(" (at {place})") };
            file.at(first_line, format_args!("not valid JSON: {cause}{place}"))
        })
    }
}

#[derive(Default)]
struct EndFinder {
    depth: usize,
    in_string: bool,
    is_escaped: bool,
    line_ends: usize,
}

impl EndFinder {
    /// Takes a value's next byte, and says whether it is the last.
    #[inline(always)]
    fn is_at(&mut self, byte: u8) -> bool {
        match byte {
            b'\n' if self.in_string => return true,
            b'\n' => self.line_ends += 1,
            _ if self.is_escaped => self.is_escaped = false,
            b'\\' if self.in_string => self.is_escaped = true,
            b'"' => self.in_string = !self.in_string,
            b'{' | b'[' if !self.in_string => self.depth += 1,
            b'}' | b']' if !self.in_string => self.depth -= 1,
            _ => {}
        }
        self.depth == 0 && !self.in_string
    }
}
