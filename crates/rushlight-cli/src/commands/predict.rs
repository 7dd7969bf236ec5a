//! `rushlight predict`.

use clap::Args;
use rushlight::Result;
use rushlight_train::{Prediction, predict};
use serde_json::json;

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
    #[command(flatten)]
    input: InputFlags,
    #[command(flatten)]
    device: DeviceFlags,
}

pub fn run(flags: &Flags) -> Result<()> {
    let (device, dtype) = flags.device.open()?;
    let predictions = predict(
        &flags.model.open()?,
        &flags.input.settings(&flags.model, dtype),
        &device,
        progress::data,
    )?;
    for (Prediction { label, score, id, path, .. }, row) in predictions.into_iter().zip(1u64..) {
        let id = id.map(|id| format!(r#","id":{id}"#));
        let path = path.map(|path| format!(r#","path":{}"#, json!(path.to_string_lossy())));
        output::result(format_args!(
            r#"{{"row":{row}{},"label":{},"score":{score:?}{}}}"#,
            id.unwrap_or_default(),
            json!(label),
            path.unwrap_or_default()
        ))?;
    }
    Ok(())
}
