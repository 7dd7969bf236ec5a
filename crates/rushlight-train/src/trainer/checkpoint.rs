//! What a checkpoint records of its run, so that it continues no other.

use std::path::Path;

use rushlight::Result;
use rushlight::checkpoint::Checkpoints;
use serde_json::json;

use super::Job;
use crate::Validation;
use crate::windows::Windows;

impl Job<'_> {
    /// The run's checkpoints. How often it evaluates and saves, and whether a bad step stops it, do
    /// not change the weights, so those settings are left out and may differ after a resume.
    pub(super) fn checkpoints(&self, folder: &Path) -> Result<Checkpoints> {
        let (settings, model) = (self.settings, &self.model);
        let val_fraction = match settings.validation {
            Validation::Auto => json!("default"),
            Validation::Fraction(fraction) => json!(fraction),
            Validation::Data(_) => json!("none"),
        };
        Ok(Checkpoints::new(folder, model.device())?
            .keep(settings.keep)
            .settings(json!({
                "model": {"config": model.config().describe(), "weights_checksum": model.loaded_checksum()},
                "from_scratch": settings.from_scratch,
                "batch": settings.batch,
                "accumulate": settings.accumulate,
                "seq": self.shape.seq,
                "lr": settings.peak_lr(),
                "schedule": settings.decay,
                // As given, because the default follows the number of steps, which may change.
                "warmup": settings.warmup.map_or(json!("default"), |steps| json!(steps)),
                "weight_decay": settings.weight_decay,
                "clip": settings.clip,
                "dropout": settings.dropout.map_or(json!("default"), |rate| json!(rate)),
                "seed": settings.seed,
                "shuffle": settings.shuffle,
                "val_fraction": val_fraction,
            }))
            .fingerprint(json!({
                "training": self.windows.fingerprint(),
                "validation": self.validation.as_ref().map(Windows::fingerprint),
            }))
            .conditions(json!({"steps": self.steps, "dtype": self.dtype.to_string()})))
    }
}
