//! `rushlight train`.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use clap::{Args, ValueEnum};
use indicatif::{DecimalBytes, HumanCount};
use rushlight::{DType, Result};
use rushlight_models::GenerateSettings;
use rushlight_train::{
    Decay, Ended, Event, Length, Metrics, TrainSettings, Trained, Validation, train, train_among,
};

use super::dry_run;
use crate::data_flags::ReadingFlags;
use crate::flags::{MemoryFlags, ModelFlag, fraction, non_negative, positive};
use crate::output::{self, clock};
use crate::progress;
use crate::ranks::RankFlags;
use crate::signals::Signals;

#[derive(Args)]
#[command(allow_negative_numbers = true)]
pub struct Flags {
    #[command(flatten)]
    model: ModelFlag,
    /// A text file, a table (CSV, TSV, JSON, JSON Lines, Parquet, .xlsx), or a folder of those or of images
    #[arg(long, value_name = "PATH")]
    data: PathBuf,
    /// The run's folder, which gets model/, checkpoints/, metrics.jsonl and report.html
    #[arg(long, value_name = "DIR", required_unless_present = "dry_run")]
    out: Option<PathBuf>,
    /// Check the data, show its first rows as the model will see them, and train nothing
    #[arg(long)]
    dry_run: bool,
    /// Train for this many optimizer steps
    #[arg(long, value_name = "N", value_parser = positive, conflicts_with = "epochs")]
    steps: Option<usize>,
    /// Train for this many passes over the data [default: 1, or 3 to 20 for a classifier]
    #[arg(long, value_name = "N", value_parser = positive)]
    epochs: Option<usize>,
    /// Rows in one forward pass, over all ranks [default: 8, or 32 for a classifier]
    #[arg(long, value_name = "N", value_parser = positive)]
    batch: Option<usize>,
    /// Forward passes in one step [default: 1]
    #[arg(long, value_name = "N", value_parser = positive)]
    accumulate: Option<usize>,
    /// The most tokens in a row [default: 256 of plain text, else 1024, within the model's context]
    #[arg(long, value_name = "N", value_parser = positive)]
    seq: Option<usize>,
    /// The peak learning rate [default: 1e-4; 2e-4 with --lora; 6e-4 from scratch; for a classifier, by its size]
    #[arg(long, value_name = "X", value_parser = non_negative)]
    lr: Option<f64>,
    /// How the learning rate falls
    #[arg(long, value_enum, default_value_t = Schedule::Cosine)]
    schedule: Schedule,
    /// Steps over which the learning rate rises [default: 5% of the run]
    #[arg(long, value_name = "N")]
    warmup: Option<usize>,
    /// AdamW's decay of matrices [default: 0.01]
    #[arg(long, value_name = "X", value_parser = non_negative)]
    weight_decay: Option<f64>,
    /// The bound on the gradient's norm; 0 is off [default: 1]
    #[arg(long, value_name = "X", value_parser = non_negative)]
    clip: Option<f64>,
    /// Override every dropout rate in the model's config
    #[arg(long, value_name = "P", value_parser = fraction)]
    dropout: Option<f64>,
    /// Seeds the data's order, dropout, fresh weights and the sample
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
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
    /// Continue the run in --out, or start it afresh if it has no checkpoint yet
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
    sample: Option<String>,
    /// Print no sample
    #[arg(long, conflicts_with = "sample")]
    no_sample: bool,
    #[command(flatten)]
    reading: ReadingFlags,
    #[command(flatten)]
    memory: MemoryFlags,
    /// With several ranks, keep only a share of the optimizer's state on each (ZeRO stage 1)
    #[arg(long)]
    shard_optimizer: bool,
    #[command(flatten)]
    ranks: RankFlags,
}

#[derive(Clone, Copy, ValueEnum)]
enum Schedule {
    Cosine,
    Linear,
    Constant,
}

