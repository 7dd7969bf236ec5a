//! `rushlight devices`.

use clap::Args;
use indicatif::DecimalBytes;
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
    devices.iter().try_for_each(|info| output::result(row(info)))
}

fn row(info: &DeviceInfo) -> String {
    let mut facts = vec![info.name().to_owned()];
    if info.backend() != "cpu" {
        facts.push(info.kind().to_owned());
    }
    facts.extend(info.memory_bytes().map(|bytes| DecimalBytes(bytes).to_string()));
    facts.extend(info.other_ids().iter().map(|id| format!("also {id}")));
    format!("{:10}{}", info.id(), facts.join(", "))
}

fn describe(info: &DeviceInfo) -> Value {
    json!({
        "id": info.id(),
        "name": info.name(),
        "backend": info.backend(),
        "api": info.api(),
        "other_ids": info.other_ids(),
        "vendor": info.vendor(),
        "kind": info.kind(),
        "memory_bytes": info.memory_bytes(),
        "compute_capability": info.compute_capability(),
    })
}
