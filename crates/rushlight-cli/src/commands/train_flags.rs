//! The flags of `rushlight train`, and the settings that they come to.

use std::path::PathBuf;

use clap::builder::Resettable::Reset;
use clap::{Arg, ArgGroup, Args, ValueEnum};
use rushlight::comm::Communicator;
use rushlight::{Device, Result};
use rushlight_train::{Decay, Length, StoredRun, TrainSettings, Validation};

use crate::data_flags::ReadingFlags;
use crate::flags::{MemoryFlags, fraction, invalid, non_negative, positive};
use crate::ranks::RankFlags;

/// The flags from which LoRA may get its rank.
const HAS_RANK: &str = "has_rank";

fn needs_rank(flag: Arg) -> Arg {
    flag.requires(Reset).requires(HAS_RANK)
}

#[derive(Args)]
#[command(
    allow_negative_numbers = true,
    group(ArgGroup::new(HAS_RANK).args(["lora", "resume"]).multiple(true)),
    mut_arg("lora_alpha", needs_rank),
    mut_arg("lora_dropout", needs_rank),
    mut_arg("lora_targets", needs_rank),
    mut_arg("bits", needs_rank)
)]
pub struct Flags {
    /// A Hugging Face folder, or a hub id such as distilbert/distilgpt2
    #[arg(long, value_name = "MODEL", required_unless_present = "resume")]
    model: Option<PathBuf>,
    /// A text file, a table (CSV, TSV, JSON, JSON Lines, Parquet, .xlsx), or a folder of those or of images
    #[arg(long, value_name = "PATH", required_unless_present = "resume")]
    data: Option<PathBuf>,
    /// The run's folder, which gets model/, checkpoints/, metrics.jsonl and report.html
    #[arg(long, value_name = "DIR", required_unless_present = "dry_run")]
    out: Option<PathBuf>,
    /// Check the data, show its first rows as the model will see them, and train nothing
    #[arg(long)]
    pub dry_run: bool,
    /// Train for this many optimizer steps
    #[arg(long, value_name = "N", value_parser = positive, conflicts_with = "epochs")]
    steps: Option<usize>,
    /// Train for this many passes over the data [default: 1, or 3 to 20 for a classifier]
    #[arg(long, value_name = "N", value_parser = positive)]
    epochs: Option<usize>,
    /// Rows in a batch, over all ranks; no pass is larger than a batch [default: 8, or 32 for a classifier]
    #[arg(long, value_name = "N", value_parser = positive)]
    batch: Option<usize>,
    /// Batches in one step [default: 1]
    #[arg(long, value_name = "N", value_parser = positive)]
    accumulate: Option<usize>,
    /// The most tokens in a row; a longer chat is cut only if this is given [default: the model's context, or 256 of plain text]
    #[arg(long, value_name = "N", value_parser = positive)]
    seq: Option<usize>,
    /// The peak learning rate [default: 1e-4; 2e-4 with --lora; 6e-4 from scratch; for a classifier, by its size]
    #[arg(long, value_name = "X", value_parser = non_negative)]
    lr: Option<f64>,
    /// How the learning rate falls [default: cosine]
    #[arg(long, value_enum)]
    schedule: Option<Schedule>,
    /// Steps over which the learning rate rises, or a share of the run such as 0.1 [default: 0.05]
    #[arg(long, value_name = "N|SHARE", value_parser = warmup)]
    warmup: Option<Warmup>,
    /// AdamW's decay of matrices [default: 0.01]
    #[arg(long, value_name = "X", value_parser = non_negative)]
    weight_decay: Option<f64>,
    /// The bound on the gradient's norm; 0 is off [default: 1]
    #[arg(long, value_name = "X", value_parser = non_negative)]
    clip: Option<f64>,
    /// Override every dropout rate in the model's config
    #[arg(long, value_name = "P", value_parser = fraction)]
    dropout: Option<f64>,
    /// Seeds the data's order, dropout, fresh weights and the sample [default: 0]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Take the rows in the data's order
    #[arg(long)]
    no_shuffle: bool,
    /// Start from random weights; needs only the model's config and tokenizer
    #[arg(long, conflicts_with = "lora")]
    from_scratch: bool,
    /// Evaluate on this share of the data; 0 trains on everything [default: 0.05, up to 65,536 tokens of text or 1,000 rows]
    #[arg(long, value_name = "X", value_parser = fraction, conflicts_with = "val_data")]
    val_fraction: Option<f64>,
    /// Evaluate on this file or folder
    #[arg(long, value_name = "PATH")]
    val_data: Option<PathBuf>,
    /// Steps between evaluations [default: an epoch, or with --steps the whole run]
    #[arg(long, value_name = "N", value_parser = positive)]
    eval_every: Option<usize>,
    /// Steps between checkpoints; 0 saves one only at the end or on a signal [default: every ten minutes]
    #[arg(long, value_name = "N")]
    save_every: Option<usize>,
    /// How many checkpoints stay [default: 2]
    #[arg(long, value_name = "N", value_parser = positive)]
    keep: Option<usize>,
    /// Continue the run in --out, with its own value for each flag that is left out, or start it afresh if it has no checkpoint yet
    #[arg(long)]
    resume: bool,
    /// Read flags from a TOML file, such as `lr = 3e-4`; the command line overrides it
    #[arg(long, value_name = "RUN.toml")]
    config: Option<PathBuf>,
    /// Pass over a step whose loss or gradient is not finite, instead of stopping
    #[arg(long)]
    skip_bad_steps: bool,
    /// Print where the time goes, and write a trace for Perfetto: of up to 25 steps, or else of the 6th to the 25th
    #[arg(long, value_name = "TRACE.json")]
    profile: Option<PathBuf>,
    /// The prompt of the sample that is printed at the end [default: "The", or a chat of the data]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub sample: Option<String>,
    /// Print no sample
    #[arg(long, conflicts_with = "sample")]
    pub no_sample: bool,
    #[command(flatten)]
    reading: ReadingFlags,
    #[command(flatten)]
    memory: MemoryFlags,
    /// With --lora, write only adapter/, and no model/ with the adapter merged in
    #[arg(long, requires = HAS_RANK)]
    no_merge: bool,
    /// With --resume, write model/ although the run began with --no-merge
    #[arg(long, conflicts_with = "no_merge")]
    merge: bool,
    /// With several ranks, keep only a share of the optimizer's state on each (ZeRO stage 1)
    #[arg(long)]
    shard_optimizer: bool,
    #[command(flatten)]
    pub ranks: RankFlags,
}

