//! Brings the description in a checkpoint of version 1, which names no version, to today's form.

use chrono::{Local, TimeZone};
use rushlight::checkpoint::Saved;
use serde::Deserialize;
use serde_json::json;

use super::description::{Description, VERSION};
use crate::run_folder::TENSORBOARD;
use crate::{Reading, Select, Shaping, TrainSettings, Warmup};

/// What `"warmup": "default"` stood for.
const WARMUP_SHARE: f64 = 0.05;

#[derive(Deserialize)]
struct StoredConditions {
    steps: usize,
    dtype: String,
    batch: usize,
    ranks: Option<usize>,
}

pub(super) fn migrate(saved: &Saved) -> serde_json::Result<Description> {
    let StoredConditions { steps, dtype, batch, ranks } =
        StoredConditions::deserialize(&saved.conditions)?;
    let stored = &saved.settings;
    // Where a number is missing, there stands "default".
    let warmup = stored["warmup"].as_u64().map(|steps| Warmup::Steps(steps as usize));
    let mut shaping = serde_json::Map::deserialize(stored)?;
    shaping.insert("warmup".into(), json!(warmup.unwrap_or(Warmup::Share(WARMUP_SHARE))));
    shaping.insert("dropout".into(), json!(stored["dropout"].as_f64()));
    shaping.insert("no_shuffle".into(), json!(stored["shuffle"] == false));
    shaping.insert("no_augment".into(), json!(true));
    let val_fraction = stored["val_fraction"].as_f64();
    let reading = Reading { is_version_1: true, date: first_day(saved), ..Reading::default() };
    let mut settings = TrainSettings {
        shaping: Shaping::deserialize(shaping)?,
        val_fraction,
        reading,
        ..TrainSettings::default()
    };
    settings.habits.select = Some(Select::Last);
    Ok(Description {
        version: VERSION,
        model: None,
        settings,
        start: stored["model"].clone(),
        fingerprint: saved.fingerprint.clone(),
        batch,
        rows: usize::deserialize(&stored["batch times accumulate"])?,
        steps,
        ranks: ranks.unwrap_or(1),
        // No device chose fp8. Of the other types, it is not known who did.
        dtype_left_to: (dtype != "fp8").then(|| saved.device.clone()),
        dtype,
        division: Default::default(),
        had_padded_passes: true,
        lacks_val_data: val_fraction.is_none() && stored["val_fraction"] != "default",
    })
}

/// The day on which the run began, which a chat template may have written. Its first file for
/// TensorBoard is named by the time. A user who fixed the date has to do so again.
fn first_day(saved: &Saved) -> Option<String> {
    if std::env::var_os("RUSHLIGHT_DATE").is_some_and(|date| !date.is_empty()) {
        return None;
    }
    let files = std::fs::read_dir(saved.path.parent()?.with_file_name(TENSORBOARD)).ok()?;
    let seconds = files.flatten().filter_map(|file| {
        file.file_name()
            .to_str()?
            .strip_prefix("events.out.tfevents.")?
            .split('.')
            .next()?
            .parse()
            .ok()
    });
    Some(Local.timestamp_opt(seconds.min()?, 0).single()?.date_naive().to_string())
}