impl Flags {
    fn settings(&self) -> TrainSettings {
        let mut settings = TrainSettings::new(&self.data, self.out.clone().unwrap_or_default());
        settings.reading = self.reading.reading();
        settings.length = self.steps.map(Length::Steps).or(self.epochs.map(Length::Epochs));
        settings.batch = self.batch;
        settings.accumulate = self.accumulate.unwrap_or(settings.accumulate);
        settings.seq = self.seq;
        settings.lr = self.lr;
        settings.decay = match self.schedule {
            Schedule::Cosine => Decay::Cosine,
            Schedule::Linear => Decay::Linear,
            Schedule::Constant => Decay::Constant,
        };
        settings.warmup = self.warmup;
        settings.weight_decay = self.weight_decay.unwrap_or(settings.weight_decay);
        settings.clip = self.clip.unwrap_or(settings.clip);
        settings.dropout = self.dropout;
        settings.seed = self.seed;
        settings.shuffle = !self.no_shuffle;
        settings.from_scratch = self.from_scratch;
        let validation = self.val_data.clone().map(Validation::Data);
        settings.validation =
            validation.or(self.val_fraction.map(Validation::Fraction)).unwrap_or(Validation::Auto);
        settings.eval_every = self.eval_every;
        settings.skip_bad_steps = self.skip_bad_steps;
        settings.lora = self.memory.lora();
        settings.recompute = self.memory.recompute();
        settings.shard_optimizer = self.shard_optimizer;
        settings.save_every = self.save_every;
        settings.keep = self.keep.unwrap_or(settings.keep);
        settings.resume = self.resume;
        settings.profile = self.profile.clone();
        settings
    }
}

pub fn run(flags: &Flags, signals: &Signals, started: Instant) -> Result<()> {
    let mut settings = flags.settings();
    if flags.dry_run {
        return dry_run::run(&flags.model.open()?, &settings);
    }
    let ranks = flags.ranks.open(signals)?;
    let (dtype, shows_progress) = (ranks.dtype, ranks.has_first());
    (settings.dtype, settings.fp8) = (Some(dtype), flags.ranks.device.is_fp8());
    settings.interrupt = signals.interrupt();
    let (mut total_steps, mut resumed_at, mut unit) = (0, 0, "tokens");
    let on_event = |event: Event<'_>| {
        if let Event::Started { steps, done, seq, .. } = event {
            unit = if seq.is_some() { "tokens" } else { "images" };
            (total_steps, resumed_at) = (steps, done);
            // Until now there was nothing to lose.
            signals.defer_one();
        }
        if shows_progress {
            show(event, total_steps, unit);
        }
    };
    let files = flags.model.open().inspect_err(|error| ranks.abort(error))?;
    let ended = ranks.run(
        |device, comm| match comm {
            Some(comm) => train_among(comm, &files, &settings, on_event),
            None => train(&files, &settings, device, on_event).map(Some),
        },
        |comm| train_among(comm, &files, &settings, |_| {}).map(drop),
    )?;
    signals.stop_deferring();
    let Some(ended) = ended else { return Ok(()) };
    let trained = match ended {
        Ended::Finished(trained) => trained,
        Ended::Interrupted { step, .. } => {
            signals.join_interrupted_ranks();
            output::note(format_args!(
                "saved step {step} of {total_steps}; run the same command with --resume to continue"
            ));
            return Ok(());
        }
    };
    output::result(summary(&trained, resumed_at, started.elapsed(), unit))?;
    if settings.lora.is_some() {
        output::result(format_args!(
            "Its adapter is in {}",
            settings.out.join("adapter").display()
        ))?;
    }
    if !flags.no_sample && signals.status().is_none() {
        // The run is complete and saved, so a sample that fails does not fail it.
        match sample(&trained, flags, dtype) {
            Ok(Some(text)) => {
                trained.report_samples(&[&text]).unwrap_or_else(|error| log::warn!("{error}"));
                output::result(format_args!("\nSample:\n{text}"))?;
            }
            Ok(None) => {}
            Err(error) => log::warn!("no sample: {error}"),
        }
    }
    Ok(())
}

