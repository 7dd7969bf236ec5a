//! `rushlight train --dry-run`.

use std::num::NonZeroUsize;

use indicatif::HumanCount;
use rushlight::comm::Launch;
use rushlight::{Device, Result};
use rushlight_train::{Preview, Span, preview, preview_among};

use super::train_flags::Flags;
use crate::flags::open_model;
use crate::{output, progress};

const SHOWN_ROWS: usize = 3;
const SHOWN_LABELS: usize = 100;

pub fn run(flags: &Flags) -> Result<()> {
    let launch = Launch::from_env()?;
    if launch.as_ref().is_some_and(|launch| launch.rank() > 0) {
        return Ok(());
    }
    let name = flags.ranks.device.names().next().expect("a list has a name");
    // The data may well be checked on another machine than the one that will train.
    let device =
        Device::open(name).inspect_err(|error| log::warn!("no plan for the memory: {error}"));
    let (model, mut settings) = flags.resolve(device.as_ref().ok(), None)?;
    let model = open_model(&model)?;
    let Ok(device) = device else {
        return show(preview(&model, &settings, SHOWN_ROWS, progress::data)?);
    };
    let names = Vec::from_iter(flags.ranks.device.names());
    let ranks = launch.as_ref().map_or(names.len(), Launch::size);
    let ranks = NonZeroUsize::new(ranks).expect("there is a rank");
    if let (Some(gigabytes), None) = (flags.given.computing.memory, launch) {
        let sharing = names.iter().map(|name| names.iter().filter(|it| *it == name).count());
        settings.computing.memory = Some(gigabytes / sharing.max().unwrap_or(1) as f64);
    }
    let (found, plan) =
        preview_among(ranks, &device, &model, &settings, SHOWN_ROWS, progress::data)?;
    show(found)?;
    match plan {
        Ok(plan) => output::result(format_args!("memory on {device}: {plan}")),
        Err(error) if name == "auto" && settings.computing.memory.is_none() => {
            log::warn!("{error}");
            Ok(())
        }
        Err(error) => Err(error),
    }
}

fn show(preview: Preview) -> Result<()> {
    let Preview {
        rows,
        scored_noun,
        scored,
        train_scored,
        validation_scored,
        labels,
        examples,
        ..
    } = preview;
    for example in &examples {
        let mut heading = format!("--- row {}", example.row);
        if !example.tokens.is_empty() {
            heading += &format!(", {} tokens", example.tokens.len());
        }
        if let (part, parts @ 2..) = example.part {
            heading += &format!(", part {part} of {parts}");
        }
        if let Some(label) = &example.label {
            heading += &format!(", label ⟦{label}⟧");
        }
        output::result(format_args!(
            "{heading}\n{}",
            String::from_iter(example.spans.iter().map(marked))
        ))?;
    }
    let rows = format!("{} row{}", HumanCount(rows as u64), output::plural(rows));
    let [scored, trained, held_out] =
        [scored, train_scored, validation_scored].map(|count| HumanCount(count as u64));
    let holds = match labels.len() {
        0 => format!("{scored} scored {scored_noun}"),
        count @ ..=SHOWN_LABELS => format!("{count} labels: {}", labels.join(", ")),
        count => format!("{count} labels"),
    };
    output::result(format_args!(
        "---\n{rows} with {holds}.\n{trained} {scored_noun} to train on, and {held_out} for validation.\nWhat stands in ⟦ ⟧ is scored. Nothing was trained."
    ))
}

fn marked(Span { text, scored, .. }: &Span) -> String {
    if *scored { format!("⟦{text}⟧") } else { text.clone() }
}
