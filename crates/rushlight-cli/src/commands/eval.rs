//! `rushlight eval`.

use std::path::PathBuf;

use clap::Args;
use indicatif::HumanCount;
use rushlight::Result;
use rushlight_train::{Grading, Guidance, evaluate};
use serde_json::json;

use crate::data_flags::InputFlags;
use crate::flags::{DeviceFlags, ModelFlag};
use crate::{output, progress};

#[derive(Args)]
#[command(allow_negative_numbers = true)]
pub struct Flags {
    #[command(flatten)]
    model: ModelFlag,
    /// Print a JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    input: InputFlags,
    #[command(flatten)]
    pub grading: Grading,
    #[command(flatten)]
    guidance: Guidance,
    /// The model that the rewards of preferences are relative to [default: the one that the model's run started from, or an adapter's base]
    #[arg(long, value_name = "MODEL")]
    reference: Option<PathBuf>,
    #[command(flatten)]
    device: DeviceFlags,
}

pub fn run(flags: Flags) -> Result<()> {
    let (device, dtype) = flags.device.open()?;
    let mut settings = flags.input.settings(&flags.model, dtype);
    settings.grading = flags.grading;
    (settings.guidance, settings.reference) = (flags.guidance, flags.reference);
    let evaluation = evaluate(&flags.model.open()?, &settings, &device, progress::data)?;
    if flags.json {
        return output::result(json!(evaluation.figures()));
    }
    let perplexity = evaluation.perplexity().map(|value| format!(", perplexity {value:.2}"));
    output::result(format_args!(
        "{evaluation}{}, over {} {}",
        perplexity.unwrap_or_default(),
        HumanCount(evaluation.scored as u64),
        evaluation.scored_noun
    ))
}
