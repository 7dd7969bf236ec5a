//! `rushlight train --dry-run`.

use indicatif::HumanCount;
use rushlight::Result;
use rushlight_models::ModelFiles;
use rushlight_train::{Preview, Span, TrainSettings, preview};

use crate::{output, progress};

const SHOWN_ROWS: usize = 3;
const SHOWN_LABELS: usize = 100;

pub fn run(model: &ModelFiles, settings: &TrainSettings) -> Result<()> {
    let Preview { rows, scored, train_scored, validation_scored, labels, examples, .. } =
        preview(model, settings, SHOWN_ROWS, progress::data)?;
    for (example, number) in examples.iter().zip(1..) {
        let mut heading = format!("--- row {number}");
        if !example.tokens.is_empty() {
            heading += &format!(", {} tokens", example.tokens.len());
        }
        if let Some(label) = &example.label {
            heading += &format!(", label ⟦{}⟧", printable(label));
        }
        output::result(format_args!(
            "{heading}\n{}",
            String::from_iter(example.spans.iter().map(marked))
        ))?;
    }
    let unit = if labels.is_empty() { "tokens" } else { "examples" };
    let [rows, scored, trained, held_out] =
        [rows, scored, train_scored, validation_scored].map(|count| HumanCount(count as u64));
    let holds = match labels.len() {
        0 => format!("{scored} scored tokens"),
        count @ ..=SHOWN_LABELS => format!("{count} labels: {}", printable(&labels.join(", "))),
        count => format!("{count} labels"),
    };
    output::result(format_args!(
        "---\n{rows} rows with {holds}.\n{trained} {unit} to train on, and {held_out} for validation.\nWhat stands in ⟦ ⟧ is scored. Nothing was trained."
    ))
}

fn marked(Span { text, scored, .. }: &Span) -> String {
    if *scored { format!("⟦{}⟧", printable(text)) } else { printable(text) }
}

/// Spells out the characters that a terminal would obey or hide.
fn printable(text: &str) -> String {
    let is_hidden = |c: char| c.is_control() && !matches!(c, '\n' | '\t');
    text.chars()
        .map(|c| if is_hidden(c) { c.escape_debug().collect() } else { String::from(c) })
        .collect()
}
