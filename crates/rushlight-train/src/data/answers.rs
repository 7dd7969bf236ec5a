//! Makes a table's row the input of a task that is not a language model's, with its labels numbered.

use std::collections::HashMap;
use std::path::PathBuf;

use rushlight::Result;
use serde_json::Value;

use super::columns::Layout;
use super::file::{DataFile, Format};
use super::item::Content;
use super::labels::{self, Label, canonical};
use super::table::{self, Row};
use super::targets::{self, Target};
use super::{limits, record};

const TAGGED_FORMS: &str =
    "give each sentence one row with lists of words and tags, or save the file as CoNLL";

/// The labels so far, in the order in which they first stand.
#[derive(Default)]
pub(super) struct Answers {
    pub labels: Vec<Label>,
    indices: HashMap<String, u32>,
    /// For each file, what it stores for the names of its classes.
    class_numbers: HashMap<PathBuf, HashMap<String, usize>>,
    /// The length of the lists that mark each label.
    marks: Option<usize>,
}

impl Answers {
    /// What a row of `layout` holds, unless it has no label.
    pub fn content(
        &mut self,
        row: &Row,
        file: &DataFile,
        layout: &Layout,
        target: Target,
    ) -> Result<Option<Content>> {
        let malformed = |problem| file.at(row.number, problem);
        let text = |column| record::text(row, column).map_err(malformed);
        Ok(Some(match layout {
            Layout::Labelled { text: first, pair, label } => {
                let Some((value, labels)) = self.answer(row, file, label, target)? else {
                    return Ok(None);
                };
                Content::Text {
                    text: text(first)?,
                    pair: pair.as_deref().map(text).transpose()?,
                    value,
                    labels,
                }
            }
            Layout::Words { words, tags: Some(column) } => {
                let advised = |problem| malformed(format!("{problem}; {TAGGED_FORMS}"));
                let words = record::texts(row, words).map_err(advised)?;
                if row.get(column).is_none_or(targets::is_missing) || words.is_empty() {
                    return Ok(None);
                }
                let tags = record::texts(row, column).map_err(advised)?;
                if tags.iter().any(|tag| tag == "-100") {
                    return Err(malformed(
                        "-100 is no tag; give whole words, each with its tag".into(),
                    ));
                }
                if tags.len() != words.len() || tags.iter().any(|tag| tag.trim().is_empty()) {
                    let (words, tags) =
                        (words.len(), tags.iter().filter(|it| !it.trim().is_empty()).count());
                    return Err(malformed(format!(
                        "it has {words} words and {tags} tags; give each word a tag"
                    )));
                }
                let tags = tags.iter().map(|tag| self.count(tag, column, file, row.number, 1));
                Content::Words { words, tags: tags.collect::<Result<_>>()? }
            }
            Layout::Similar { anchor, positive, negatives } => {
                let one_or_more = |column| match row.get(column) {
                    Some(Value::Array(_)) => record::texts(row, column).map_err(malformed),
                    _ => Ok(vec![text(column)?]),
                };
                let mut texts = vec![text(anchor)?];
                texts.extend(one_or_more(positive)?);
                if texts.len() != 2 {
                    return Err(malformed(format!(
                        "{positive:?} must hold one text; give each positive a row"
                    )));
                }
                for column in negatives.iter().filter(|column| record::is_filled(row, column)) {
                    texts.extend(one_or_more(column)?);
                }
                if texts.len() > limits::NEGATIVES + 2 {
                    return Err(malformed(format!(
                        "it has over {} negatives; keep fewer",
                        limits::NEGATIVES
                    )));
                }
                Content::Similar(texts)
            }
            _ => unreachable!("this layout has no such answers"),
        }))
    }

    /// A row's value in the store, and the labels that apply if there may be several.
    fn answer(
        &mut self,
        row: &Row,
        file: &DataFile,
        column: &str,
        target: Target,
    ) -> Result<Option<(u32, Vec<u32>)>> {
        let malformed = |problem| file.at(row.number, problem);
        // A line that lacks a field is more likely broken than unlabelled.
        let cell = match row.get(column) {
            None if file.format != Format::Delimited => return Ok(None),
            _ => record::cell(row, column).map_err(malformed)?,
        };
        if matches!(target, Target::Class | Target::Value) {
            let name = record::text(row, column).map_err(malformed)?;
            let is_placeholder = labels::is_missing(&name)
                && !file.is_version_1
                && self.class_number(&canonical(&name), column, file).is_none();
            let value = match target {
                _ if name.trim().is_empty() || is_placeholder => return Ok(None),
                Target::Value => targets::value(&name, column).map_err(malformed)?.to_bits(),
                _ => self.count(&name, column, file, row.number, 1)?,
            };
            return Ok(Some((value, Vec::new())));
        }
        let is_none =
            target == Target::Joined && cell.as_str().is_some_and(|it| it.trim().is_empty());
        if targets::is_missing(cell) && !is_none {
            return Ok(None);
        }
        let named = targets::several(cell, target, column).map_err(malformed)?;
        if target == Target::Marked && *self.marks.get_or_insert(named.len()) != named.len() {
            return Err(malformed(format!(
                "{column:?} has another length than in the first row; give each label a 0 or a 1"
            )));
        }
        let mut applying = Vec::new();
        for (name, applies) in named.into_iter().filter(|(name, _)| !name.trim().is_empty()) {
            let index = self.count(&name, column, file, row.number, applies.into())?;
            if applies {
                applying.push(index);
            }
        }
        applying.sort_unstable();
        Ok(Some((0, applying)))
    }

    /// Counts `examples` of the label `name`, and returns the label's index.
    pub fn count(
        &mut self,
        name: &str,
        column: &str,
        file: &DataFile,
        row: usize,
        examples: usize,
    ) -> Result<u32> {
        let name = canonical(name);
        if let Some(&index) = self.indices.get(&name) {
            self.labels[index as usize].examples += examples;
            return Ok(index);
        }
        if name.len() > limits::LABEL_BYTES || self.labels.len() == limits::CLASSES {
            let (classes, bytes) = (limits::CLASSES, limits::LABEL_BYTES);
            return Err(file.at(row, format_args!(
                "{column:?} holds over {classes} labels, or one of over {bytes} bytes; name the right column with --label-column"
            )));
        }
        let (index, number) = (self.labels.len() as u32, self.class_number(&name, column, file));
        self.labels.push(Label { name: name.clone(), place: file.place(row), examples, number });
        self.indices.insert(name, index);
        Ok(index)
    }

    /// What `file` stores for the class `name`, if it names its classes.
    fn class_number(&mut self, name: &str, column: &str, file: &DataFile) -> Option<usize> {
        let numbers = self.class_numbers.entry(file.path.clone()).or_insert_with(|| {
            table::class_names(file, column).iter().map(|name| canonical(name)).zip(0..).collect()
        });
        numbers.get(name).copied()
    }
}
