//! Tells a table from prose where the file's name does not.

use std::io::Read;

use rushlight::Result;
use serde_json::{Map, Value};

use super::file::{DataFile, Format};
use super::table::same_name;

const SNIFFED_BYTES: u64 = 64 << 10;

/// The first text of a file.
pub(crate) struct Start(String);

impl Start {
    pub fn of(file: &DataFile) -> Result<Self> {
        let mut start = Vec::new();
        let read = file.text()?.take(SNIFFED_BYTES).read_to_end(&mut start);
        read.map_err(|error| file.unreadable(error))?;
        Ok(Self(String::from_utf8_lossy(&start).into_owned()))
    }

    /// A table starts with `likely` names, as keys or as a header.
    pub fn format(&self, likely: &[String]) -> Format {
        format(&self.0, likely)
    }

    /// The same by the first line alone, which spares documents that are JSON, as notebooks are.
    pub fn format_of_line(&self, likely: &[String]) -> Format {
        format(self.first_line(), likely)
    }

    /// Whether its first two lines are JSON objects, whatever their keys.
    pub fn is_json_lines(&self) -> bool {
        let is_object = |line: &&str| serde_json::from_str::<Map<String, Value>>(line).is_ok();
        self.0.lines().take(2).filter(is_object).count() == 2
    }

    /// Without the last line, if the file goes on.
    pub fn whole_lines(&self) -> impl Iterator<Item = &str> {
        let is_cut = self.0.len() as u64 >= SNIFFED_BYTES;
        let end = match self.0.rfind(['\n', '\r']) {
            Some(last_break) if is_cut => last_break,
            _ => self.0.len(),
        };
        self.0[..end].split(['\n', '\r'])
    }

    pub fn first_line(&self) -> &str {
        self.0.trim_start().lines().next().unwrap_or_default()
    }
}

fn format(start: &str, likely: &[String]) -> Format {
    let is_likely = |name: &str| likely.iter().any(|it| same_name(it, name.trim_matches('"')));
    let unwrapped = start.trim_start().trim_start_matches('[').trim_start();
    let mut keys = start.split("\":").filter_map(|before| before.rsplit('"').next());
    let header = Vec::from_iter(start.lines().take(1).flat_map(|it| it.split([',', ';', '\t'])));
    let is_header = header.iter().all(|name| name.split_whitespace().count() <= 2)
        && header.iter().filter(|name| is_likely(name)).count() >= 2;
    if unwrapped.starts_with('{') && keys.any(is_likely) {
        Format::Json
    } else if is_header {
        Format::Delimited
    } else {
        Format::Text
    }
}
