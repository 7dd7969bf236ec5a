//! What a training run is asked to do.
//!
//! One type stands behind the command's flags, a config file's keys, the description that a run stores,
//! the check of a resume and the ranks' agreement. A field's name is its flag's, and its comment is
//! the flag's help. What is `None`, `false` or empty is left to the default, or to the run that is resumed.

mod answering;
mod device;
mod guidance;
mod overlay;
mod stepping;
mod values;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use clap::Args;
use rushlight::Result;
use rushlight::optim::Schedule;
use serde::{Deserialize, Serialize};

pub use self::answering::{Grader, GraderFunction, Grading, Sampling};
pub use self::device::{Bits, Computing, Fitting, Precision};
pub use self::guidance::Guidance;
pub(crate) use self::overlay::{fill, is_unsaid};
pub(crate) use self::stepping::Stepping;
pub use self::values::{Decay, Select, Warmup};
use crate::Reading;
use crate::errors::{invalid, require_positive};
use crate::parse::{fraction, non_negative, positive};

/// The settings of [`train`](crate::train). Start from [`TrainSettings::new`].
#[derive(Args, Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
#[non_exhaustive]
pub struct TrainSettings {
    /// A text file, a table (CSV, TSV, JSON, JSON Lines, Parquet, .xlsx, CoNLL), a folder of those or of images, or hf:OWNER/NAME on the hub; several mix.
    #[arg(long, value_name = "PATH", num_args = 1..)]
    #[serde(deserialize_with = "values::one_or_more")]
    pub data: Vec<PathBuf>,
    /// The run's folder, which gets model/, checkpoints/, metrics.jsonl, summary.json and report.html.
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,
    /// Evaluate on this share of the data; 0 trains on everything [default: 0.05, up to 65,536 tokens of text or 1,000 rows]
    #[arg(long, value_name = "X", value_parser = fraction, conflicts_with = "val_data")]
    pub val_fraction: Option<f64>,
    /// Evaluate on this file, folder or data set.
    #[arg(long, value_name = "PATH")]
    pub val_data: Option<PathBuf>,
    /// Continue the run in --out, with its own value for each flag that is left out, or start it afresh if it has no checkpoint yet.
    #[arg(long)]
    pub resume: bool,
    /// Print where the time goes, and write a trace for Perfetto: of up to 25 steps, or else of the 6th to the 25th.
    #[arg(long, value_name = "TRACE.json")]
    pub profile: Option<PathBuf>,
    /// How long it runs, and in what batches.
    #[command(flatten)]
    #[serde(flatten)]
    pub conditions: Conditions,
    /// What decides its result.
    #[command(flatten)]
    #[serde(flatten)]
    pub shaping: Shaping,
    /// What it keeps close to, or learns from.
    #[command(flatten)]
    #[serde(flatten)]
    pub guidance: Guidance,
    /// When it evaluates, and what it saves.
    #[command(flatten)]
    #[serde(flatten)]
    pub habits: Habits,
    /// What scores its answers to the validation prompts. The grade then selects the best weights, and is GRPO's reward.
    #[command(flatten)]
    #[serde(flatten)]
    pub grading: Grading,
    /// How it writes those answers, and the few that the report shows.
    #[command(flatten)]
    #[serde(flatten)]
    pub sampling: Sampling,
    /// How its data is read.
    #[command(flatten)]
    #[serde(flatten)]
    pub reading: Reading,
    /// How it saves memory.
    #[command(flatten)]
    #[serde(flatten)]
    pub fitting: Fitting,
    /// Its type and its limit on the device.
    #[command(flatten)]
    #[serde(flatten)]
    pub computing: Computing,
    /// Set this from another thread or a signal handler to make the run finish its step, save a
    /// checkpoint and return.
    #[arg(skip)]
    #[serde(skip)]
    pub interrupt: Arc<AtomicBool>,
}

/// The settings that may change at a resume, at the price of other bits.
#[derive(Args, Clone, Debug, Default, Deserialize, Serialize)]
#[command(next_help_heading = "Length and batches")]
#[serde(default)]
#[non_exhaustive]
pub struct Conditions {
    /// Train for this many optimizer steps.
    #[arg(long, value_name = "N", value_parser = positive, conflicts_with = "epochs")]
    pub steps: Option<usize>,
    /// Train for this many passes over the data [default: 1, or 3 to 20 for a model with labels]
    #[arg(long, value_name = "N", value_parser = positive)]
    pub epochs: Option<usize>,
    /// Rows in a batch, which for grpo are prompts, over all ranks; no pass is larger than a batch [default: 32, or 8 for a language model]
    #[arg(long, value_name = "N", value_parser = positive)]
    pub batch: Option<usize>,
    /// Batches in one step [default: 1]
    #[arg(long, value_name = "N", value_parser = positive)]
    pub accumulate: Option<usize>,
}

