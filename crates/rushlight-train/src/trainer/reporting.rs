//! What a run says of itself in its report.

use rushlight::Result;
use serde_json::{Value, json};

use super::{Job, Trained};
use crate::report::{self, Report};
use crate::run_folder::RunFolder;
use crate::{Metrics, Speed, Validation};

impl Job<'_> {
    /// Writes the report. One that a run with no step left finds is kept, since it has the speed.
    pub(super) fn report(
        &self,
        folder: &RunFolder,
        last: &Metrics,
        speed: Option<Speed>,
    ) -> Option<Report> {
        if speed.is_none() && folder.report().exists() {
            return None;
        }
        let title = format!("{} on {}", self.files.name().display(), self.settings.data.display());
        let unit = if self.recipe.seq.is_some() { "tokens" } else { "images" };
        let results = report::results(last, self.steps, speed, unit);
        let report = Report::new(folder, &title, results, self.listed_settings());
        report.write(&[]).inspect_err(|error| log::warn!("{error}")).ok().map(|()| report)
    }

    fn listed_settings(&self) -> report::Rows {
        let (settings, recipe) = (self.settings, &self.recipe);
        let (val_data, val_fraction) = match &settings.validation {
            Validation::Data(path) => (Some(path.to_string_lossy()), None),
            Validation::Fraction(fraction) => (None, Some(fraction)),
            Validation::Auto => (None, None),
        };
        let lora = settings.lora.as_ref();
        let all = json!({
            "--batch": recipe.batch, "--accumulate": settings.accumulate, "--seq": recipe.seq,
            "--lr": recipe.lr, "--schedule": settings.decay, "--warmup": settings.warmup().steps_in(self.steps),
            "--weight-decay": settings.weight_decay, "--clip": settings.clip,
            "--dropout": settings.dropout, "--seed": settings.seed,
            "--no-shuffle": !settings.shuffle, "--from-scratch": settings.from_scratch,
            "--lora": lora.map(|it| it.rank), "--lora-alpha": lora.map(|it| it.alpha),
            "--bits": self.model.config().has_four_bits().then_some(4), "--no-merge": settings.no_merge(),
            "--val-data": val_data, "--val-fraction": val_fraction,
            "--dtype": self.precision(), "Device": self.model.device().info().name(),
            "Ranks": self.ranks.size(), "Training rows": self.training.count(),
            "Validation rows": self.validation.as_ref().map(|examples| examples.count()),
            "Rushlight": env!("CARGO_PKG_VERSION"),
        });
        let rows = all.as_object().into_iter().flatten().filter_map(|(name, value)| match value {
            Value::Null | Value::Bool(false) => None,
            Value::String(text) => Some((name.clone(), text.clone())),
            other => Some((name.clone(), other.to_string())),
        });
        rows.collect()
    }
}

impl Trained {
    /// Adds texts such as a [`sample`](Self::sample) to the run's `report.html`, in place of any
    /// earlier ones. The report of a run that was finished before it was resumed stays as it is.
    pub fn report_samples(&self, samples: &[&str]) -> Result<()> {
        self.report.as_ref().map_or(Ok(()), |report| report.write(samples))
    }
}
