//! `rushlight predict`.

use clap::Args;
use rushlight::Result;
use rushlight_train::{Prediction, predict};

use crate::data_flags::InputFlags;
use crate::flags::{DeviceFlags, ModelFlag};
use crate::{output, progress};

#[derive(Args)]
#[command(allow_negative_numbers = true)]
pub struct Flags {
    #[command(flatten)]
    model: ModelFlag,
    #[command(flatten)]
    input: InputFlags,
    #[command(flatten)]
    device: DeviceFlags,
}

pub fn run(flags: &Flags) -> Result<()> {
    let (device, dtype) = flags.device.open()?;
    let settings = flags.input.settings(&flags.model, dtype);
    let print = |prediction: Prediction| output::result(prediction.into_json());
    predict(&flags.model.open()?, &settings, &device, progress::data, print)
}
