//! The files behind `--data`, and what their rows are.

use std::collections::HashSet;
use std::mem::discriminant;
use std::ops::ControlFlow;
use std::path::PathBuf;

use rushlight::{Error, Result};
use rushlight_models::Tokenizer;
use serde_json::Value;
use xxhash_rust::xxh3::xxh3_64;

use super::columns::{Asked, Layout, Purpose, is_optional, likely_names};
use super::file::{DataFile, Format, not_text};
use super::folder::warn_skipped;
use super::shape::Shape;
use super::sniff::Start;
use super::table::{self, Wanted, conll, read_on_if, same_name};
use super::targets::{self, Target};
use super::{Listing, Reading, Task, limits};
use crate::errors::invalid;

/// JSON rows may leave keys out, so the layout is guessed from this many.
const SAMPLED_ROWS: usize = 20;
/// What the labels are is told from this many. Classes that turn out to be something else are refused.
const SAMPLED_LABELS: usize = 10_000;

pub(crate) struct Source {
    pub path: PathBuf,
    /// At least one. Those with a layout all teach one task.
    pub(super) parts: Vec<Part>,
    pub(super) likely: Vec<String>,
    pub(super) asked: Asked,
    /// What the labels are, if there are any.
    pub(super) target: Target,
    pub(super) reading: Reading,
}

pub(super) struct Part {
    pub file: DataFile,
    /// A file that is one document has none.
    pub layout: Option<Layout>,
    /// The folder of a file that is one text for a classifier.
    pub class: Option<String>,
    /// The columns of a table, as far as its first rows have them.
    pub names: Vec<String>,
}

impl Source {
    pub fn open(listing: &Listing, reading: &Reading, asked: impl Into<Asked>) -> Result<Self> {
        let mut source = Self::gather(listing, reading, asked.into())?;
        if source.parts.is_empty() {
            return Err(source.empty());
        }
        source.notice_judgements()?;
        if let Some(Layout::Labelled { .. }) = source.layout() {
            source.target = source.find_target()?;
        }
        Ok(source)
    }

    fn gather(listing: &Listing, reading: &Reading, asked: Asked) -> Result<Self> {
        let (path, likely) = (listing.path.clone(), likely_names(&reading.columns, &asked));
        let mut source = Self {
            path,
            parts: Vec::new(),
            likely,
            asked,
            target: Target::Class,
            reading: reading.clone(),
        };
        if !listing.sources.is_empty() {
            for own in &listing.sources {
                let other = Self::gather(own, reading, source.asked.clone())?;
                if !other.parts.is_empty() {
                    source.join(other)?;
                }
            }
        } else if let (false, [entry]) = (listing.is_folder, &listing.entries[..]) {
            let mut file = DataFile::open(entry, reading)?.ok_or_else(|| not_text(&entry.path))?;
            if file.format == Format::Text {
                let start = Start::of(&file)?;
                let may_be_prose = reading.is_version_1 || reading.task == Some(Task::Text);
                let is_json = start.is_json_lines() && !may_be_prose;
                file.format = if is_json { Format::Json } else { start.format(&source.likely) };
            }
            source.notice_conll(&mut file)?;
            source.add(file, reading)?;
        } else {
            source.add_folder(listing, reading)?;
        }
        Ok(source)
    }

    fn find_target(&self) -> Result<Target> {
        Ok(match self.asked.task {
            Some(Task::Regress) => Target::Value,
            Some(Task::Classify) => Target::Class,
            _ if self.reading.is_version_1 => Target::Class,
            task => Target::of(&self.first_labels()?, task, self.asked.head),
        })
    }

    /// Those of the first rows, but for the missing ones.
    fn first_labels(&self) -> Result<Vec<Value>> {
        let (mut cells, mut rows) = (Vec::new(), 0);
        for part in &self.parts {
            let Some(Layout::Labelled { label, .. }) = &part.layout else { continue };
            let wanted = Wanted { likely: &self.likely, needed: &[label], spare: &[] };
            table::read(&part.file, wanted, &mut |row| {
                if let Some(cell) = row.get(label)
                    && !targets::is_missing(cell)
                    && table::text_bytes(cell) <= limits::LABEL_BYTES
                {
                    cells.push(cell.clone());
                }
                rows += 1;
                Ok(read_on_if(rows < SAMPLED_LABELS))
            })?;
            if rows >= SAMPLED_LABELS {
                break;
            }
        }
        Ok(cells)
    }