/// The settings that decide a run's result, so that a resume with others is refused.
#[derive(Args, Clone, Debug, Default, Deserialize, Serialize)]
#[command(next_help_heading = "Learning")]
#[serde(default)]
#[non_exhaustive]
pub struct Shaping {
    /// The most tokens in a row; a longer chat is cut only if this is given [default: the model's context, or 256 of plain text]
    #[arg(long, value_name = "N", value_parser = positive)]
    pub seq: Option<usize>,
    /// The peak learning rate [default: 1e-4; 2e-4 with --lora; 6e-4 from scratch; 1e-6 for dpo, kto and grpo, or 1e-5 with --lora; for other tasks than text, by the task and the model]
    #[arg(long, value_name = "X", value_parser = non_negative)]
    pub lr: Option<f64>,
    /// How the learning rate falls [default: cosine]
    #[arg(long, value_enum)]
    pub schedule: Option<Decay>,
    /// Steps over which the learning rate rises, or a share of the run such as 0.1 [default: 0.05]
    #[arg(long, value_name = "N|SHARE")]
    pub warmup: Option<Warmup>,
    /// AdamW's decay of matrices [default: 0.01]
    #[arg(long, value_name = "X", value_parser = non_negative)]
    pub weight_decay: Option<f64>,
    /// The bound on the gradient's norm; 0 is off [default: 1]
    #[arg(long, value_name = "X", value_parser = non_negative)]
    pub clip: Option<f64>,
    /// Override every dropout rate in the model's config [default: 0 for dpo and kto]
    #[arg(long, value_name = "P", value_parser = fraction)]
    pub dropout: Option<f64>,
    /// The answers that grpo writes to each prompt, and compares [default: 8]
    #[arg(long, value_name = "N", value_parser = positive)]
    pub generations: Option<usize>,
    /// Seeds the data's order, dropout, crops, fresh weights, answers and the sample [default: 0]
    #[arg(long, value_name = "N")]
    pub seed: Option<u64>,
    /// Take the rows in the data's order.
    #[arg(long)]
    pub no_shuffle: bool,
    /// Train on images as they are, without random crops and flips.
    #[arg(long)]
    pub no_augment: bool,
    /// Start from random weights; needs only the model's config and tokenizer.
    #[arg(long)]
    pub from_scratch: bool,
}

impl Shaping {
    /// The same with the defaults that depend on nothing else, so that a stored run outlasts a change of them.
    pub(crate) fn with_defaults(&self) -> Self {
        Self {
            schedule: Some(self.decay()),
            warmup: Some(self.warmup()),
            weight_decay: Some(self.weight_decay()),
            clip: Some(self.clip()),
            seed: Some(self.seed()),
            ..self.clone()
        }
    }

    fn decay(&self) -> Decay {
        self.schedule.unwrap_or(Decay::Cosine)
    }

    pub(crate) fn warmup(&self) -> Warmup {
        self.warmup.unwrap_or(Warmup::Share(0.05))
    }

    pub(crate) fn weight_decay(&self) -> f64 {
        self.weight_decay.unwrap_or(0.01)
    }

    pub(crate) fn clip(&self) -> f64 {
        self.clip.unwrap_or(1.0)
    }

    /// The seed that is given, or the default.
    pub fn seed(&self) -> u64 {
        self.seed.unwrap_or(0)
    }

    pub(crate) fn rates(&self, lr: f64, steps: usize) -> Schedule {
        let schedule = match self.decay() {
            Decay::Cosine => Schedule::cosine(lr, steps),
            Decay::Linear => Schedule::linear(lr, steps),
            Decay::Constant => Schedule::constant(lr),
        };
        schedule.warmup(self.warmup().steps_in(steps))
    }
}

/// The settings that change no step, and may change freely at a resume.
#[derive(Args, Clone, Debug, Default, Deserialize, Serialize)]
#[command(next_help_heading = "Evaluating and saving")]
#[serde(default)]
#[non_exhaustive]
pub struct Habits {
    /// Steps between evaluations [default: up to 20 in a run, within about a tenth of its time, and one after each epoch]
    #[arg(long, value_name = "N", value_parser = positive)]
    pub eval_every: Option<usize>,
    /// Which weights model/ and adapter/ hold [default: best]
    #[arg(long, value_enum)]
    pub select: Option<Select>,
    /// Stop after this many evaluations without a gain.
    #[arg(long, value_name = "N", value_parser = positive)]
    pub patience: Option<usize>,
    /// Steps between checkpoints; 0 saves one only at the end or on a signal [default: every ten minutes]
    #[arg(long, value_name = "N")]
    pub save_every: Option<usize>,
    /// How many checkpoints stay [default: 2]
    #[arg(long, value_name = "N", value_parser = positive)]
    pub keep: Option<usize>,
    /// Pass over a step whose loss or gradient is not finite, instead of stopping.
    #[arg(long)]
    pub skip_bad_steps: bool,
    /// With --lora, write only adapter/, and no model/ with the adapter merged in.
    #[arg(long)]
    pub no_merge: bool,
    /// With --resume, write model/ although the run began with --no-merge.
    #[arg(long, conflicts_with = "no_merge")]
    pub merge: bool,
    /// With several ranks, keep only a share of the optimizer's state on each (ZeRO stage 1).
    #[arg(long, help_heading = "Saving memory")]
    pub shard_optimizer: bool,
    /// With several ranks, keep only a share of the weights, their gradients and that state on each (FSDP).
    #[arg(long, help_heading = "Saving memory")]
    pub shard_weights: bool,
}

