//! The flags that say how data is read.

use std::path::PathBuf;

use clap::{Args, ValueEnum};
use rushlight::DType;
use rushlight_train::{EvalSettings, Reading, Task};

use crate::flags::{ModelFlag, positive};

#[derive(Args)]
#[command(next_help_heading = "Reading the data (guessed where that is plain)")]
pub struct ReadingFlags {
    /// What to make of the rows
    #[arg(long, value_enum, value_name = "NAME")]
    task: Option<TaskName>,
    /// The column with the text to learn or to classify
    #[arg(long, value_name = "NAME", conflicts_with_all = ["prompt_column", "response_column"])]
    text_column: Option<String>,
    /// The column with a classifier's label
    #[arg(long, value_name = "NAME")]
    label_column: Option<String>,
    /// The column with what the user says
    #[arg(long, value_name = "NAME")]
    prompt_column: Option<String>,
    /// The column with what the model should answer
    #[arg(long, value_name = "NAME")]
    response_column: Option<String>,
    /// Columns or fields of messages that may go unused, such as tools,reasoning_content
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    ignore: Vec<String>,
    /// The encoding of text that is neither UTF-8 nor marked as UTF-16, such as windows-1252
    #[arg(long, value_name = "NAME")]
    encoding: Option<String>,
    /// A Jinja file, or a model, whose chat template takes the place of the model's own
    #[arg(long, value_name = "FILE|MODEL")]
    chat_template: Option<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
enum TaskName {
    /// Every token of plain text
    Text,
    /// The assistant's turns, through the chat template
    Chat,
    /// The completion after each prompt, both as they stand
    Completion,
    /// The label of each text or image
    Classify,
}

impl ReadingFlags {
    pub fn reading(&self) -> Reading {
        let mut reading = Reading::default();
        reading.task = self.task.map(|name| match name {
            TaskName::Text => Task::Text,
            TaskName::Chat => Task::Chat,
            TaskName::Completion => Task::Completion,
            TaskName::Classify => Task::Classify,
        });
        reading.columns.text = self.text_column.clone();
        reading.columns.label = self.label_column.clone();
        reading.columns.prompt = self.prompt_column.clone();
        reading.columns.response = self.response_column.clone();
        reading.ignore = self.ignore.iter().map(|name| name.trim().to_owned()).collect();
        reading.encoding = self.encoding.clone();
        reading.chat_template = self.chat_template.clone();
        reading
    }
}

/// What `eval` and `predict` read, and how.
#[derive(Args)]
pub struct InputFlags {
    /// A text file, a table (CSV, TSV, JSON, JSON Lines, Parquet, .xlsx), or a folder
    #[arg(long, value_name = "PATH")]
    data: PathBuf,
    /// The most tokens in a row [default: the model's context, or 256 of a language model's plain text]
    #[arg(long, value_name = "N", value_parser = positive)]
    seq: Option<usize>,
    /// Rows in a batch; no pass is larger than a batch [default: 32 for a classifier, 8 for a language model]
    #[arg(long, value_name = "N", value_parser = positive)]
    batch: Option<usize>,
    #[command(flatten)]
    reading: ReadingFlags,
}

impl InputFlags {
    pub fn settings(&self, model: &ModelFlag, dtype: DType) -> EvalSettings {
        let mut settings = EvalSettings::new(&self.data);
        settings.reading = self.reading.reading();
        settings.batch = self.batch;
        settings.seq = self.seq;
        settings.dtype = Some(dtype);
        settings.four_bits = model.four_bits();
        settings
    }
}
