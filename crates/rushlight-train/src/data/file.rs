//! One data file: its format, and its bytes unpacked and decoded.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use encoding_rs::{Encoding, UTF_8, WINDOWS_1252};
use encoding_rs_io::DecodeReaderBytesBuilder;
use rushlight::{Error, Result};
use tempfile::TempPath;
use xxhash_rust::xxh3::Xxh3;

use super::Reading;
use super::encoding::{self, Check};
use super::listing::Entry;
use super::packing::{self, extension, is_compressed};
use super::shape::Shape;
use crate::errors::{cannot, invalid};

const BLOCK_BYTES: usize = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Format {
    Text,
    Delimited,
    Json,
    Parquet,
    Workbook,
    Conll,
}

impl Format {
    pub fn of(path: &Path) -> Self {
        match extension(path).as_str() {
            "csv" | "tsv" | "tab" => Self::Delimited,
            "json" | "jsonl" | "ndjson" => Self::Json,
            "parquet" | "pq" => Self::Parquet,
            "xlsx" | "xlsm" => Self::Workbook,
            _ => Self::Text,
        }
    }
}

/// A file that has been read through once.
pub(crate) struct DataFile {
    pub path: PathBuf,
    pub entry: Entry,
    pub format: Format,
    /// Where a table's rows are.
    pub shape: Shape,
    /// Its size after unpacking.
    pub bytes: u64,
    pub line_ends: usize,
    pub checksum: u128,
    pub encoding: &'static Encoding,
    /// Whether it is read as a run of version 1 read it.
    pub is_version_1: bool,
    /// What a pipe gave, since that can be read only once.
    copy: Option<TempPath>,
}

impl DataFile {
    /// Gives `None` for a file that should be text by its format, but is binary.
    pub fn open(entry: &Entry, reading: &Reading) -> Result<Option<Self>> {
        let failed = |error| cannot("read", &entry.path, error);
        let copy = if entry.stored.metadata().map_err(failed)?.is_file() {
            None
        } else {
            Some(copy_of_pipe(&entry.stored).map_err(failed)?)
        };
        let mut file = Self {
            path: entry.path.clone(),
            entry: entry.clone(),
            format: Format::of(&entry.path),
            shape: Shape::Rows,
            bytes: 0,
            line_ends: 0,
            checksum: 0,
            encoding: encoding::named(reading.encoding.as_deref())?,
            is_version_1: reading.is_version_1,
            copy,
        };
        let is_text = !matches!(file.format, Format::Parquet | Format::Workbook);
        let (mut reader, mut checksum, mut check) =
            (file.unpacked()?, Xxh3::new(), Check::new(file.encoding));
        // `--encoding` is for the files that are not UTF-8, and would garble those that are.
        let may_be_either = file.encoding != UTF_8 && file.encoding.is_ascii_compatible();
        let mut as_utf_8 = may_be_either.then(|| Check::new(UTF_8));
        let mut block = Vec::with_capacity(BLOCK_BYTES);
        loop {
            block.clear();
            let read = reader.by_ref().take(BLOCK_BYTES as u64).read_to_end(&mut block);
            read.map_err(|error| file.unreadable(error))?;
            if is_text {
                check.add(&block);
                if let Some(as_utf_8) = &mut as_utf_8 {
                    as_utf_8.add(&block);
                }
            }
            if block.is_empty() {
                break;
            }
            if file.bytes == 0 && block.starts_with(b"version https://git-lfs") {
                return Err(
                    file.refuse("this is a Git LFS pointer, not the data; run `git lfs pull`")
                );
            }
            if file.bytes == 0 && is_text && is_binary(&block, &check) {
                return Ok(None);
            }
            checksum.update(&block);
            file.bytes += block.len() as u64;
        }
        let check = as_utf_8.filter(|check| check.first_bad_line.is_none()).unwrap_or(check);
        (file.checksum, file.line_ends) = (checksum.digest128(), check.line_ends);
        file.encoding = match check.first_bad_line {
            None => check.encoding(),
            // Version 1 read such a file in this encoding, or not at all.
            Some(_) if file.is_version_1 && check.encoding() == UTF_8 => WINDOWS_1252,
            Some(line) => {
                return Err(file.at_line(line, format_args!(
                    "not valid {}; save the file as UTF-8, or name its encoding with --encoding, such as windows-1252",
                    check.encoding().name()
                )));
            }
        };
        Ok(Some(file))
    }

