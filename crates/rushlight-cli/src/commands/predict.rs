//! `rushlight predict`.

use clap::Args;
use rushlight::Result;
use rushlight_train::parse::positive;
use rushlight_train::{Prediction, predict};

use crate::data_flags::InputFlags;
use crate::flags::{DeviceFlags, ModelFlag};
use crate::{output, progress};

#[derive(Args)]
#[command(
    allow_negative_numbers = true,
    mut_arg("prompt_column", |arg| arg.hide(true)),
    mut_arg("response_column", |arg| arg.hide(true))
)]
pub struct Flags {
    #[command(flatten)]
    model: ModelFlag,
    /// Also list this many of the likeliest labels, with their scores
    #[arg(long, value_name = "N", value_parser = positive)]
    top_k: Option<usize>,
    #[command(flatten)]
    input: InputFlags,
    #[command(flatten)]
    device: DeviceFlags,
}

pub fn run(flags: &Flags) -> Result<()> {
    let (device, dtype) = flags.device.open()?;
    let mut settings = flags.input.settings(&flags.model, dtype);
    settings.top_k = flags.top_k;
    let print = |prediction: Prediction| output::result(prediction.into_json());
    predict(&flags.model.open()?, &settings, &device, progress::data, print)
}
