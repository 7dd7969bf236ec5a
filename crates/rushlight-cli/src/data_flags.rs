//! The flags that say what `eval` and `predict` read, and how.

use std::path::PathBuf;

use clap::Args;
use rushlight::DType;
use rushlight_train::parse::positive;
use rushlight_train::{EvalSettings, Reading};

use crate::flags::{ModelFlag, WritingFlags};

#[derive(Args)]
pub struct InputFlags {
    /// A text file, a table (CSV, TSV, JSON, JSON Lines, Parquet, .xlsx, CoNLL), a folder, or hf:OWNER/NAME on the hub; several follow each other
    #[arg(long, value_name = "PATH", num_args = 1.., required = true)]
    data: Vec<PathBuf>,
    /// The most tokens in a row [default: the model's context, or 256 of a language model's plain text]
    #[arg(long, value_name = "N", value_parser = positive)]
    seq: Option<usize>,
    /// Rows in a batch; no pass is larger than a batch [default: 32, or for a language model 8 for its loss and up to 256 for its answers]
    #[arg(long, value_name = "N", value_parser = positive)]
    batch: Option<usize>,
    #[command(flatten)]
    reading: Reading,
    #[command(flatten)]
    writing: WritingFlags,
}

impl InputFlags {
    pub fn settings(&self, model: &ModelFlag, dtype: DType) -> EvalSettings {
        let mut settings = EvalSettings::new("");
        settings.data.clone_from(&self.data);
        settings.reading = self.reading.clone();
        settings.sampling = self.writing.sampling.clone();
        settings.seed = self.writing.seed;
        settings.batch = self.batch;
        settings.seq = self.seq;
        settings.dtype = Some(dtype);
        settings.four_bits = model.four_bits();
        settings
    }
}
