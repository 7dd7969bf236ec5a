//! Walks through JSON text, and holds one value of it in memory at a time.

use std::io::BufRead;

use rushlight::{Error, Result};
use serde_json::Value;

use super::MARK;
use crate::data::file::DataFile;
use crate::data::limits;

/// What Python writes for the numbers that JSON lacks.
const NOT_FINITE: [&[u8]; 3] = [b"NaN", b"Infinity", b"-Infinity"];
/// The most memory that a value takes beside its text, with its share of a growing list or object.
const VALUE_BYTES: usize = 400;

/// Takes a number that is not finite for a missing value.
pub(super) fn parse(text: &[u8]) -> serde_json::Result<Value> {
    serde_json::from_slice(text).or_else(|_| {
        let (mut mended, mut end, mut rest) = (Vec::new(), EndFinder::default(), text);
        while let [byte, after @ ..] = rest {
            match NOT_FINITE.iter().find(|word| !end.in_string && rest.starts_with(word)) {
                Some(word) => {
                    mended.extend(b"null");
                    rest = &rest[word.len()..];
                }
                None => {
                    end.is_at(*byte);
                    mended.push(*byte);
                    rest = after;
                }
            }
        }
        serde_json::from_slice(&mended)
    })
}

pub(super) struct Scanner<'a, R> {
    file: &'a DataFile,
    text: R,
    pub line: usize,
}

impl<'a, R: BufRead> Scanner<'a, R> {
    pub fn new(file: &'a DataFile, text: R, line: usize) -> Self {
        Self { file, text, line }
    }

    /// Goes to the next byte that is not white space, or the mark of a file that was joined on.
    pub fn peek(&mut self) -> Result<Option<u8>> {
        loop {
            match self.text.fill_buf().map_err(|error| self.file.unreadable(error))?.first() {
                Some(byte) if byte.is_ascii_whitespace() || MARK.contains(byte) => {
                    self.line += usize::from(*byte == b'\n')
                }
                other => return Ok(other.copied()),
            }
            self.text.consume(1);
        }
    }

    /// Goes past `byte` if that comes next.
    pub fn take(&mut self, byte: u8) -> Result<bool> {
        let is_next = self.peek()? == Some(byte);
        self.text.consume(usize::from(is_next));
        Ok(is_next)
    }

    /// Goes to the next element of an array, or else past its end.
    pub fn has_element(&mut self) -> Result<bool> {
        while self.take(b',')? {}
        match self.peek()? {
            None => Err(self.refuse("the array is never closed; is the file cut short?")),
            Some(_) => Ok(!self.take(b']')?),
        }
    }

    /// Goes to the value of an object's next member and returns its key, or else goes past the end.
    pub fn key(&mut self) -> Result<Option<String>> {
        self.take(b',')?;
        match self.peek()? {
            None => Err(self.refuse("the object is never closed; is the file cut short?")),
            Some(b'}') => self.take(b'}').map(|_| None),
            Some(_) => match (self.value()?, self.take(b':')?) {
                (Value::String(key), true) => Ok(Some(key)),
                _ => Err(self.refuse("not valid JSON: expected a key in quotes, and a colon")),
            },
        }
    }

    pub fn refuse(&self, problem: &str) -> Error {
        self.file.at_line(self.line, problem)
    }

    /// Goes past a value without judging it, and hands its bytes to `take` while that wants more.
    pub fn pass(&mut self, mut take: impl FnMut(&[u8]) -> bool) -> Result<EndFinder> {
        let is_bare = !matches!(self.peek()?, Some(b'{' | b'[' | b'"'));
        let (mut end, mut is_first) = (EndFinder::default(), true);
        loop {
            let block = self.text.fill_buf().map_err(|error| self.file.unreadable(error))?;
            let length = if is_bare {
                // A stray bracket is taken too, so that no caller stands still.
                let ends = |byte: &u8| byte.is_ascii_whitespace() || b",]}".contains(byte);
                block.iter().position(ends).map(|length| length.max(usize::from(is_first)))
            } else {
                block.iter().position(|&byte| end.is_at(byte)).map(|last| last + 1)
            };
            let count = length.unwrap_or(block.len());
            let goes_on = take(&block[..count]) && length.is_none() && count > 0;
            self.text.consume(count);
            is_first = false;
            if !goes_on {
                self.line += end.line_ends;
                return Ok(end);
            }
        }
    }

    /// Reads a value. Only its end is found here; `serde_json` judges it.
    pub fn value(&mut self) -> Result<Value> {
        self.peek()?;
        let (file, first_line, mut bytes) = (self.file, self.line, Vec::new());
        let end = self.pass(|block| {
            bytes.extend_from_slice(block);
            bytes.len() <= limits::ROW_BYTES
        })?;
        if bytes.len() > limits::ROW_BYTES {
            // A missing brace makes a row seem endless, and is the likelier cause.
            let checked = serde_json::from_slice::<serde::de::IgnoredAny>(&bytes);
            if !checked.is_err_and(|error| error.is_syntax()) {
                return Err(file.at_line(first_line, limits::row_too_long()));
            }
        }
        if !limits::has_memory(end.values * VALUE_BYTES) {
            let problem = "the row has too many values for the memory at hand; split it";
            return Err(file.at_line(first_line, problem));
        }
        parse(&bytes).map_err(|error| {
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
            file.at_line(first_line, format_args!("not valid JSON: {cause}{place}"))
        })
    }
}

#[derive(Default)]
pub(super) struct EndFinder {
    depth: usize,
    in_string: bool,
    is_escaped: bool,
    line_ends: usize,
    /// About how many the value holds.
    values: usize,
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
            _ if self.in_string => {}
            b',' => self.values += 1,
            b'{' | b'[' => (self.depth, self.values) = (self.depth + 1, self.values + 1),
            b'}' | b']' => self.depth = self.depth.saturating_sub(1),
            _ => {}
        }
        self.depth == 0 && !self.in_string
    }
}