fn show(event: Event<'_>, total_steps: usize, unit: &str) {
    match event {
        Event::Started {
            parameters,
            trainable,
            classes,
            train_scored,
            validation_scored,
            steps,
            done,
            rows,
            seq,
            ..
        } => {
            progress::clear();
            let [all, trained, training, validation] =
                [parameters, trainable, train_scored, validation_scored]
                    .map(|count| HumanCount(count as u64));
            let share =
                if trainable < parameters { format!("{trained} of ") } else { String::new() };
            let unit =
                classes.map_or("tokens".into(), |count| format!("examples of {count} labels"));
            let seq = seq.map(|seq| format!(" of up to {seq} tokens")).unwrap_or_default();
            let (steps, rows) = (counted(steps, "step"), counted(rows, "row"));
            output::note(format_args!(
                "training {share}{all} parameters on {training} {unit} ({validation} more for validation): {steps} of {rows}{seq}"
            ));
            if done > 0 {
                output::note(format_args!("resuming after step {done}"));
            }
        }
        Event::Step { metrics, speed, .. } => {
            let (step, total) = (metrics.step, total_steps);
            let left =
                speed.step_time.saturating_mul((total - step).try_into().unwrap_or(u32::MAX));
            let on_device = speed.device_time.map(|time| format!("device {}  ", millis(time)));
            let line = format!(
                "step {step}/{total}  loss {:.4}  {} {unit}/s  {}peak {}  {} left",
                metrics.loss,
                HumanCount(speed.items_per_second as u64),
                on_device.unwrap_or_default(),
                DecimalBytes(speed.peak_bytes),
                clock(left),
            );
            match validation(metrics) {
                Some(validation) => output::note(format_args!("{line}  {validation}")),
                None => progress::show(step as u64, total as u64, line, step == 1 || step == total),
            }
        }
        Event::Profiled { profile, first, last, trace, .. } => {
            output::result(profile).unwrap_or_else(|error| log::warn!("{error}"));
            if let Some(trace) = trace {
                let trace = trace.display();
                output::note(format_args!("the trace of steps {first} to {last} is in {trace}"));
            }
        }
        Event::Saving { folder, .. } => {
            progress::show(1, 1, format_args!("saving {}", folder.display()), false)
        }
        other => progress::data(other),
    }
}

fn validation(metrics: &Metrics) -> Option<String> {
    let accuracy = metrics.val_accuracy.map(|share| format!(", accuracy {:.2}%", 100.0 * share));
    Some(format!("validation loss {:.4}{}", metrics.val_loss?, accuracy.unwrap_or_default()))
}

fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

fn summary(trained: &Trained, resumed_at: usize, elapsed: Duration, unit: &str) -> String {
    let Trained { last, speed, skipped_steps, folder, .. } = trained;
    let (steps, time) = (last.step, clock(elapsed));
    let mut text = match resumed_at {
        0 => format!("Trained {} in {time}", counted(steps, "step")),
        done if done < steps => format!("Trained steps {} to {steps} in {time}", done + 1),
        _ => format!("The run has already taken its {}", counted(steps, "step")),
    };
    text += &format!(": loss {:.4}", last.loss);
    if let Some(validation) = validation(last) {
        text += &format!(", {validation}");
    }
    if *skipped_steps > 0 {
        text += &format!("; skipped {skipped_steps} that were not finite");
    }
    if let Some(speed) = speed {
        let [all, scored] =
            [speed.items_per_second, speed.unpadded_items_per_second].map(|rate| rate as u64);
        text += &format!(".\nSteady speed: {} {unit}/s", HumanCount(all));
        if scored != all {
            text += &format!(" ({} without padding)", HumanCount(scored));
        }
        text += &format!(", {} a step", millis(speed.step_time));
        if let Some(time) = speed.device_time {
            text += &format!(" ({} on the device)", millis(time));
        }
        text += &format!(", peak memory {}", DecimalBytes(speed.peak_bytes));
    }
    text + &format!(".\nThe model is in {}", folder.display())
}

fn millis(time: Duration) -> String {
    format!("{:.1} ms", time.as_secs_f64() * 1e3)
}

fn sample(trained: &Trained, flags: &Flags, dtype: DType) -> Result<Option<String>> {
    let mut settings = GenerateSettings::default();
    settings.seed = flags.seed;
    settings.dtype = Some(dtype);
    trained.sample(flags.sample.as_deref(), &settings)
}