    /// Whether it is compressed, or in an archive.
    pub fn is_packed(&self) -> bool {
        self.entry.is_in_archive() || is_compressed(&self.path)
    }

    pub fn raw(&self) -> Result<File> {
        File::open(self.copy.as_deref().unwrap_or(&self.entry.stored))
            .map_err(|error| self.unreadable(error))
    }

    fn unpacked(&self) -> Result<Box<dyn Read>> {
        packing::unpacked(self.raw()?).map_err(|error| self.unreadable(error))
    }

    /// The text as UTF-8, without a byte-order mark.
    pub fn text(&self) -> Result<BufReader<Box<dyn Read>>> {
        let decoded = DecodeReaderBytesBuilder::new()
            .encoding(Some(self.encoding))
            .strip_bom(true)
            .build(self.unpacked()?);
        Ok(BufReader::with_capacity(BLOCK_BYTES, Box::new(decoded)))
    }

    pub fn unreadable(&self, cause: impl Display) -> Error {
        cannot("read", &self.path, cause)
    }

    pub fn refuse(&self, problem: impl Display) -> Error {
        invalid(format_args!("{}: {problem}", self.path.display()))
    }

    /// The file with the line or the row that a row's `number` stands for. 0 is the whole file.
    pub fn place(&self, number: usize) -> String {
        let path = self.path.display();
        match self.format {
            _ if number == 0 => path.to_string(),
            Format::Parquet => format!("{path}, row {number}"),
            _ => format!("{path}, {}", self.shape.place(number)),
        }
    }

    pub fn at(&self, number: usize, problem: impl Display) -> Error {
        invalid(format_args!("{}: {problem}", self.place(number)))
    }

    pub fn at_line(&self, line: usize, problem: impl Display) -> Error {
        invalid(format_args!("{}, line {line}: {problem}", self.path.display()))
    }
}

/// Exports leave a stray NUL in text, while binary files are full of them.
fn is_binary(start: &[u8], check: &Check) -> bool {
    check.nuls * 100 > start.len()
        || (check.nuls > 0 && check.first_bad_line.is_some())
        || start.starts_with(b"%PDF-")
}

pub(super) fn not_text(path: &Path) -> Error {
    let advice = match extension(path).as_str() {
        "xls" | "xlsb" | "ods" | "numbers" => "save the sheet as .xlsx or .csv",
        "arrow" | "avro" | "feather" | "orc" => "save the table as Parquet",
        "doc" | "docx" | "epub" | "odt" | "pdf" => {
            "save its text as .txt, or move it out of the data"
        }
        "zip" | "tar" | "tgz" | "7z" | "rar" => "unpack it first",
        _ => "it is binary, or UTF-16 without a byte-order mark, which needs --encoding utf-16le",
    };
    invalid(format_args!("{} is not text: {advice}", path.display()))
}

fn copy_of_pipe(path: &Path) -> io::Result<TempPath> {
    let (mut pipe, mut copy) = (BufReader::new(File::open(path)?), tempfile::NamedTempFile::new()?);
    // A device such as /dev/zero never ends, and its start shows that it is no text.
    let start = pipe.fill_buf()?;
    let most = if start.starts_with(&[0]) { start.len() as u64 } else { u64::MAX };
    io::copy(&mut pipe.take(most), &mut copy)?;
    Ok(copy.into_temp_path())
}
