//! `rushlight predict`.

use clap::Args;
use rushlight::{Error, ErrorKind, Result};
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
    let mut is_read = true;
    let print = |prediction: Prediction| {
        is_read = output::part(format_args!("{}\n", prediction.into_json()))?;
        if is_read { Ok(()) } else { Err(Error::new(ErrorKind::Io, "nobody reads")) }
    };
    let result = predict(&flags.model.open()?, &settings, &device, progress::data, print);
    // A reader that has gone away, as `head` has, ends the work and is no failure.
    if is_read { result } else { Ok(()) }
}