#[derive(Clone, Copy, ValueEnum)]
enum Schedule {
    Cosine,
    Linear,
    Constant,
}

#[derive(Clone, Copy)]
enum Warmup {
    Steps(usize),
    Share(f64),
}

fn warmup(text: &str) -> Result<Warmup, &'static str> {
    let share = |_| fraction(text).map(Warmup::Share);
    text.parse()
        .map(Warmup::Steps)
        .or_else(share)
        .map_err(|_| "expected a whole number of steps, or a share of the run below 1")
}

impl Flags {
    /// The model and the settings for a run on `device`, with what `--resume` leaves to the stored
    /// run. A rank that is a process of its own learns that from rank 0, through `comm`.
    pub fn resolve(
        &self,
        device: Option<&Device>,
        comm: Option<&Communicator>,
    ) -> Result<(PathBuf, TrainSettings)> {
        let (mut model, mut settings) = (self.model.clone(), self.settings());
        if let Some(stored) = StoredRun::to_resume(&settings, comm)? {
            if model.is_none() {
                model = Some(stored.model()?.to_owned());
            }
            stored.fill_in(&mut settings, device)?;
            self.set_plain_values(&mut settings);
        }
        let Some(model) = model.filter(|_| !settings.data.as_os_str().is_empty()) else {
            let out = settings.out.display();
            return Err(invalid(format!(
                "--out {out} holds no run to resume; give --model and --data to start one"
            )));
        };
        if settings.lora.is_none() && self.memory.adjusts_lora() {
            return Err(invalid(
                "--lora-alpha, --lora-dropout and --lora-targets need --lora, or a run with LoRA to resume".into(),
            ));
        }
        Ok((model, settings))
    }

    fn settings(&self) -> TrainSettings {
        let [data, out] = [&self.data, &self.out].map(|path| path.clone().unwrap_or_default());
        let mut settings = TrainSettings::new(data, out);
        settings.reading = self.reading.reading();
        settings.length = self.steps.map(Length::Steps).or(self.epochs.map(Length::Epochs));
        settings.batch = self.batch;
        settings.seq = self.seq;
        settings.lr = self.lr;
        settings.dropout = self.dropout;
        settings.shuffle = !self.no_shuffle;
        settings.from_scratch = self.from_scratch;
        let validation = self.val_data.clone().map(Validation::Data);
        settings.validation =
            validation.or(self.val_fraction.map(Validation::Fraction)).unwrap_or(Validation::Auto);
        settings.eval_every = self.eval_every;
        settings.skip_bad_steps = self.skip_bad_steps;
        settings.lora = self.memory.lora();
        settings.four_bits = self.memory.four_bits();
        settings.merge = (self.merge || self.no_merge).then_some(self.merge);
        settings.recompute = self.memory.recompute();
        settings.memory = self.ranks.device.memory();
        settings.shard_optimizer = self.shard_optimizer;
        settings.save_every = self.save_every;
        settings.resume = self.resume;
        settings.profile = self.profile.clone();
        self.set_plain_values(&mut settings);
        settings
    }

    /// Sets the flags whose settings cannot tell a default that was given from one that was not.
    fn set_plain_values(&self, settings: &mut TrainSettings) {
        settings.accumulate = self.accumulate.unwrap_or(settings.accumulate);
        settings.decay = match self.schedule {
            None => settings.decay,
            Some(Schedule::Cosine) => Decay::Cosine,
            Some(Schedule::Linear) => Decay::Linear,
            Some(Schedule::Constant) => Decay::Constant,
        };
        match self.warmup {
            None => {}
            Some(Warmup::Steps(steps)) => settings.warmup = Some(steps),
            Some(Warmup::Share(share)) => (settings.warmup, settings.warmup_share) = (None, share),
        }
        settings.weight_decay = self.weight_decay.unwrap_or(settings.weight_decay);
        settings.clip = self.clip.unwrap_or(settings.clip);
        settings.seed = self.seed.unwrap_or(settings.seed);
        settings.keep = self.keep.unwrap_or(settings.keep);
        if let Some(lora) = &mut settings.lora {
            self.memory.adjust(lora);
        }
        let device = &self.ranks.device;
        if device.has_dtype() {
            (settings.dtype, settings.fp8) = (device.dtype(), device.is_fp8());
        }
    }
}
