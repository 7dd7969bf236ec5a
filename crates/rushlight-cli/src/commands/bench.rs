//! `rushlight bench train`, `bench save` and `bench timer`.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use clap::Args;
use indicatif::{DecimalBytes, HumanCount};
use rushlight::{DType, Result};
use rushlight_models::{ModelConfig, ModelFiles};
use rushlight_train::parse::positive;
use rushlight_train::{
    BenchReport, BenchSettings, Fitting, SaveReport, bench_save, bench_timer, bench_train,
};
use serde_json::{Value, json};

use crate::flags::DeviceFlags;
use crate::output;

#[derive(Args)]
#[command(allow_negative_numbers = true)]
pub struct Flags {
    /// gpt2, smollm2-135m, resnet50, or a folder with config.json
    #[arg(long)]
    model: PathBuf,
    /// Rows in a step [default: 32 on a GPU, 4 on a CPU]
    #[arg(long, value_name = "N", value_parser = positive)]
    batch: Option<usize>,
    /// Tokens in a row [default: 1024 on a GPU, 256 on a CPU]
    #[arg(long, value_name = "N", value_parser = positive)]
    seq: Option<usize>,
    /// Untimed steps after the first
    #[arg(long, value_name = "N", default_value_t = BenchSettings::default().warmup)]
    warmup: usize,
    /// Timed steps
    #[arg(long, value_name = "N", value_parser = positive, default_value_t = BenchSettings::default().steps)]
    steps: usize,
    /// After the timed steps, profile as many again (at most 20) and write a trace for Perfetto
    #[arg(long, value_name = "TRACE.json")]
    profile: Option<PathBuf>,
    /// Print a JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    fitting: Fitting,
    #[command(flatten)]
    device: DeviceFlags,
}

#[derive(Args)]
pub struct SaveFlags {
    /// Where the checkpoints are written, in a temporary folder
    #[arg(long, value_name = "DIR", default_value = ".")]
    out: PathBuf,
    #[command(flatten)]
    steps: Flags,
}

impl Flags {
    fn config(&self) -> Result<ModelConfig> {
        match ModelConfig::preset(&self.model.to_string_lossy()) {
            Err(_) if self.model.exists() => ModelConfig::load(&ModelFiles::folder(&self.model)?),
            preset => preset,
        }
    }

    fn settings(&self, dtype: DType) -> BenchSettings {
        let mut settings = BenchSettings::default();
        settings.batch = self.batch;
        settings.seq = self.seq;
        settings.warmup = self.warmup;
        settings.steps = self.steps;
        settings.dtype = Some(dtype);
        settings.fp8 = self.device.computing.is_fp8();
        settings.lora = self.fitting.adapters();
        settings.four_bits = self.fitting.bits.is_some();
        settings.recompute = self.fitting.recomputes();
        settings.memory = self.device.computing.memory_bytes();
        settings.profile = self.profile.clone();
        settings
    }

    /// Prints a benchmark's own `figures`, with the keys that say what work it did.
    fn show_json(&self, report: &BenchReport, dtype: DType, mut figures: Value) -> Result<()> {
        figures["model"] = json!(self.model.to_string_lossy());
        figures["batch"] = json!(report.batch);
        figures["seq"] = json!(report.seq);
        figures["dtype"] = json!(self.device.computing.precision(dtype));
        output::result(figures)
    }

    /// Beside JSON, the tables go to standard error.
    fn show_profile(&self, report: &BenchReport) -> Result<()> {
        let Some(profile) = &report.profile else { return Ok(()) };
        let share =
            profile.kernel_time().div_duration_f64(report.step_time) / profile.steps() as f64;
        let text = format!(
            "{profile}\nThe kernels add up to {:.1}% of the unprofiled step.",
            100.0 * share
        );
        if !self.json {
            return output::result(text);
        }
        output::note(text);
        Ok(())
    }
}

