//! One page that compares runs.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;

use rushlight::Result;
use serde_json::Map;

use super::chart::{self, Curve, Line, draw};
use super::curves::Curves;
use super::html::{self, section, table};
use super::{Status, Summary, answers, facts};
use crate::errors::invalid;
use crate::run_folder::{read_metrics, write_whole};

/// Tells these pages from other files.
const MARK: &str = "<!-- A comparison by Rushlight -->";
/// It stands within so many bytes of the end.
const MARKED_BYTES: u64 = 4 << 10;

struct Run {
    name: String,
    summary: Summary,
    curves: Curves,
}

/// Writes a page to `out` with the figures, the curves and the differing settings of the runs in `folders`.
/// It replaces no file but such a page.
pub fn compare_runs(folders: &[impl AsRef<Path>], out: &Path) -> Result<()> {
    if out.exists() && !(out.is_file() && has_mark(out).unwrap_or(false)) {
        let out = out.display();
        return Err(invalid(format_args!("{out} exists and is no comparison; give another --out")));
    }
    let runs =
        folders.iter().map(|folder| Run::read(folder.as_ref())).collect::<Result<Vec<_>>>()?;
    let header = Vec::from_iter([""].into_iter().chain(runs.iter().map(|run| &*run.name)));
    let mut page = html::opening(&header[1..].join(" · "));
    for Run { name, summary, .. } in &runs {
        page.extend(
            summary.warning.as_ref().map(|warning| html::warning(&format!("{name}: {warning}"))),
        );
    }
    let validated =
        Vec::from_iter(runs.iter().filter_map(|run| run.summary.validation_data.as_ref()));
    if validated.windows(2).any(|pair| pair[0] != pair[1]) {
        page += &html::warning(
            "These runs were not evaluated on the same tokens. Their data or their tokenizers differ.",
        );
    }
    let figures = |summary: &Summary| {
        let gain = |(name, [before, after]): (&str, [Option<String>; 2])| {
            let values = Vec::from_iter(before.into_iter().chain(after));
            (format!("Validation {name}"), values.join(" → "))
        };
        let inputs =
            [("Model", summary.model.clone().unwrap_or_default()), ("Data", summary.data.clone())];
        let others =
            inputs.into_iter().chain(facts(summary)).map(|(name, value)| (name.to_owned(), value));
        summary.gains().into_iter().map(gain).chain(others).collect()
    };
    page += &table(&header, side_by_side(&runs, figures));
    page += &section("By step", &charts(&runs));
    for Run { name, summary, .. } in &runs {
        let answered = answers::table(&summary.answers, summary.selected_step);
        page += &section(&format!("Answers of {name}"), &answered);
    }
    let settings = |it: &Summary| {
        it.settings.iter().map(|(name, value)| (name.clone(), html::typed(value))).collect()
    };
    let differing =
        side_by_side(&runs, settings).filter(|row| row[1..].iter().any(|it| *it != row[1]));
    page += &section("Settings that differ", &table(&header, differing));
    write_whole(out, &(page + MARK + "</html>\n"))
}

fn has_mark(path: &Path) -> io::Result<bool> {
    let (mut file, mut end) = (File::open(path)?, Vec::new());
    file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(MARKED_BYTES)))?;
    file.take(MARKED_BYTES).read_to_end(&mut end)?;
    Ok(String::from_utf8_lossy(&end).contains(MARK))
}

impl Run {
    /// A run that was killed, or is under way, has the summary of its last checkpoint.
    fn read(folder: &Path) -> Result<Self> {
        let Some(last) = read_metrics(folder).last() else {
            let folder = folder.display();
            return Err(invalid(format_args!(
                "{folder} has no steps in a metrics.jsonl; give the --out of a run"
            )));
        };
        let mut summary = Summary::read(folder)?.unwrap_or_else(|| from_metrics(folder));
        if summary.version > 0 && summary.last_step != last.step {
            summary.status = Status::Interrupted;
        }
        (summary.steps, summary.last_step) = (summary.steps.max(last.step), last.step);
        summary.last_loss = last.loss;
        Ok(Self {
            name: folder.display().to_string(),
            curves: Curves::of(folder, &summary),
            summary,
        })
    }
}

/// For a run that has saved nothing yet, or is of version 1, which kept its last weights.
fn from_metrics(folder: &Path) -> Summary {
    let evaluated = read_metrics(folder).filter(|metrics| metrics.is_validated()).last();
    let figures = evaluated.as_ref().map(|metrics| {
        let all = metrics.val_loss.map(|loss| ("loss", loss)).into_iter().chain(metrics.measures());
        Map::from_iter(all.map(|(name, value)| (name.to_owned(), value.into())))
    });
    Summary {
        status: if folder.join("model").exists() { Status::Finished } else { Status::Interrupted },
        selected_step: evaluated.map_or(0, |metrics| metrics.step),
        selected: figures,
        ..Summary::default()
    }
}

/// A row for each name that any run has a value for, in the order in which they first stand.
fn side_by_side(
    runs: &[Run],
    values: impl Fn(&Summary) -> Vec<(String, String)>,
) -> impl Iterator<Item = Vec<String>> {
    let (mut rows, mut indices) = (Vec::new(), HashMap::new());
    for (column, run) in (1..).zip(runs) {
        for (name, value) in values(&run.summary).into_iter().filter(|(_, value)| !value.is_empty())
        {
            let at = *indices.entry(name.clone()).or_insert_with(|| {
                rows.push([vec![name], vec![String::new(); runs.len()]].concat());
                rows.len() - 1
            });
            rows[at][column] = value;
        }
    }
    rows.into_iter()
}

fn charts(runs: &[Run]) -> String {
    let steps = runs.iter().map(|run| run.curves.steps).max().unwrap_or(1);
    let chart = |title: &str, is_validation: bool, curve: &dyn Fn(&Curves) -> Option<&Curve>| {
        let lines = runs.iter().enumerate().filter_map(|(colour, run)| {
            let marked_step = is_validation.then_some(run.summary.selected_step);
            Some(Line { name: &run.name, colour, curve: curve(&run.curves)?, marked_step })
        });
        draw(title, &Vec::from_iter(lines), steps)
    };
    let mut charts = vec![
        chart("Training loss", false, &|curves| Some(&curves.loss)),
        chart("Validation loss", true, &|curves| Some(&curves.val_loss)),
    ];
    let mut drawn = HashSet::new();
    for name in runs.iter().flat_map(|run| &run.curves.measures.names) {
        if drawn.insert(name) {
            charts.push(chart(name, true, &|curves| curves.measures.get(name)));
        }
    }
    if runs.iter().any(|run| run.curves.figures.get("reward").is_some()) {
        charts.push(chart("Training reward", false, &|curves| curves.figures.get("reward")));
    }
    charts.push(chart("Learning rate", false, &|curves| Some(&curves.lr)));
    chart::grid(charts)
}
