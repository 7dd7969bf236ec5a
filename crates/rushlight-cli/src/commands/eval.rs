//! `rushlight eval`.

use clap::Args;
use indicatif::HumanCount;
use rushlight::Result;
use rushlight_train::{Evaluation, evaluate};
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
    device: DeviceFlags,
}

pub fn run(flags: Flags) -> Result<()> {
    let (device, dtype) = flags.device.open()?;
    let evaluation = evaluate(
        &flags.model.open()?,
        &flags.input.settings(&flags.model, dtype),
        &device,
        progress::data,
    )?;
    let (Evaluation { loss, scored, accuracy, .. }, perplexity) =
        (evaluation, evaluation.perplexity());
    let count = HumanCount(scored as u64);
    output::result(match (accuracy, flags.json) {
        (None, true) => {
            json!({"loss": loss, "perplexity": perplexity, "tokens": scored}).to_string()
        }
        (Some(accuracy), true) => {
            json!({"loss": loss, "accuracy": accuracy, "examples": scored}).to_string()
        }
        (None, false) => format!("loss {loss:.4}, perplexity {perplexity:.2}, over {count} tokens"),
        (Some(accuracy), false) => {
            format!("loss {loss:.4}, accuracy {:.2}%, over {count} examples", 100.0 * accuracy)
        }
    })
}