/// What each rank of a run holds only a share of.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Sharded {
    Nothing,
    Optimizer,
    /// With their gradients and their optimizer's state.
    Weights,
}

impl Habits {
    pub(crate) fn with_defaults(&self) -> Self {
        Self { select: Some(self.select()), keep: Some(self.keep()), ..self.clone() }
    }

    pub(crate) fn sharded(&self, ranks: usize) -> Sharded {
        match ranks {
            2.. if self.shard_weights => Sharded::Weights,
            2.. if self.shard_optimizer => Sharded::Optimizer,
            _ => Sharded::Nothing,
        }
    }

    pub(crate) fn select(&self) -> Select {
        self.select.unwrap_or(Select::Best)
    }

    pub(crate) fn keep(&self) -> usize {
        self.keep.unwrap_or(2)
    }
}

impl TrainSettings {
    /// The default settings for training on `data` into the folder `out`.
    pub fn new(data: impl Into<PathBuf>, out: impl Into<PathBuf>) -> Self {
        Self { data: vec![data.into()], out: Some(out.into()), ..Self::default() }
    }

    /// The sources as one name for messages.
    pub(crate) fn data(&self) -> Result<PathBuf> {
        if self.data.is_empty() {
            return Err(invalid("there is no run to resume, so --data is needed"));
        }
        Ok(crate::data::shown(&self.data))
    }

    pub(crate) fn out(&self) -> Result<&Path> {
        self.out.as_deref().ok_or_else(|| invalid("a run needs a folder as its --out"))
    }

    /// Refuses what so many `ranks` could not do with their weights sharded.
    pub(crate) fn check_sharding(&self, ranks: usize) -> Result<()> {
        if self.habits.sharded(ranks) == Sharded::Weights && self.grading.is_on() {
            return Err(invalid(
                "with --shard-weights the model cannot write answers, which a grader and --task grpo need; leave out the grader and use `eval` on the result, or start a run without --shard-weights",
            ));
        }
        Ok(())
    }

    /// Refuses what the flags' parsers would, for settings that came another way.
    pub(crate) fn check(&self) -> Result<()> {
        let Self { conditions, shaping, habits, fitting, .. } = self;
        let counts = [
            ("steps", conditions.steps),
            ("epochs", conditions.epochs),
            ("accumulate", conditions.accumulate),
            ("keep", habits.keep),
            ("eval_every", habits.eval_every),
            ("patience", habits.patience),
            ("lora", fitting.lora),
        ];
        require_positive(&counts.map(|(name, count)| (name, count.unwrap_or(1))))?;
        self.grading.check()?;
        let share = if let Warmup::Share(share) = shaping.warmup() { Some(share) } else { None };
        for (name, value, limit) in [
            ("lr", shaping.lr, f64::INFINITY),
            ("weight_decay", shaping.weight_decay, f64::INFINITY),
            ("clip", shaping.clip, f64::INFINITY),
            ("warmup", share, 1.0),
            ("dropout", shaping.dropout, 1.0),
            ("val_fraction", self.val_fraction, 1.0),
            ("lora_alpha", fitting.lora_alpha, f64::INFINITY),
            ("lora_dropout", fitting.lora_dropout, 1.0),
            ("memory", self.computing.memory, f64::INFINITY),
        ] {
            if let Some(value) = value.filter(|value| !(0.0..limit).contains(value)) {
                return Err(invalid(format_args!(
                    "{name} is {value}, but must be at least 0 and below {limit}"
                )));
            }
        }
        if conditions.steps.is_some() && conditions.epochs.is_some() {
            return Err(invalid("give steps or epochs, not both"));
        }
        if self.val_data.is_some() && self.val_fraction.is_some() {
            return Err(invalid("give val_data or val_fraction, not both"));
        }
        if shaping.from_scratch && fitting.lora.is_some() {
            return Err(invalid("LoRA adapts trained weights, so it cannot start from scratch"));
        }
        Ok(())
    }
}