    /// Adds the rows of `other`, which may have any layout from which a model learns in the same way.
    fn join(&mut self, other: Self) -> Result<()> {
        let kind = |source: &Self| match source.task() {
            Task::Completion => (Task::Chat, false),
            task => (task, source.has_pairs()),
        };
        if let Some(first) = self.parts.first()
            && kind(self) != kind(&other)
        {
            return Err(invalid(format_args!(
                "{} holds {}, but {} holds {}; give sources that teach one task",
                other.path.display(),
                other.describe(),
                first.file.path.display(),
                self.describe()
            )));
        }
        self.asked = other.asked;
        self.parts.extend(other.parts);
        Ok(())
    }

    pub(super) fn notice_conll(&self, file: &mut DataFile) -> Result<()> {
        let Asked { purpose, task, columns, .. } = &self.asked;
        let may_be = *purpose != Purpose::Language && columns.is_empty() && !file.is_version_1;
        match task {
            None | Some(Task::Tag) if may_be => {
                conll::notice(file, task.is_some() && *purpose == Purpose::Labelled)
            }
            _ => Ok(()),
        }
    }

    /// Of the bytes of all its files.
    pub fn checksum(&self) -> u64 {
        xxh3_64(&Vec::from_iter(
            self.parts.iter().flat_map(|part| part.file.checksum.to_le_bytes()),
        ))
    }

    pub fn empty(&self) -> Error {
        invalid(format_args!(
            "{} is empty or holds no text; give a text file, a table with rows below its header, or a folder of them",
            self.path.display()
        ))
    }

    /// That of the first table, if there is one.
    pub fn layout(&self) -> Option<&Layout> {
        self.parts.iter().find_map(|part| part.layout.as_ref())
    }

    pub fn has_pairs(&self) -> bool {
        matches!(self.layout(), Some(Layout::Pair { .. } | Layout::Labelled { pair: Some(_), .. }))
    }

    /// What a model learns from it, or predicts for it.
    pub fn task(&self) -> Task {
        match (self.asked.purpose, self.layout()) {
            (Purpose::Predict, _) => self.asked.task.unwrap_or(Task::Classify),
            (_, Some(Layout::Labelled { .. })) => self.target.task(),
            (_, Some(layout)) => layout.task(),
            (Purpose::Language, None) => Task::Text,
            (Purpose::Labelled, None) => Task::Classify,
        }
    }

    /// Takes a language model's texts for chats, if one of the first has been through a chat template.
    pub fn notice_rendered(&mut self, tokenizer: &Tokenizer) -> Result<()> {
        let are_tables = self.parts.iter().all(|part| part.layout.is_some());
        let Part { file, layout: Some(layout @ Layout::Text { .. }), .. } = &self.parts[0] else {
            return Ok(());
        };
        let (wanted, mut is_rendered) =
            (Wanted { likely: &self.likely, needed: &layout.columns(), spare: &[] }, false);
        let mut rows = 0;
        table::read(file, wanted, &mut |row| {
            rows += 1;
            is_rendered = layout.as_rendered(&row, &self.reading, tokenizer).is_some();
            Ok(read_on_if(!is_rendered && rows < SAMPLED_ROWS))
        })?;
        if !is_rendered || !are_tables {
            return Ok(());
        }
        for part in &mut self.parts {
            if let Some(Layout::Text { text }) = part.layout.take() {
                part.layout = Some(Layout::Rendered { text });
            }
        }
        Ok(())
    }

