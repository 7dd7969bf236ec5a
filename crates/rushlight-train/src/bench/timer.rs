//! Measures what a timer on every step costs.

use std::time::Duration;

use rushlight::{Device, Result};
use rushlight_models::ModelConfig;
use rushlight_models::random::random;

use super::{BenchReport, BenchSettings, RandomJob, Workload};
use crate::speed::Stopwatch;

/// What [`bench_timer`] measured.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct TimerReport {
    /// The mean time of a step without a timer.
    pub without_timer: Duration,
    /// The same with the trainer's timer, started, stopped and read on every step.
    pub with_timer: Duration,
    /// That of the difference between the two.
    pub standard_error: Duration,
    /// The mean that the timer gave, if the device has timestamps.
    pub device_time: Option<Duration>,
}

/// Does what [`bench_train`](crate::bench_train) does, and then takes as many steps with a timer
/// and as many without, by turns.
pub fn bench_timer(
    config: &ModelConfig,
    settings: &BenchSettings,
    device: &Device,
) -> Result<(BenchReport, TimerReport)> {
    let job = RandomJob::new(config, settings, device)?;
    let mut workload = Workload::new(&job)?;
    let report = workload.measure(settings)?;
    let rounds = (settings.steps / workload.group).max(2);
    Ok((report, compare(&mut workload, rounds)?))
}

fn compare(workload: &mut Workload<'_>, rounds: usize) -> Result<TimerReport> {
    let mut stopwatch = Some(Stopwatch::start(workload.job.model.device()));
    let mut pairs = vec![[0.0; 2]; rounds];
    for (round, pair) in (0..).zip(&mut pairs) {
        // A GPU at its power limit swings its clock, and a regular order could swing along.
        let first = random(0, round).is_multiple_of(2);
        for is_timed in [first, !first] {
            workload.stopwatch = if is_timed { stopwatch.take() } else { None };
            pair[usize::from(is_timed)] = workload.timed(workload.group)?.0.as_secs_f64();
            stopwatch = stopwatch.or(workload.stopwatch.take());
        }
    }
    let count = rounds as f64;
    let [without, with] =
        [0, 1].map(|kind| pairs.iter().map(|pair| pair[kind]).sum::<f64>() / count);
    let squares: f64 = pairs.iter().map(|[a, b]| (b - a - (with - without)).powi(2)).sum();
    Ok(TimerReport {
        without_timer: Duration::from_secs_f64(without),
        with_timer: Duration::from_secs_f64(with),
        standard_error: Duration::from_secs_f64((squares / (count - 1.0) / count).sqrt()),
        device_time: stopwatch.and_then(|mut stopwatch| stopwatch.device_time()),
    })
}
