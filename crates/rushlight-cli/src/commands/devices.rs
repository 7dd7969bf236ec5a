//! `rushlight devices`.

use clap::Args;
use indicatif::HumanBytes;
use rushlight::{Device, DeviceInfo, Result};
use serde_json::{Value, json};

use crate::output;

#[derive(Args)]
pub struct Flags {
    /// Print a JSON list
    #[arg(long)]
    json: bool,
}

pub fn run(flags: &Flags) -> Result<()> {
    let (devices, absent) = Device::list();
    for reason in absent {
        output::note(format_args!("not available: {reason}"));
    }
    if flags.json {
        return output::result(devices.iter().map(describe).collect::<Value>());
    }
    devices.iter().try_for_each(|info| {
        let memory = info.memory_bytes().map(|bytes| format!(", {}", HumanBytes(bytes)));
        output::result(format_args!("{:8}{}{}", info.id(), info.name(), memory.unwrap_or_default()))
    })
}

fn describe(info: &DeviceInfo) -> Value {
    json!({
        "id": info.id(),
        "name": info.name(),
        "backend": info.backend(),
        "vendor": info.vendor(),
        "kind": info.kind(),
        "memory_bytes": info.memory_bytes(),
    })
}
