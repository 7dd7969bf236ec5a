//! `rushlight train`.

use std::time::{Duration, Instant};

use indicatif::{DecimalBytes, HumanCount};
use rushlight::{DType, Result};
use rushlight_models::GenerateSettings;
use rushlight_train::{Ended, Event, Summary, TrainSettings, Trained, Unit, train, train_among};

use super::dry_run;
use super::train_flags::Flags;
use crate::flags::open_model;
use crate::output::{self, clock};
use crate::progress;
use crate::signals::Signals;

/// Those of a step's figures that its line has room for.
const SHOWN_FIGURES: [&str; 3] = ["reward", "reward_accuracy", "margin"];

pub fn run(flags: &Flags, signals: &Signals, started: Instant) -> Result<()> {
    if flags.dry_run {
        return dry_run::run(flags);
    }
    let ranks = flags.ranks.open(signals)?;
    let resolved = flags.resolve(Some(ranks.device()), ranks.launched());
    let (model, mut settings) = resolved.inspect_err(|error| ranks.abort(error))?;
    let computing = &mut settings.computing;
    if computing.chosen_dtype().is_none() {
        computing.dtype = ranks.deciding_dtype().map(Into::into).or(computing.dtype);
    }
    // Only the flag is divided: what a resumed run has stored is one rank's share already.
    if let Some(gigabytes) = flags.given.computing.memory {
        computing.memory = Some(gigabytes / ranks.most_on_one_device() as f64);
    }
    let dtype = computing.dtype_on(ranks.device());
    ranks.announce(&computing.precision(dtype));
    let shows_progress = ranks.has_first();
    settings.interrupt = signals.interrupt();
    let (mut total_steps, mut resumed_at, mut unit) = (0, 0, Unit::Tokens);
    let mut scoring_since = None;
    let on_event = |event: Event<'_>| {
        if let Event::Scoring { done, total, .. } = event {
            if scoring_since.is_none() {
                scoring_since = Some(Instant::now());
                signals.defer_one();
                if shows_progress {
                    output::note(format_args!(
                        "scoring {} with the reference",
                        counted(total, "row")
                    ));
                }
            }
            if done == total
                && shows_progress
                && let Some(since) = scoring_since
            {
                let (rows, seconds) = (counted(total, "row"), since.elapsed().as_secs_f64());
                progress::clear();
                return output::note(format_args!("the reference scored {rows} in {seconds:.1} s"));
            }
        }
        if let Event::Started { steps, done, unit: counted, .. } = event {
            (total_steps, resumed_at, unit) = (steps, done, counted);
            // Until now there was nothing to lose, but for a reference's scores.
            if scoring_since.is_none() {
                signals.defer_one();
            }
        }
        if shows_progress {
            show(event, total_steps, unit);
        }
    };
    let files = open_model(&model).inspect_err(|error| ranks.abort(error))?;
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
            match step {
                0 if scoring_since.is_some() => output::note(
                    "stopped before the first step; the same command goes on with the reference's scores so far",
                ),
                0 => output::note("stopped before the first step, so there was nothing to save"),
                _ => output::note(format_args!(
                    "saved step {step} of {total_steps}; run the same command with --resume to continue"
                )),
            }
            return Ok(());
        }
    };
    output::result(summary(&trained, resumed_at, started.elapsed(), unit))?;
    let adapter = trained.folder.with_file_name("adapter");
    if settings.fitting.lora.is_some() && trained.folder != adapter {
        output::result(format_args!("Its adapter is in {}", adapter.display()))?;
    }
    if !flags.no_sample && !signals.ends_at_once() {
        // The run is complete and saved, so a sample that fails does not fail it.
        match sample(&trained, flags, &settings, dtype) {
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

fn show(event: Event<'_>, total_steps: usize, unit: Unit) {
    match event {
        Event::Started {
            parameters,
            trainable,
            classes,
            scored_noun,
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
            let labels = classes.map(|count| format!(" of {count} labels")).unwrap_or_default();
            let seq = seq.map(|seq| format!(" of up to {seq} tokens")).unwrap_or_default();
            let (steps, rows) = (counted(steps, "step"), counted(rows, "row"));
            output::note(format_args!(
                "training {share}{all} parameters on {training} {scored_noun}{labels} ({validation} more for validation): {steps} of {rows}{seq}"
            ));
            if done > 0 {
                output::note(format_args!("resuming after step {done}"));
            }
        }
        Event::Planned { plan, .. } => {
            progress::clear();
            output::note(format_args!("memory: {plan}"));
        }
        Event::Baseline { evaluation, .. } => {
            progress::clear();
            output::note(format_args!("before training: validation {evaluation}"));
        }
        Event::CaughtUp { step, evaluation, .. } => {
            progress::clear();
            output::note(format_args!("step {step}/{total_steps}  validation {evaluation}"));
        }
        Event::Step { metrics, evaluation, speed, .. } => {
            let (step, total) = (metrics.step, total_steps);
            let left =
                speed.step_time.saturating_mul((total - step).try_into().unwrap_or(u32::MAX));
            let on_device = speed.device_time.map(|time| format!("device {}  ", millis(time)));
            let figures = metrics.figures().filter(|(name, _)| SHOWN_FIGURES.contains(name));
            let figures =
                String::from_iter(figures.map(|(name, value)| format!("{name} {value:.4}  ")));
            let line = format!(
                "step {step}/{total}  loss {:.4}  {figures}{} {unit}/s  {}peak {}  {} left",
                metrics.loss,
                HumanCount(speed.items_per_second as u64),
                on_device.unwrap_or_default(),
                DecimalBytes(speed.peak_bytes),
                clock(left),
            );
            match evaluation {
                Some(evaluation) => output::note(format_args!("{line}  validation {evaluation}")),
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

fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", output::plural(count))
}

fn summary(trained: &Trained, resumed_at: usize, elapsed: Duration, unit: Unit) -> String {
    let Trained { last, speed, summary, folder, .. } = trained;
    let (steps, time) = (last.step, clock(elapsed));
    let mut text = summary.warning.as_ref().map(|it| format!("{it}\n")).unwrap_or_default();
    text += &match resumed_at {
        0 => format!("Trained {} in {time}", counted(steps, "step")),
        done if done < steps => format!("Trained steps {} to {steps} in {time}", done + 1),
        _ => format!("The run has already taken its {}", counted(steps, "step")),
    };
    text += &format!(": loss {:.4}", last.loss);
    if summary.skipped_steps > 0 {
        text += &format!("; skipped {} that were not finite", summary.skipped_steps);
    }
    if steps < summary.steps {
        text += &format!("; stopped before step {} since its --patience was spent", summary.steps);
    }
    text.extend(gains(summary));
    if let Some(speed) = speed {
        text += &format!(".\nSteady speed: {} {unit}/s", HumanCount(speed.items_per_second as u64));
        if speed.filler >= 0.005 {
            text += &format!(" (besides {:.0}% of filler)", 100.0 * speed.filler);
        }
        text += &format!(", {} a step", millis(speed.step_time));
        if let Some(time) = speed.device_time {
            text += &format!(" ({} on the device)", millis(time));
        }
        if let Some(time) = speed.writing_time {
            text += &format!(" ({} to write its answers)", millis(time));
        }
        text += &format!(", peak memory {}", DecimalBytes(speed.peak_bytes));
    }
    text + &format!(".\nThe model is in {}", folder.display())
}

/// The validation figures of the saved weights, beside those that the run began with.
fn gains(summary: &Summary) -> Option<String> {
    let gain = |(name, [before, after]): (&str, [Option<String>; 2])| {
        let before = before.map(|value| format!(" (from {value})")).unwrap_or_default();
        Some(format!("{name} {}{before}", after?))
    };
    let gains = Vec::from_iter(summary.gains().into_iter().filter_map(gain)).join(", ");
    (!gains.is_empty())
        .then(|| format!(".\nKept step {}: validation {gains}", summary.selected_step))
}

fn millis(time: Duration) -> String {
    format!("{:.1} ms", time.as_secs_f64() * 1e3)
}

fn sample(
    trained: &Trained,
    flags: &Flags,
    run: &TrainSettings,
    dtype: DType,
) -> Result<Option<String>> {
    let mut settings = run.sampling.over(GenerateSettings::default());
    settings.seed = run.shaping.seed();
    settings.dtype = Some(dtype);
    trained.sample(flags.sample.as_deref(), &settings)
}
