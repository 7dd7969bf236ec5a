//! `rushlight eval`.

use std::path::PathBuf;

use clap::Args;
use indicatif::HumanCount;
use rushlight::Result;
use rushlight_train::{EvalSettings, Event, evaluate};
use serde_json::json;

use crate::flags::{DeviceFlags, ModelFlag, positive};
use crate::{output, progress};

#[derive(Args)]
#[command(allow_negative_numbers = true)]
pub struct Flags {
    #[command(flatten)]
    model: ModelFlag,
    /// A text file, or a folder of them
    #[arg(long, value_name = "PATH")]
    data: PathBuf,
    /// Tokens in a row [default: 256, or the model's context if shorter]
    #[arg(long, value_name = "N", value_parser = positive)]
    seq: Option<usize>,
    /// Rows in one forward pass [default: 8]
    #[arg(long, value_name = "N", value_parser = positive)]
    batch: Option<usize>,
    /// Print a JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    device: DeviceFlags,
}

pub fn run(flags: Flags) -> Result<()> {
    let (device, dtype) = flags.device.open()?;
    let mut settings = EvalSettings::new(flags.data);
    settings.batch = flags.batch.unwrap_or(settings.batch);
    settings.seq = flags.seq;
    settings.dtype = Some(dtype);
    let evaluation = evaluate(&flags.model.open()?, &settings, &device, |event| {
        if let Event::Evaluating { done, total, .. } = event {
            progress::evaluation(done, total);
        }
    })?;
    let (loss, perplexity, tokens) = (evaluation.loss, evaluation.perplexity(), evaluation.tokens);
    if flags.json {
        output::result(json!({"loss": loss, "perplexity": perplexity, "tokens": tokens}))
    } else {
        let tokens = HumanCount(tokens as u64);
        output::result(format_args!(
            "loss {loss:.4}, perplexity {perplexity:.2}, over {tokens} tokens"
        ))
    }
}
