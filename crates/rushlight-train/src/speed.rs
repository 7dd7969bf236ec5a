//! Measures a run's steady speed.

use std::time::{Duration, Instant};

use rushlight::profile::{Section, Timer};
use rushlight::{Device, Result, Stream};

const SECTION: &str = "step";

/// The pace of a run's steps. Evaluation is left out, and so are the first steps, which compile,
/// once there are later ones.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Speed {
    /// The mean time of a step.
    pub step_time: Duration,
    /// The mean time of a step by the device's own clock, if it has timestamps. What
    /// [`step_time`](Self::step_time) has on top, the device spent waiting between steps.
    pub device_time: Option<Duration>,
    /// For GRPO, the mean time in which a step wrote its answers. It is part of the step's.
    pub writing_time: Option<Duration>,
    /// The data's tokens, or images, that are trained on each second. For GRPO, its answers' tokens.
    pub items_per_second: f64,
    /// The share of what was computed that only filled a pass up to its size.
    pub filler: f64,
    /// The most memory that the device has held.
    pub peak_bytes: u64,
}

/// The tokens, or images, that are computed.
#[derive(Clone, Copy, Default)]
pub(crate) struct Work {
    pub all: usize,
    /// Those that are not filler.
    pub real: usize,
}

pub(crate) struct Stopwatch {
    start: Instant,
    device: Device,
    timer: Timer,
    steps: usize,
    work: Work,
    writing: Duration,
}

impl Stopwatch {
    pub fn start(device: &Device) -> Self {
        let (device, timer) = (device.clone(), Timer::new(&Stream::main(device)));
        Self {
            start: Instant::now(),
            device,
            timer,
            steps: 0,
            work: Work::default(),
            writing: Duration::ZERO,
        }
    }

    /// Has the device time what `submit` gives it, without waiting for that.
    pub fn time<T>(&mut self, step: usize, submit: impl FnOnce() -> Result<T>) -> Result<T> {
        self.timer.start(SECTION, step as u64)?;
        let submitted = submit()?;
        self.timer.stop()?;
        Ok(submitted)
    }

    /// The mean of the times that have arrived.
    pub fn device_time(&mut self) -> Option<Duration> {
        self.timer.section(SECTION).and_then(Section::mean)
    }

    /// Counts a step that has ended, with any time that it spent `writing` answers.
    pub fn lap(&mut self, work: Work, writing: Option<Duration>) -> Speed {
        self.steps += 1;
        self.work.all += work.all;
        self.work.real += work.real;
        self.writing += writing.unwrap_or_default();
        let (elapsed, device_time) = (self.start.elapsed(), self.device_time());
        Speed {
            step_time: elapsed.div_f64(self.steps as f64),
            // The device's clock sees only the training.
            device_time: if writing.is_none() { device_time } else { None },
            writing_time: writing.map(|_| self.writing.div_f64(self.steps as f64)),
            items_per_second: self.work.real as f64 / elapsed.as_secs_f64(),
            filler: 1.0 - self.work.real as f64 / self.work.all.max(1) as f64,
            peak_bytes: self.device.stats().peak_bytes(),
        }
    }

    /// Leaves out a time in which no step ran.
    pub fn exclude(&mut self, pause: Duration) {
        self.start += pause;
    }
}
