//! Whether a run is the one that was stored. Effects are compared, not spellings.

use std::collections::BTreeSet;

use rushlight::Result;
use rushlight::checkpoint::Differences;
use rushlight::nn::Module;
use serde_json::{Value, json};

use super::Job;
use super::description::Description;
use crate::{TrainSettings, Unit};

const LORA_TARGETS: &str = "/config/lora/targets";

impl Job<'_> {
    pub(super) fn differences_from(&self, stored: &Description) -> Result<Differences> {
        let (mut now, mut differences) = (self.describe(), Differences::default());
        self.respell(&mut now, stored)?;
        differences.refuse("settings", &stored.shaping(), &now.shaping());
        self.compare_data(stored, &now, &mut differences);
        differences.refuse("settings", &stored.grading(), &now.grading());
        // A command that has failed may have to be mended.
        let [before, after] = [stored, &now].map(|run| json!(run.settings.grading.grader_command));
        differences.tolerate("--grader-command", &before, &after);
        if stored.settings.grading.is_on() {
            // Answers may outgrow the memory.
            let [before, after] = [stored, &now].map(|run| json!(run.settings.sampling.max_tokens));
            differences.tolerate("--max-tokens", &before, &after);
        }
        differences.tolerate("conditions", &stored.conditions(), &now.conditions());
        if stored.division != now.division {
            let [before, after] =
                ["divided for the earlier memory", "divided anew"].map(Value::from);
            differences.tolerate("the work of a step", &before, &after);
        }
        if stored.had_padded_passes && self.training.even_need().is_none() {
            // Sums are rounded in another order, and dropout falls on other elements.
            differences.tolerate("the rows of a pass", &json!("padded"), &json!("packed"));
        }
        Ok(differences)
    }

    /// The same rows are the same data, however they were read and split. Where they differ, the
    /// settings that may have caused it are named too.
    fn compare_data(&self, stored: &Description, now: &Description, differences: &mut Differences) {
        if stored.fingerprint == now.fingerprint {
            return;
        }
        let mut former = now.fingerprint.clone();
        for (name, set) in
            [("training", Some(&self.training)), ("validation", self.validation.as_ref())]
        {
            let chats = set.and_then(|set| set.rows.language()?.chats());
            if let Some(checksum) = chats.and_then(|chats| chats.store.summary.former_checksum) {
                former[name]["checksum"] = checksum.into();
            }
        }
        if stored.fingerprint == former {
            let [before, after] =
                ["as version 1 rendered them", "as at inference"].map(Value::from);
            return differences.tolerate("the chats' text", &before, &after);
        }
        differences.refuse("settings", &data_settings(stored), &data_settings(now));
        differences.refuse("data fingerprint", &stored.fingerprint, &now.fingerprint);
    }

    /// Gives `now` the stored spelling of each setting that comes to the same.
    fn respell(&self, now: &mut Description, stored: &Description) -> Result<()> {
        let (shaping, before) = (&mut now.settings.shaping, &stored.settings.shaping);
        let warms_alike =
            |&run: &usize| shaping.warmup().steps_in(run) == before.warmup().steps_in(run);
        if [stored.steps, now.steps].iter().any(warms_alike) {
            shaping.warmup = before.warmup;
        }
        let config = &now.start["config"];
        if !config.is_null()
            && dropout_rates(config, shaping.dropout) == dropout_rates(config, before.dropout)
        {
            shaping.dropout = before.dropout;
        }
        if self.training.unit() == Unit::Tokens {
            shaping.no_augment = before.no_augment;
        }
        if let Some(targets) = now.start.pointer_mut(LORA_TARGETS)
            && let Some(stored) = stored.start.pointer(LORA_TARGETS)
            && self.layers_named_by(targets)? == self.layers_named_by(stored)?
        {
            *targets = stored.clone();
        }
        Ok(())
    }

    /// The frozen layers whose paths end in one of LoRA's `targets`.
    fn layers_named_by(&self, targets: &Value) -> Result<BTreeSet<String>> {
        let targets = targets.as_array().into_iter().flatten().filter_map(Value::as_str);
        let endings = Vec::from_iter(targets.map(|target| format!(".{target}.weight")));
        let parameters = self.model.named_parameters()?.into_iter();
        let frozen = parameters.filter(|(_, parameter)| !parameter.is_trainable());
        let paths = frozen.map(|(path, _)| format!(".{path}"));
        Ok(paths.filter(|path| endings.iter().any(|end| path.ends_with(end))).collect())
    }
}

/// The rates that a model of `config` has, when `all` overrides them.
fn dropout_rates(config: &Value, all: Option<f64>) -> Vec<f64> {
    let rates = config.as_object().into_iter().flatten().filter(|(key, _)| key.contains("drop"));
    rates.filter_map(|(_, rate)| rate.as_f64()).map(|own| all.unwrap_or(own)).collect()
}

fn data_settings(run: &Description) -> Value {
    let TrainSettings { reading, val_data, val_fraction, .. } = &run.settings;
    let mut settings = json!(reading);
    // A resume always takes the run's own.
    settings["date"] = Value::Null;
    settings["val_fraction"] = match val_fraction {
        Some(fraction) => json!(fraction),
        None if val_data.is_some() || run.lacks_val_data => json!("none"),
        None => json!("default"),
    };
    settings
}
