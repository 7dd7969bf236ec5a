//! The flags of `rushlight train`: the trainer's settings, and what only the command needs.

use std::path::PathBuf;

use clap::builder::Resettable::Reset;
use clap::error::{ContextKind, ContextValue};
use clap::{Arg, ArgGroup, Args};
use rushlight::comm::Communicator;
use rushlight::{Device, Result};
use rushlight_train::{StoredRun, TrainSettings};

use crate::flags::invalid;
use crate::ranks::RankFlags;

/// The flags from which LoRA may get its rank.
const HAS_RANK: &str = "has_rank";
/// The flags from which a grader may get its command.
const HAS_COMMAND: &str = "has_command";

fn needs_rank(flag: Arg) -> Arg {
    flag.requires(Reset).requires(HAS_RANK)
}

/// Clap would only list `--lora` as missing.
pub fn explain_missing_rank(mut error: clap::Error) -> clap::Error {
    if let Some(ContextValue::Strings(missing)) = error.get(ContextKind::InvalidArg)
        && missing.iter().any(|flags| flags.contains("--lora "))
    {
        let tip = "--bits, --no-merge and the --lora-* flags are for training an adapter on pretrained \
                   weights; add --lora 16, or leave them out";
        error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![tip.into()]));
    }
    error
}

#[derive(Args)]
#[command(
    allow_negative_numbers = true,
    group(ArgGroup::new(HAS_RANK).args(["lora", "resume"]).multiple(true)),
    group(ArgGroup::new(HAS_COMMAND).args(["grader_command", "resume"]).multiple(true)),
    mut_arg("grader_timeout", |flag| flag.requires(Reset).requires(HAS_COMMAND)),
    mut_arg("data", |flag| flag.required_unless_present("resume")),
    mut_arg("out", |flag| flag.required_unless_present("dry_run")),
    mut_arg("from_scratch", |flag| flag.conflicts_with("lora")),
    mut_arg("lora_alpha", needs_rank),
    mut_arg("lora_dropout", needs_rank),
    mut_arg("lora_targets", needs_rank),
    mut_arg("bits", needs_rank),
    mut_arg("no_merge", needs_rank)
)]
pub struct Flags {
    /// A Hugging Face folder, a hub id such as distilbert/distilgpt2, or a run's folder or checkpoint
    #[arg(long, value_name = "MODEL", required_unless_present = "resume")]
    model: Option<PathBuf>,
    /// Check the data, show its first rows as the model will see them, and train nothing
    #[arg(long)]
    pub dry_run: bool,
    /// Read flags from a TOML file, such as `lr = 3e-4`; the command line overrides it
    #[arg(long, value_name = "RUN.toml")]
    config: Option<PathBuf>,
    /// The prompt of the sample that is printed at the end [default: "The", or a chat of the data]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub sample: Option<String>,
    /// Print no sample
    #[arg(long, conflicts_with = "sample")]
    pub no_sample: bool,
    #[command(flatten)]
    pub given: TrainSettings,
    #[command(flatten)]
    pub ranks: RankFlags,
}

impl Flags {
    /// The model and the settings for a run on `device`, with what `--resume` leaves to the stored
    /// run. A rank that is a process of its own learns that from rank 0, through `comm`.
    pub fn resolve(
        &self,
        device: Option<&Device>,
        comm: Option<&Communicator>,
    ) -> Result<(PathBuf, TrainSettings)> {
        let (mut model, mut settings) = (self.model.clone(), self.given.clone());
        if let Some(stored) = StoredRun::to_resume(&settings, comm)? {
            if model.is_none() {
                model = Some(stored.model()?.to_owned());
            }
            stored.fill_in(&mut settings, device)?;
        }
        if let Some(model) = model
            && !settings.data.is_empty()
        {
            return Ok((model, settings));
        }
        Err(invalid(format!(
            "--out {} holds no run to resume; give --model and --data to start one",
            settings.out.unwrap_or_default().display()
        )))
    }
}
