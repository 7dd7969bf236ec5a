//! Tokenized texts with what a model should say of them, for every task that is not a language model's.

use std::ops::Range;
use std::path::PathBuf;

use rushlight::{Device, IGNORED_LABEL, Result};
use rushlight_models::{Room, Row, Tokens};
use serde_json::{Value, json};
use xxhash_rust::xxh3::xxh3_64;

use crate::data::{Encoding, ID_BITS, LABEL, SCORED, SECOND, Store};
use crate::{Content, Examples, PassRows, Reader, Task, Unit};

/// Rows of one text, a pair, a sentence's words, or an anchor with the texts that go with it.
pub struct Texts {
    task: Task,
    store: Store,
    /// The model's class for each of the store's labels. Texts that are to be labelled have none.
    classes: Vec<usize>,
    names: Vec<String>,
    /// Each row's, where a file is one text.
    files: Vec<PathBuf>,
    /// The tokens of the longest sequence.
    longest: usize,
}

impl Texts {
    /// Reads rows for `task`, which has no labels yet.
    pub(super) fn read(reader: &mut Reader<'_>, task: Task) -> Result<Self> {
        let source = reader.source(Some(task))?;
        let (seq, _) = reader.seq(reader.config()?.usual_length())?;
        // Every text gets an answer, if only from its start.
        let store = reader.tokenize(&source, Encoding::Rows { seq, may_cut: true })?;
        let (classes, names, files) = (Vec::new(), Vec::new(), source.text_files());
        let mut texts = Self { task, store, classes, names, files, longest: 0 };
        let needs = (0..texts.count()).flat_map(|row| texts.needs(row));
        texts.longest = needs.map(|need| need.tokens).max().unwrap_or(0);
        Ok(texts)
    }

    /// The same, with the data's labels matched to the model's. Training data decides those.
    pub(super) fn read_labelled(reader: &mut Reader<'_>, task: Task) -> Result<Self> {
        let texts = Self::read(reader, task)?;
        let classes = reader.classes(&texts.store.summary.labels, texts.count(), task)?;
        Ok(Self { classes, names: reader.config()?.label_names().to_vec(), ..texts })
    }

    fn entries(&self, range: Range<usize>) -> impl Iterator<Item = u32> {
        self.store.tokens(range).filter(|entry| entry & LABEL == 0)
    }

    fn ids(&self, range: Range<usize>) -> impl Iterator<Item = u32> {
        self.entries(range).map(|entry| entry & ID_BITS)
    }

    fn classes_in(&self, range: Range<usize>) -> impl Iterator<Item = usize> {
        let labels = self.store.tokens(range).filter(|entry| entry & LABEL != 0);
        labels.map(|entry| self.classes[(entry & ID_BITS) as usize])
    }

    /// The labels of a row that has several, or the tags of its words.
    pub(super) fn labels(&self, row: usize) -> impl Iterator<Item = usize> {
        self.classes_in(self.store.row(row).0)
    }

    pub(super) fn value(&self, row: usize) -> f32 {
        f32::from_bits(self.store.row(row).1 as u32)
    }

    /// What a row of words was split from, if it came as plain text.
    pub(super) fn plain_text(&self, row: usize) -> Option<&str> {
        self.store.summary.texts.get(row)?.as_deref()
    }

    /// A checksum of each of the row's sequences.
    pub(super) fn checksums(&self, row: usize) -> Vec<u64> {
        let checksum = |range| xxh3_64(&Vec::from_iter(self.ids(range).flat_map(u32::to_le_bytes)));
        self.store.sequences(row).into_iter().map(checksum).collect()
    }

    /// The most sequences that a row has.
    pub(super) fn most_parts(&self) -> usize {
        self.store.summary.most_parts
    }

