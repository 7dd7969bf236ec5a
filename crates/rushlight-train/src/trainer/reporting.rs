//! What a run says of itself in its summary and its report.

use rushlight::Result;
use serde_json::{Map, Value, json};

use super::progress::Progress;
use super::run::Completed;
use super::{Job, Trained};
use crate::Speed;
use crate::report::{self, AnsweredPrompt, MemoryFigures, Report, SpeedFigures, Status, Summary};
use crate::run_folder::RunFolder;
use crate::settings::is_unsaid;

impl Job<'_> {
    /// Writes the summary and the report, unless a run with no step left finds them as they should be.
    pub(super) fn report(
        &self,
        folder: &RunFolder,
        completed: &Completed,
    ) -> (Summary, Option<Report>) {
        let mut summary = self.summary(&completed.progress, completed.speed, completed.status);
        if completed.speed.is_none() {
            match Summary::read(folder.path()).ok().flatten() {
                Some(earlier) if completed.is_tidied => return (earlier, None),
                Some(earlier) => {
                    (summary.speed, summary.memory) =
                        (earlier.speed.clone(), earlier.memory.clone());
                    let is_same = (earlier.status, earlier.selected_step)
                        == (summary.status, summary.selected_step);
                    if is_same && folder.report().exists() {
                        return (summary, None);
                    }
                }
                // The report of an earlier version has the speed.
                None if folder.report().exists() => return (summary, None),
                None => {}
            }
        }
        let report = Report::new(folder, &summary);
        if let Err(error) = summary.write(folder).and_then(|()| report.write(&[])) {
            log::warn!("{error}");
            return (summary, None);
        }
        (summary, Some(report))
    }

    pub(super) fn summary(
        &self,
        progress: &Progress,
        speed: Option<Speed>,
        status: Status,
    ) -> Summary {
        let (Progress { last, skipped_steps, standing, .. }, select) =
            (progress, self.settings.habits.select());
        let selected = standing.selected(select, last.step);
        let after = selected.map(|selected| &selected.evaluation);
        let answers = selected.map_or(&[][..], |selected| &selected.answers);
        let both = standing.before.as_ref().zip(after);
        let warning = both.filter(|(before, after)| before.is_better_than(after)).map(|(before, after)| {
            format!("Training made the model worse on the validation data: from {before} to {after}.")
        });
        let shown = |path: &std::path::Path| path.to_string_lossy().into_owned();
        Summary {
            version: report::VERSION,
            warning,
            status,
            task: self.task,
            model: self.files.map(|files| shown(files.name())),
            data: shown(&self.settings.data().unwrap_or_default()),
            steps: self.recipe.steps,
            last_step: last.step,
            skipped_steps: *skipped_steps,
            last_loss: last.loss,
            selected_step: selected.map_or(last.step, |selected| selected.step),
            before: standing.before.as_ref().map(|before| before.figures()),
            selected: after.map(|after| after.figures()),
            labels: after.map(|after| after.labels.clone()).unwrap_or_default(),
            confusions: after.map(|after| after.confusions.clone()).unwrap_or_default(),
            answers: AnsweredPrompt::list(&self.prompts, &standing.answers_before, answers),
            graded_answers: standing.graded.clone(),
            validation_data: self.validation.as_ref().map(|set| set.rows.fingerprint.clone()),
            speed: speed.map(|speed| SpeedFigures {
                unit: self.training.unit().to_string(),
                per_second: speed.items_per_second,
                step_ms: 1e3 * speed.step_time.as_secs_f64(),
                writing_ms: speed.writing_time.map(|time| 1e3 * time.as_secs_f64()),
            }),
            memory: speed.map(|speed| MemoryFigures { peak_bytes: speed.peak_bytes }),
            settings: self.listed_settings(),
        }
    }

    fn listed_settings(&self) -> Map<String, Value> {
        let (description, mut listed) = (self.describe(), Map::new());
        let (mut settings, lora) =
            (json!(description.settings), &description.start["config"]["lora"]);
        settings["dtype"] = description.dtype.into();
        settings["lora_alpha"] = lora["alpha"].clone();
        for (name, value) in settings.as_object().expect("settings are a struct") {
            if !is_unsaid(value) && !["data", "date", "is_version_1"].contains(&&**name) {
                listed.insert(format!("--{}", name.replace('_', "-")), value.clone());
            }
        }
        let others = [
            ("Device", json!(self.model.device().info().name())),
            ("Ranks", json!(self.ranks.size())),
            ("Training rows", json!(self.training.count())),
            ("Validation rows", json!(self.validation.as_ref().map_or(0, |set| set.count()))),
            ("Rushlight", json!(env!("CARGO_PKG_VERSION"))),
        ];
        listed.extend(others.map(|(name, value)| (name.to_owned(), value)));
        listed
    }
}

impl Trained {
    /// Adds texts such as a [`sample`](Self::sample) to the run's `report.html`, in place of any
    /// earlier ones. The report of a run that was finished before it was resumed stays as it is.
    pub fn report_samples(&self, samples: &[&str]) -> Result<()> {
        let Some(report) = &self.report else { return Ok(()) };
        report.write(samples)
    }
}
