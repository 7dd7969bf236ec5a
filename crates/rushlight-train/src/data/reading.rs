//! How data is to be read, where that does not follow from its files.

use std::path::PathBuf;

use clap::Args;
use serde::{Deserialize, Serialize};

use super::table::same_name;
use crate::{Task, parse};

/// What the files of a data set leave open. The default guesses where that is plain.
#[derive(Args, Clone, Debug, Default, Deserialize, Serialize)]
#[command(next_help_heading = "Reading the data (guessed where that is plain)")]
#[serde(default)]
#[non_exhaustive]
pub struct Reading {
    /// What to make of the rows.
    #[arg(long, value_enum, value_name = "NAME")]
    pub task: Option<Task>,
    /// The columns of a table, where they are not to be guessed.
    #[command(flatten)]
    #[serde(flatten)]
    pub columns: Columns,
    /// Columns or fields of messages that may go unused, such as tools,reasoning_content.
    #[arg(long, value_name = "NAMES", value_delimiter = ',', value_parser = parse::name)]
    pub ignore: Vec<String>,
    /// The encoding of text that is neither UTF-8 nor marked as UTF-16, such as windows-1252.
    #[arg(long, value_name = "NAME")]
    pub encoding: Option<String>,
    /// The subset of a data set on the hub; hf:OWNER/NAME/SUBSET names one source's own [default: its default]
    #[arg(long, value_name = "NAME")]
    pub subset: Option<String>,
    /// Its split; hf:OWNER/NAME:SPLIT names one source's own [default: train for training, and else test]
    #[arg(long, value_name = "NAME")]
    pub split: Option<String>,
    /// A Jinja file, or a model, whose chat template takes the place of the model's own.
    #[arg(long, value_name = "FILE|MODEL")]
    pub chat_template: Option<PathBuf>,
    /// Set by the trainer when it resumes a run of version 1, which keeps the rows that it began with.
    #[arg(skip)]
    pub(crate) is_version_1: bool,
    /// The day that the chat template of a resumed run wrote when the run began.
    #[arg(skip)]
    pub(crate) date: Option<String>,
    /// Whether a grader has a use for a column of right answers beside the responses.
    #[arg(skip)]
    #[serde(skip)]
    pub(crate) is_graded: bool,
}

impl Reading {
    pub(crate) fn ignores(&self, name: &str) -> bool {
        self.ignore.iter().any(|ignored| same_name(ignored, name))
    }
}

/// Names the columns of a table, where guessing would fail or err.
///
/// Case, spaces, hyphens and underscores in a name do not matter.
#[derive(Args, Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Columns {
    /// The column with the text, the words or the anchor, or with a chat's messages.
    #[arg(id = "text_column", long = "text-column", value_name = "NAME", conflicts_with_all = ["prompt_column", "response_column"])]
    #[serde(rename = "text_column")]
    pub text: Option<String>,
    /// The column with the second text of a pair, or with the positive of an anchor.
    #[arg(id = "pair_column", long = "pair-column", value_name = "NAME")]
    #[serde(rename = "pair_column")]
    pub pair: Option<String>,
    /// The column with a text that an anchor should be far from, or with the rejected answer.
    #[arg(id = "negative_column", long = "negative-column", value_name = "NAME")]
    #[serde(rename = "negative_column")]
    pub negative: Option<String>,
    /// The column with the label, the labels, the value or the tags, or that says whether an answer is good.
    #[arg(id = "label_column", long = "label-column", value_name = "NAME")]
    #[serde(rename = "label_column")]
    pub label: Option<String>,
    /// The column with what the user says.
    #[arg(id = "prompt_column", long = "prompt-column", value_name = "NAME")]
    #[serde(rename = "prompt_column")]
    pub prompt: Option<String>,
    /// The column with what the model should answer.
    #[arg(id = "response_column", long = "response-column", value_name = "NAME")]
    #[serde(rename = "response_column")]
    pub response: Option<String>,
}

impl Columns {
    pub(super) fn given(&self) -> impl Iterator<Item = &str> {
        [&self.text, &self.pair, &self.negative, &self.label, &self.prompt, &self.response]
            .into_iter()
            .flatten()
            .map(String::as_str)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.given().next().is_none()
    }
}
