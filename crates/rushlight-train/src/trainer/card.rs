//! What a run's model says of itself in its card.

use rushlight_models::ModelCard;
use serde_json::Value;

use super::Job;
use super::progress::Progress;
use crate::Status;
use crate::data::HubName;

/// Those that hold neither a path nor anything of the data.
const PUBLIC: [&str; 21] = [
    "--steps",
    "--epochs",
    "--batch",
    "--accumulate",
    "--seq",
    "--lr",
    "--schedule",
    "--warmup",
    "--weight-decay",
    "--clip",
    "--dropout",
    "--seed",
    "--from-scratch",
    "--lora",
    "--lora-alpha",
    "--lora-dropout",
    "--bits",
    "--dtype",
    "--grader",
    "--beta",
    "--generations",
];

impl Job<'_> {
    /// A model of the user's own has none.
    pub(super) fn card(&self, progress: &Progress) -> Option<ModelCard> {
        let start = if self.settings.shaping.from_scratch { None } else { self.files };
        let mut card = ModelCard::new(start, self.model.config()?);
        let summary = self.summary(progress, None, Status::Finished);
        card.task = self.task.map(|task| task.to_string());
        card.data_sets = self
            .settings
            .data
            .iter()
            .filter_map(|name| Some(HubName::of(name)?.id.to_owned()))
            .collect();
        card.outcome = Some(format!(
            "These are the weights after step {} of {}, from {} rows.",
            summary.selected_step,
            summary.last_step,
            self.training.count()
        ));
        let shown = |value: &Value| value.as_str().map_or(value.to_string(), str::to_owned);
        card.settings = PUBLIC
            .iter()
            .filter_map(|&flag| Some([flag.to_owned(), shown(summary.settings.get(flag)?)]))
            .collect();
        let result = |(name, values): (&str, [Option<String>; 2])| {
            let [before, after] = values.map(|value| value.unwrap_or("-".into()));
            [name.to_owned(), before, after]
        };
        card.results = summary.gains().into_iter().map(result).collect();
        Some(card)
    }
}
