//! How data is to be read, where that does not follow from its files.

use std::fmt::{self, Display};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::Columns;
use super::table::same_name;

/// What the files of a data set leave open. The default guesses where that is plain.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Reading {
    /// What to make of the rows. By default that follows from the model and the columns.
    pub task: Option<Task>,
    /// The columns of a table, where they are not to be guessed.
    pub columns: Columns,
    /// Columns and fields of messages that may go unused.
    pub ignore: Vec<String>,
    /// Such as `windows-1250`, for text that is neither UTF-8 nor marked as UTF-16.
    pub encoding: Option<String>,
    /// A Jinja file, or a model, whose chat template takes the place of the model's own.
    pub chat_template: Option<PathBuf>,
    /// Set by the trainer when it resumes a run of version 1, which keeps the rows that it began with.
    pub(crate) is_version_1: bool,
    /// The day that the chat template of a resumed run wrote when the run began.
    pub(crate) date: Option<String>,
}

impl Reading {
    pub(crate) fn ignores(&self, name: &str) -> bool {
        self.ignore.iter().any(|ignored| same_name(ignored, name))
    }
}

/// What a model learns from the data.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Task {
    /// Every token of plain text.
    Text,
    /// The assistant's turns of chats, through the chat template.
    Chat,
    /// The completion that follows each prompt, both as they stand.
    Completion,
    /// The label of each text or image.
    Classify,
}

impl Display for Task {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}
