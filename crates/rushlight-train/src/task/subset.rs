//! The rows on one side of a split, and what the trainer knows of the built-in kinds of them.

use std::any::Any;
use std::sync::Arc;

use rushlight_models::Room;
use serde_json::Value;

use crate::data::Prompt;
use crate::objectives::{Chats, LanguageRows, Preferences, Prompts, Windows};
use crate::{Content, Examples, Unit};

/// Some of the rows that an objective has read.
#[derive(Clone)]
pub(crate) struct Subset {
    pub all: Arc<dyn Examples>,
    /// Unless it has all.
    rows: Option<Arc<[usize]>>,
    pub fingerprint: Value,
}

impl From<Windows> for Subset {
    fn from(windows: Windows) -> Self {
        let fingerprint = windows.fingerprint().unwrap_or_default();
        Self::whole(Arc::new(LanguageRows::from(windows)), fingerprint)
    }
}

impl Subset {
    pub fn whole(all: Arc<dyn Examples>, fingerprint: Value) -> Self {
        Self { all, rows: None, fingerprint }
    }

    /// The number that the objective has for `row`.
    pub fn in_all(&self, row: usize) -> usize {
        self.rows.as_ref().map_or(row, |rows| rows[row])
    }

    /// For chats, the number of each among the rows of its tables. A whole set also has the rows that
    /// gave nothing to score, since `eval` grades those too.
    pub fn in_tables(&self) -> Option<Vec<usize>> {
        let summary = &self.chats()?.store.summary;
        let Some(rows) = &self.rows else { return Some(Vec::from_iter(0..summary.read)) };
        let left_out_before =
            |row| summary.kept_before_unscored.partition_point(|&kept| kept <= row);
        Some(rows.iter().map(|&row| row + left_out_before(row)).collect())
    }

    /// These `rows` of a whole set.
    pub(super) fn only(&self, rows: Vec<usize>) -> Self {
        let mut fingerprint = self.fingerprint.clone();
        fingerprint["rows"] = rows.len().into();
        Self { all: self.all.clone(), rows: Some(rows.into()), fingerprint }
    }

    pub fn language(&self) -> Option<&LanguageRows> {
        (&*self.all as &dyn Any).downcast_ref()
    }

    pub fn preferences(&self) -> Option<&Preferences> {
        (&*self.all as &dyn Any).downcast_ref()
    }

    /// All of GRPO's, whose answers are the rows that it trains on.
    pub fn prompts(&self) -> Option<&Prompts> {
        (&*self.all as &dyn Any).downcast_ref()
    }

    /// Those of them that are its rows.
    pub fn own_prompts(&self) -> impl Iterator<Item = &Prompt> {
        self.prompts()
            .into_iter()
            .flat_map(|it| (0..self.count()).map(|row| &it.all[self.in_all(row)]))
    }

    pub fn chats(&self) -> Option<&Chats> {
        self.preferences().map(|it| &*it.chats).or_else(|| self.language()?.chats())
    }

    pub(super) fn windows(&self) -> Option<&Windows> {
        self.language()?.windows()
    }
}

impl Examples for Subset {
    fn count(&self) -> usize {
        self.rows.as_ref().map_or_else(|| self.all.count(), |rows| rows.len())
    }

    fn scored_in(&self, row: usize) -> usize {
        self.all.scored_in(self.in_all(row))
    }

    fn scored_noun(&self) -> &'static str {
        self.all.scored_noun()
    }

    fn unit(&self) -> Unit {
        self.all.unit()
    }

    fn even_need(&self) -> Option<Room> {
        self.all.even_need()
    }

    fn needs(&self, row: usize) -> Vec<Room> {
        self.all.needs(self.in_all(row))
    }

    fn label_names(&self) -> &[String] {
        self.all.label_names()
    }

    fn class(&self, row: usize) -> Option<usize> {
        self.all.class(self.in_all(row))
    }

    fn content(&self, row: usize) -> Content {
        self.all.content(self.in_all(row))
    }

    fn inputs(&self, row: usize, with_answers: bool) -> Vec<u64> {
        self.all.inputs(self.in_all(row), with_answers)
    }
}
