//! The files that are held in memory whole, unlike weights.

use std::fs;
use std::path::{Path, PathBuf};

use rushlight::Result;
use serde::de::DeserializeOwned;
use serde_json::error::Category;

use crate::errors::{cannot_read, damaged, invalid};

/// Several times the largest `tokenizer.json` in use.
pub(crate) const LARGEST: u64 = 256 << 20;

/// The names and contents of small files.
pub(crate) type SavedFiles = Vec<(String, Vec<u8>)>;

/// A model's config or tokenizer file, held in memory so that it can be saved again.
#[derive(Clone)]
pub(crate) struct SmallFile {
    pub name: &'static str,
    pub path: PathBuf,
    pub bytes: Vec<u8>,
}

impl SmallFile {
    pub fn text(&self) -> Result<&str> {
        let text = std::str::from_utf8(&self.bytes)
            .map_err(|error| damaged(&self.path, format_args!("not UTF-8: {error}")))?;
        Ok(text.trim_start_matches('\u{feff}'))
    }

    pub fn json<T: DeserializeOwned>(&self) -> Result<T> {
        let text = self.bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&self.bytes);
        serde_json::from_slice(text).map_err(|error| match error.classify() {
            Category::Data => invalid(&self.path, error),
            Category::Syntax => invalid(&self.path, format_args!("not valid JSON: {error}")),
            _ => damaged(&self.path, error),
        })
    }
}

/// The contents of a file of at most `most` bytes, which is a whole number of MiB.
pub(crate) fn read(path: &Path, most: u64) -> Result<Vec<u8>> {
    let unreadable = |error| cannot_read(path, error);
    let metadata = fs::metadata(path).map_err(unreadable)?;
    if !metadata.is_file() || metadata.len() > most {
        return Err(invalid(path, format_args!("it must be a file of at most {} MiB", most >> 20)));
    }
    fs::read(path).map_err(unreadable)
}

/// The contents of a JSON file for people to read.
pub(crate) fn pretty(value: &serde_json::Value) -> Vec<u8> {
    format!("{value:#}\n").into_bytes()
}
