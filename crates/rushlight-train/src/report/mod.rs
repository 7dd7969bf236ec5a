//! `report.html`, `summary.json`, and the page that compares runs.

mod answers;
mod chart;
mod comparison;
mod curves;
mod html;
mod summary;

use std::path::PathBuf;

use rushlight::Result;

pub use self::answers::{AnsweredPrompt, GradedAnswer};
use self::chart::{Line, draw, number};
pub use self::comparison::compare_runs;
use self::curves::Curves;
use self::html::{escaped, section, table};
pub(crate) use self::summary::VERSION;
pub use self::summary::{MemoryFigures, SpeedFigures, Status, Summary};
use crate::measures::shown;
use crate::run_folder::{RunFolder, write_whole};

/// The labels that the report lists, the worst first. The summary has all.
const MOST_LABELS: usize = 200;

/// The page but for its samples, which are written after the run.
pub(crate) struct Report {
    path: PathBuf,
    before_samples: String,
    after_samples: String,
}

impl Report {
    pub fn new(folder: &RunFolder, summary: &Summary) -> Self {
        let title = match &summary.model {
            Some(model) => format!("{model} on {}", summary.data),
            None => format!("A run on {}", summary.data),
        };
        let mut page = html::opening(&title);
        page.extend(summary.warning.as_deref().map(html::warning));
        let selected = format!("At step {}", summary.selected_step);
        let gains = summary.gains().into_iter().map(|(name, values)| {
            [name.to_owned()].into_iter().chain(values.map(Option::unwrap_or_default)).collect()
        });
        page += &table(&["Validation", "Before training", &selected], gains);
        page +=
            &table(&[], facts(summary).into_iter().map(|(name, value)| vec![name.into(), value]));
        page += &section("By step", &charts(&Curves::of(folder.path(), summary), summary));
        page += &section("Answers", &answers::table(&summary.answers, summary.selected_step));
        page +=
            &section("Graded answers over time", &answers::graded_table(&summary.graded_answers));
        let confusions = summary
            .confusions
            .iter()
            .map(|it| vec![it.label.clone(), it.predicted.clone(), it.count.to_string()]);
        page += &section(
            "The most common confusions",
            &table(&["Label", "Predicted", "Times"], confusions),
        );
        page += &section("By label, the worst first", &labels(summary));
        let settings =
            summary.settings.iter().map(|(name, value)| vec![name.clone(), html::typed(value)]);
        let after_samples = section("Settings", &table(&[], settings)) + "</html>\n";
        Self { path: folder.report(), before_samples: page, after_samples }
    }

    pub fn write(&self, samples: &[&str]) -> Result<()> {
        let samples =
            String::from_iter(samples.iter().map(|it| format!("<pre>\n{}</pre>\n", escaped(it))));
        write_whole(
            &self.path,
            &[&*self.before_samples, &section("Samples", &samples), &self.after_samples].concat(),
        )
    }
}

/// How a run stands, apart from its validation figures.
fn facts(summary: &Summary) -> Vec<(&'static str, String)> {
    let Summary { steps, last_step, speed, memory, .. } = summary;
    let ending = match summary.status {
        Status::Finished if last_step < steps => ", stopped early without a gain",
        Status::Finished => "",
        Status::Interrupted => ", not finished",
        Status::Diverged => ", diverged",
        Status::Unrewarded => ", without a reward that differed",
    };
    let rows = [
        ("Task", summary.task.map(|task| task.to_string())),
        ("Steps", Some(format!("{last_step} of {steps}{ending}"))),
        ("Selected step", (summary.version > 0).then(|| summary.selected_step.to_string())),
        ("Last loss", Some(number(summary.last_loss.into()))),
        ("Speed", speed.as_ref().map(|it| format!("{:.0} {}/s", it.per_second, it.unit))),
        ("Time of a step", speed.as_ref().map(|it| format!("{:.1} ms", it.step_ms))),
        (
            "Writing its answers",
            speed.as_ref().and_then(|it| Some(format!("{:.1} ms", it.writing_ms?))),
        ),
        ("Peak memory", memory.as_ref().map(|it| format!("{:.2} GB", it.peak_bytes as f64 / 1e9))),
    ];
    rows.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
}

fn charts(curves: &Curves, summary: &Summary) -> String {
    let selected = summary.selected.as_ref().map(|_| summary.selected_step);
    let training = |curve| Line { name: "training", colour: 0, curve, marked_step: None };
    let validation = |curve| Line { name: "validation", colour: 1, curve, marked_step: selected };
    let mut charts =
        vec![draw("Loss", &[training(&curves.loss), validation(&curves.val_loss)], curves.steps)];
    let (figures, measures) = (&curves.figures, &curves.measures);
    let only_validated = measures.names.iter().filter(|name| figures.get(name).is_none());
    for name in figures.names.iter().chain(only_validated) {
        let lines = figures.get(name).map(training).into_iter();
        let lines = Vec::from_iter(lines.chain(measures.get(name).map(validation)));
        charts.push(draw(name, &lines, curves.steps));
    }
    charts.push(draw("Learning rate", &[training(&curves.lr)], curves.steps));
    charts.push(draw("Gradient norm", &[training(&curves.grad_norm)], curves.steps));
    chart::grid(charts)
}

fn labels(summary: &Summary) -> String {
    let mut labels = Vec::from_iter(&summary.labels);
    labels.sort_by(|one, other| one.f1.total_cmp(&other.f1));
    let rows = labels.iter().take(MOST_LABELS).map(|it| {
        let [precision, recall, f1] =
            [it.precision, it.recall, it.f1].map(|value| shown("", value));
        vec![it.label.clone(), precision, recall, f1, it.support.to_string()]
    });
    let mut listed = table(&["Label", "Precision", "Recall", "F1", "Examples"], rows);
    if labels.len() > MOST_LABELS {
        listed += &format!("<p>summary.json has {} more.</p>", labels.len() - MOST_LABELS);
    }
    listed
}
