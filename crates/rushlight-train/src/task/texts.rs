//! Texts for a classifier.

use std::path::PathBuf;

use rushlight::{Device, Result};
use serde_json::{Value, json};

use super::batch::in_batches;
use super::{Batch, Content, Examples};
use crate::data::Store;

pub(super) struct Texts {
    pub store: Store,
    /// The model's class for each of the store's labels. Texts that are to be labelled have none.
    pub classes: Vec<usize>,
    /// Each row's, where a file is one text.
    pub files: Vec<PathBuf>,
}

impl Texts {
    fn row(&self, row: usize) -> impl Iterator<Item = u32> {
        self.store.tokens(self.store.row(row).0)
    }
}

impl Examples for Texts {
    fn count(&self) -> usize {
        self.store.summary.rows
    }

    fn scored_in(&self, _: usize) -> usize {
        1
    }

    fn class(&self, row: usize) -> Option<usize> {
        self.classes.get(self.store.row(row).1).copied()
    }

    fn content(&self, row: usize) -> Content {
        Content::Tokens(self.row(row).map(|id| (id, false)).collect())
    }

    fn id(&self, row: usize) -> Option<&Value> {
        let ids = &self.store.summary.ids;
        ids.get(row).or((!ids.is_empty()).then_some(&Value::Null))
    }

    fn path(&self, row: usize) -> Option<PathBuf> {
        self.files.get(row).cloned()
    }

    fn batches(&self, rows: &[usize], capacity: usize, device: &Device) -> Result<Vec<Batch>> {
        in_batches(rows, capacity, |rows| {
            let texts = rows.iter().map(|&row| (self.row(row).collect(), self.class(row)));
            Ok(Batch::of_texts(texts, capacity, device))
        })
    }

    fn fingerprint(&self) -> Value {
        json!({"rows": self.count(), "checksum": self.store.summary.checksum, "classes": self.classes})
    }
}
