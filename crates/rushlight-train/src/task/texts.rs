//! Texts for a classifier.

use std::path::PathBuf;

use rushlight::{Device, Result};
use rushlight_models::{Room, Row};
use serde_json::{Value, json};

use super::{Batch, Content, Examples, PassRows};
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

    fn needs(&self, row: usize) -> Vec<Room> {
        vec![Room { tokens: self.store.row(row).0.len(), scored: 1 }]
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

    fn batch(&self, pass: &PassRows, device: &Device) -> Result<Batch> {
        let rows = pass.rows().map(|row| Row::labelled(self.row(row).collect(), self.class(row)));
        Ok(Batch::packed(&Vec::from_iter(rows), pass.room, device))
    }

    fn fingerprint(&self) -> Value {
        json!({"rows": self.count(), "checksum": self.store.summary.checksum, "classes": self.classes})
    }
}
