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
    let unit = if labels.is_empty() { "tokens" } else { "examples" };
    let [rows, scored, trained, held_out] =
        [rows, scored, train_scored, validation_scored].map(|count| HumanCount(count as u64));
    let holds = match labels.len() {
        0 => format!("{scored} scored tokens"),
        count @ ..=SHOWN_LABELS => format!("{count} labels: {}", labels.join(", ")),
        count => format!("{count} labels"),
    };
    output::result(format_args!(
        "---\n{rows} rows with {holds}.\n{trained} {unit} to train on, and {held_out} for validation.\nWhat stands in ⟦ ⟧ is scored. Nothing was trained."
    ))
}

fn marked(Span { text, scored, .. }: &Span) -> String {
    if *scored { format!("⟦{text}⟧") } else { text.clone() }
}