pub fn run(flags: &Flags, started: Instant) -> Result<()> {
    let config = flags.config()?;
    let (device, dtype) = flags.device.open_to_train()?;
    let report = bench_train(&config, &flags.settings(dtype), &device)?;
    output::note(format_args!("memory: {}", report.plan));
    flags.show_profile(&report)?;

    let first_step_s = (report.first_step_ended - started).as_secs_f64();
    let step_ms = report.step_time.as_secs_f64() * 1e3;
    let (seq, unit) =
        report.seq.map_or((String::new(), "images"), |seq| (format!(" × {seq}"), "tokens"));
    let items_per_s =
        (report.batch * report.seq.unwrap_or(1)) as f64 / report.step_time.as_secs_f64();
    if !flags.json {
        return output::result(format_args!(
            "{} at {}{seq} in {}: {step_ms:.2} ms a step, {} {unit}/s, first step after {first_step_s:.1} s, peak memory {}",
            flags.model.display(),
            report.batch,
            flags.device.computing.precision(dtype),
            HumanCount(items_per_s as u64),
            DecimalBytes(report.peak_bytes),
        ));
    }
    let info = device.info();
    flags.show_json(
        &report,
        dtype,
        json!({
            "peer": concat!("rushlight ", env!("CARGO_PKG_VERSION")),
            "device": if info.id() == "cpu" { "cpu" } else { info.name() },
            "first_step_s": rounded(first_step_s, 2),
            "step_ms": rounded(step_ms, 3),
            "items_per_s": rounded(items_per_s, 1),
            "loss": rounded(report.loss.into(), 4),
            "peak_bytes": report.peak_bytes,
        }),
    )
}

pub fn save(SaveFlags { out, steps: flags }: &SaveFlags) -> Result<()> {
    let config = flags.config()?;
    let (device, dtype) = flags.device.open_to_train()?;
    let (report, saves) = bench_save(&config, &flags.settings(dtype), out, &device)?;
    flags.show_profile(&report)?;

    let ms = |time: Duration| rounded(time.as_secs_f64() * 1e3, 1);
    if !flags.json {
        output::result(format_args!("{} ms a step without saving", ms(report.step_time)))?;
        return saves.iter().try_for_each(|save| {
            output::result(format_args!(
                "a checkpoint took {} ms to write, and held up {} steps by {} ms in all ({} ms at its start)",
                ms(save.write_time),
                save.steps,
                ms(save.hold_up),
                ms(save.first_hold_up),
            ))
        });
    }
    let describe = |save: &SaveReport| {
        json!({
            "hold_up_ms": ms(save.hold_up),
            "first_hold_up_ms": ms(save.first_hold_up),
            "steps": save.steps,
            "write_ms": ms(save.write_time),
        })
    };
    flags.show_json(
        &report,
        dtype,
        json!({
            "device": device.info().name(),
            "step_ms": ms(report.step_time),
            "saves": saves.iter().map(describe).collect::<Vec<_>>(),
        }),
    )
}

pub fn timer(flags: &Flags) -> Result<()> {
    let config = flags.config()?;
    let (device, dtype) = flags.device.open_to_train()?;
    let (report, timer) = bench_timer(&config, &flags.settings(dtype), &device)?;
    flags.show_profile(&report)?;

    let ms = |time: Duration| rounded(time.as_secs_f64() * 1e3, 3);
    let (without, with) = (ms(timer.without_timer), ms(timer.with_timer));
    let percent = 100.0 * (timer.with_timer.div_duration_f64(timer.without_timer) - 1.0);
    let error = 100.0 * timer.standard_error.div_duration_f64(timer.without_timer);
    if !flags.json {
        let reading = timer.device_time.map_or("nothing".into(), |time| format!("{} ms", ms(time)));
        return output::result(format_args!(
            "{without} ms a step without a timer and {with} ms with one ({percent:+.2}% ± {error:.2}), which read {reading}"
        ));
    }
    flags.show_json(
        &report,
        dtype,
        json!({
            "device": device.info().name(),
            "step_ms": without,
            "step_with_timer_ms": with,
            "timer_cost_percent": rounded(percent, 3),
            "standard_error_percent": rounded(error, 3),
            "device_ms": timer.device_time.map(ms),
        }),
    )
}

fn rounded(value: f64, decimals: i32) -> f64 {
    let scale = 10f64.powi(decimals);
    (value * scale).round() / scale
}
