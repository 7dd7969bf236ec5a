//! The files that are held in memory whole, unlike weights.

use std::path::PathBuf;

use rushlight::Result;
use serde::de::DeserializeOwned;
use serde_json::error::Category;

use crate::errors::{damaged, invalid};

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

/// The contents of a JSON file for people to read.
pub(crate) fn pretty(value: &serde_json::Value) -> Vec<u8> {
    format!("{value:#}\n").into_bytes()
}