    /// What its rows were taken for.
    pub fn describe(&self) -> String {
        match (self.layout(), self.text_files().len()) {
            (Some(_), _) => {
                let layouts = self.parts.iter().filter_map(|part| part.layout.as_ref());
                let mut texts = Vec::from_iter(layouts.map(Layout::to_string));
                texts.dedup();
                texts.join(", and ")
            }
            (None, 0) => "plain text".into(),
            (None, _) if self.asked.purpose == Purpose::Predict => "a text in each file".into(),
            (None, _) => "a text in each file, with its folder as the label".into(),
        }
    }

    /// Each row's file, where a file is one text for a classifier.
    pub fn text_files(&self) -> Vec<PathBuf> {
        let texts = self.parts.iter().filter(|part| part.class.is_some());
        texts.map(|part| part.file.path.clone()).collect()
    }

    pub fn bytes(&self) -> u64 {
        self.parts.iter().map(|part| part.file.bytes).sum()
    }

    pub(super) fn add(&mut self, mut file: DataFile, reading: &Reading) -> Result<()> {
        let (columns, purpose) = (&reading.columns, self.asked.purpose);
        if file.format == Format::Text {
            // Spreadsheets export tables as .txt too.
            if purpose == Purpose::Labelled || !columns.is_empty() {
                file.format = Format::Delimited;
            } else if purpose == Purpose::Language {
                self.parts.push(Part { file, layout: None, class: None, names: Vec::new() });
                return Ok(());
            }
        }
        let mut remarks = table::survey(&mut file, &self.likely)?;
        let (mut names, mut first_values, mut rows) = (Vec::new(), Vec::new(), 0);
        let wanted = Wanted { likely: &self.likely, needed: &[], spare: &[] };
        let mut known = HashSet::new();
        let above = table::read(&file, wanted, &mut |row| {
            // A name that one row has twice stays twice, for the layout to refuse.
            let new = Vec::from_iter(row.cells.into_iter().filter(|it| !known.contains(&it.0)));
            for (name, value) in new {
                known.insert(name.clone());
                names.push(name);
                first_values.push(value);
            }
            rows += 1;
            Ok(read_on_if(file.format == Format::Json && rows < SAMPLED_ROWS))
        })?;
        remarks.extend(above);
        if rows == 0 {
            warn_skipped("no rows", &[file.path]);
            return Ok(());
        }
        let guess = |names: &[String]| -> Result<Layout> {
            let names: Vec<_> = names.iter().map(String::as_str).collect();
            match file.shape {
                Shape::Sentences { width, words, tags, .. } => {
                    Layout::of_conll([Some(words), tags], width, reading, purpose)
                }
                _ => Layout::guess(&names, &first_values, reading, &self.asked),
            }
            .map_err(|problem| file.refuse(problem))
        };
        let mut layout = guess(&names)?;
        if rows == SAMPLED_ROWS && matches!(layout, Layout::Chat { .. } | Layout::Preference { .. })
        {
            add_optional_keys(&file, &mut names)?;
            layout = guess(&names)?;
        }
        if let Some(first) = self.parts.first()
            && first.layout.as_ref().map_or(!matches!(layout, Layout::Text { .. }), |first| {
                discriminant(first) != discriminant(&layout)
            })
        {
            let (other, holds) = (first.file.path.display(), first.layout.as_ref());
            let holds = holds.map_or("plain text".into(), Layout::to_string);
            return Err(file.refuse(format_args!(
                "it holds {layout}, but {other} holds {holds}; give data of one kind"
            )));
        }
        if !layout.task().is_of_language() && purpose == Purpose::Language {
            self.asked.purpose = Purpose::Labelled;
        }
        remarks.iter().for_each(|remark| log::warn!("{remark}"));
        self.parts.push(Part { file, layout: Some(layout), class: None, names });
        Ok(())
    }
}

/// Adds the keys that a chat may do without, however far down in a JSON file they first stand.
fn add_optional_keys(file: &DataFile, names: &mut Vec<String>) -> Result<()> {
    table::read(file, Wanted { likely: &[], needed: &[], spare: &[] }, &mut |row| {
        for (name, _) in row.cells {
            if is_optional(&name) && !names.iter().any(|known| same_name(known, &name)) {
                names.push(name);
            }
        }
        Ok(ControlFlow::Continue(()))
    })
    .map(drop)
}
