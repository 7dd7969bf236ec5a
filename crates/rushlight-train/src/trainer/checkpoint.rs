//! What a checkpoint records of its run, so that it continues no other.

use std::path::Path;

use rushlight::Result;
use rushlight::checkpoint::Checkpoints;
use serde_json::{Value, json};

use super::Job;
use crate::Validation;

impl Job<'_> {
    /// The run's checkpoints. How often it evaluates and saves, and whether a bad step stops it, do
    /// not change the weights, so those settings are left out and may differ after a resume.
    pub(super) fn checkpoints(&self, folder: &Path) -> Result<Checkpoints> {
        let mut conditions =
            json!({"steps": self.steps, "dtype": self.precision(), "batch": self.recipe.batch});
        if self.ranks.size() > 1 {
            conditions["ranks"] = self.ranks.size().into();
        }
        Ok(Checkpoints::new(folder, self.model.device())?
            .keep(self.settings.keep)
            .settings(self.shaping_settings())
            .fingerprint(self.fingerprint())
            .conditions(conditions))
    }

    /// All that ranks must have in common to take the same steps at the same moments.
    pub(super) fn describe(&self) -> Value {
        let settings = self.settings;
        json!({
            "version": env!("CARGO_PKG_VERSION"),
            "settings": self.shaping_settings(),
            "data": self.fingerprint(),
            "batch": self.recipe.batch,
            "steps": self.steps,
            "dtype": self.precision(),
            "eval_every": self.eval_every,
            "save_every": settings.save_every,
            "resume": settings.resume,
            "skip_bad_steps": settings.skip_bad_steps,
            "shard_optimizer": settings.shard_optimizer,
        })
    }

    fn shaping_settings(&self) -> Value {
        let (settings, model) = (self.settings, &self.model);
        let val_fraction = match settings.validation {
            Validation::Auto => json!("default"),
            Validation::Fraction(fraction) => json!(fraction),
            Validation::Data(_) => json!("none"),
        };
        json!({
            "model": model.describe(),
            "from_scratch": settings.from_scratch,
            // A run that ran out of memory goes on with a smaller batch.
            "batch times accumulate": self.recipe.rows,
            "seq": self.recipe.seq,
            "lr": self.recipe.lr,
            "schedule": settings.decay,
            // As given, because the default follows the number of steps, which may change.
            "warmup": settings.warmup.map_or(json!("default"), |steps| json!(steps)),
            "weight_decay": settings.weight_decay,
            "clip": settings.clip,
            "dropout": settings.dropout.map_or(json!("default"), |rate| json!(rate)),
            "seed": settings.seed,
            "shuffle": settings.shuffle,
            "val_fraction": val_fraction,
        })
    }

    fn fingerprint(&self) -> Value {
        json!({
            "training": self.training.fingerprint(),
            "validation": self.validation.as_ref().map(|examples| examples.fingerprint()),
        })
    }
}