    /// A pass's packed rows. Their targets are a row's class, or its words' tags, and 0 in other tasks.
    pub(super) fn tokens_of(&self, pass: &PassRows, device: &Device) -> Tokens {
        let (mut rows, mut second_starts) = (Vec::new(), Vec::new());
        for piece in &pass.pieces {
            let range = self.store.sequences(piece.row).swap_remove(piece.part);
            let ids = Vec::from_iter(self.ids(range.clone()));
            second_starts.push(
                self.entries(range.clone()).position(|it| it & SECOND != 0).unwrap_or(ids.len()),
            );
            rows.push(match self.task {
                Task::Classify => Row::labelled(ids, self.class(piece.row)),
                Task::Tag => Row { ids, scored: self.tagged_places(range) },
                _ => Row::labelled(ids, Some(0)),
            });
        }
        let tokens = Tokens::pack(&rows, pass.room, device).with_longest_row(self.longest);
        if self.store.summary.has_types { tokens.with_second_texts(&second_starts) } else { tokens }
    }

    fn tagged_places(&self, range: Range<usize>) -> Vec<(usize, i64)> {
        let firsts =
            self.entries(range.clone()).enumerate().filter(|(_, entry)| entry & SCORED != 0);
        let mut tags = self.classes_in(range);
        firsts
            .map(|(place, _)| (place, tags.next().map_or(IGNORED_LABEL, |tag| tag as i64)))
            .collect()
    }
}

impl Examples for Texts {
    fn count(&self) -> usize {
        self.store.summary.rows
    }

    fn scored_in(&self, row: usize) -> usize {
        if self.task == Task::Tag { self.store.row(row).1 } else { 1 }
    }

    fn scored_noun(&self) -> &'static str {
        if self.task == Task::Tag { "words" } else { "examples" }
    }

    fn unit(&self) -> Unit {
        Unit::Tokens
    }

    fn even_need(&self) -> Option<Room> {
        None
    }

    fn needs(&self, row: usize) -> Vec<Room> {
        let need = |range: Range<usize>| Room {
            tokens: self.entries(range.clone()).count(),
            scored: self.entries(range).filter(|entry| entry & SCORED != 0).count().max(1),
        };
        self.store.sequences(row).into_iter().map(need).collect()
    }

    fn label_names(&self) -> &[String] {
        &self.names
    }

    fn class(&self, row: usize) -> Option<usize> {
        if self.task != Task::Classify {
            return None;
        }
        self.classes.get(self.store.row(row).1).copied()
    }

    fn answer(&self, row: usize) -> Option<String> {
        let names = Vec::from_iter(
            self.class(row).into_iter().chain(self.labels(row)).map(|it| &*self.names[it]),
        );
        match self.task {
            Task::Embed => None,
            Task::Regress => Some(self.value(row).to_string()),
            Task::Tag => Some(names.join(" ")),
            _ => Some(names.join(", ")),
        }
    }

    fn content(&self, row: usize) -> Content {
        Content::Tokens(self.ids(self.store.row(row).0).map(|id| (id, false)).collect())
    }

    fn parts(&self, row: usize) -> Vec<Content> {
        let content = |range| {
            Content::Tokens(
                self.entries(range).map(|it| (it & ID_BITS, it & SCORED != 0)).collect(),
            )
        };
        self.store.sequences(row).into_iter().map(content).collect()
    }

    fn inputs(&self, row: usize, with_answers: bool) -> Vec<u64> {
        // An anchor's other texts are its answers.
        let parts = if self.task == Task::Embed && !with_answers { 1 } else { usize::MAX };
        let checksums = self.checksums(row).into_iter().take(parts);
        vec![xxh3_64(&Vec::from_iter(checksums.flat_map(u64::to_le_bytes)))]
    }

    fn id(&self, row: usize) -> Option<&Value> {
        let ids = &self.store.summary.ids;
        if ids.is_empty() { None } else { Some(ids.get(row).unwrap_or(&Value::Null)) }
    }

    fn path(&self, row: usize) -> Option<PathBuf> {
        self.files.get(row).cloned()
    }

    fn fingerprint(&self) -> Option<Value> {
        Some(
            json!({"rows": self.count(), "checksum": self.store.summary.checksum, "classes": self.classes}),
        )
    }
}
