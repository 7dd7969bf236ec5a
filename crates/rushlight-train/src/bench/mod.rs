//! Times the trainer's step and its checkpoints, on random inputs.

mod random;
mod timer;

use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use rushlight::checkpoint::{Checkpoints, Value};
use rushlight::nn::Lora;
use rushlight::profile::{Profile, Profiler};
use rushlight::{DType, Device, Readback, Result};
use rushlight_models::ModelConfig;

use self::random::RandomJob;
pub use self::timer::{TimerReport, bench_timer};
use crate::errors::cannot;
use crate::feed::Feed;
use crate::speed::Stopwatch;
use crate::step::{Outcome, Stepper};
use crate::{MemoryPlan, trace_file};

const LR: f64 = 1e-4;
const WEIGHT_DECAY: f64 = 0.1;
const CLIP: f64 = 1.0;
/// Steps between reads on a GPU, so that the host may run ahead as it does in training.
const GPU_GROUP: usize = 5;
/// Slower steps are timed one by one, since the host's part is nothing beside them.
const SLOW_STEP: Duration = Duration::from_secs(30);
const TIMED_SAVES: usize = 3;
const MOST_PROFILED_STEPS: usize = 20;

/// The settings of [`bench_train`], [`bench_save`] and [`bench_timer`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct BenchSettings {
    /// Rows in a step. By default 32 on a GPU and 4 on a CPU.
    pub batch: Option<usize>,
    /// Tokens in a row. By default 1024 on a GPU and 256 on a CPU, within the model's context.
    pub seq: Option<usize>,
    /// Untimed steps after the first; at least one is taken, unless a step takes over 30 s. 5 by default.
    pub warmup: usize,
    /// Timed steps. 20 by default.
    pub steps: usize,
    /// The type to compute in. By default, the device's fastest.
    pub dtype: Option<DType>,
    /// Whether large products are in [fp8](rushlight::autocast_fp8), which goes with bf16.
    pub fp8: bool,
    /// Trains only these adapters.
    pub lora: Option<Lora>,
    /// Holds the frozen linear layers in NF4.
    pub four_bits: bool,
    /// Whether activations are computed again, unless that is left to the plan.
    pub recompute: Option<bool>,
    /// The most bytes that the process takes on the device.
    pub memory: Option<u64>,
    /// After the timed steps, profiles as many again (at most 20) and writes the trace here.
    pub profile: Option<PathBuf>,
}

impl Default for BenchSettings {
    fn default() -> Self {
        Self {
            batch: None,
            seq: None,
            warmup: 5,
            steps: 20,
            dtype: None,
            fp8: false,
            lora: None,
            four_bits: false,
            recompute: None,
            memory: None,
            profile: None,
        }
    }
}

/// What [`bench_train`] measured.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct BenchReport {
    /// Rows in a step.
    pub batch: usize,
    /// Tokens in a row. Images have none.
    pub seq: Option<usize>,
    /// The type computed in.
    pub dtype: DType,
    /// When the first step's loss reached the host.
    pub first_step_ended: Instant,
    /// The median time of a step.
    pub step_time: Duration,
    /// The last step's loss.
    pub loss: f32,
    /// The most memory that the device held.
    pub peak_bytes: u64,
    /// How the steps fitted the device.
    pub plan: MemoryPlan,
    /// The profile that [`BenchSettings::profile`] asked for.
    pub profile: Option<Profile>,
}

/// What [`bench_save`] measured of one checkpoint.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct SaveReport {
    /// How much later the steps until the checkpoint was whole ended than they would have without it.
    pub hold_up: Duration,
    /// The part of that which had arisen by the first read after the save began.
    pub first_hold_up: Duration,
    /// The steps that were taken until the checkpoint was whole.
    pub steps: usize,
    /// The time until the checkpoint was whole.
    pub write_time: Duration,
}

/// Times a model with random weights and no dropout. A step is the trainer's: forward, mean
/// cross-entropy, backward, clipping and AdamW, on fresh random tokens sent from the host, or
/// on images drawn on the device.
pub fn bench_train(
    config: &ModelConfig,
    settings: &BenchSettings,
    device: &Device,
) -> Result<BenchReport> {
    let job = RandomJob::new(config, settings, device)?;
    Workload::new(&job)?.measure(settings)
}

/// Does what [`bench_train`] does, and then saves a few checkpoints while the steps go on. They go
/// to a temporary folder inside `folder`.
pub fn bench_save(
    config: &ModelConfig,
    settings: &BenchSettings,
    folder: &Path,
    device: &Device,
) -> Result<(BenchReport, Vec<SaveReport>)> {
    let temporary = tempfile::Builder::new().prefix("rushlight-bench-").tempdir_in(folder);
    let temporary = temporary.map_err(|error| cannot("write to", folder, error))?;
    let mut checkpoints = Checkpoints::new(temporary.path(), device)?.keep(1);
    let job = RandomJob::new(config, settings, device)?;
    let mut workload = Workload::new(&job)?;
    let report = workload.measure(settings)?;
    let saves =
        (1..=TIMED_SAVES).map(|number| workload.save(&mut checkpoints, number, report.step_time));
    let saves = saves.collect::<Result<_>>()?;
    Ok((report, saves))
}

fn is_cpu(device: &Device) -> bool {
    device.info().kind() == "cpu"
}

struct Workload<'a> {
    job: &'a RandomJob,
    stepper: Stepper<'a>,
    /// Steps between reads.
    group: usize,
    feed: Feed,
    /// Times each step while it is there.
    stopwatch: Option<Stopwatch>,
}

impl<'a> Workload<'a> {
    fn new(job: &'a RandomJob) -> Result<Self> {
        let (device, planned) = (job.model.device(), &job.planned);
        let stepper = Stepper::alone(&job.model, job.stepping, planned.choice.optimizer)?
            .updates_apart(planned.packer.updates_apart());
        let group = if is_cpu(device) { 1 } else { GPU_GROUP };
        Ok(Self { job, stepper, group, feed: job.feed(), stopwatch: None })
    }

    fn step(&mut self) -> Result<Readback> {
        let batches = self.feed.take()?;
        let Some(stopwatch) = &mut self.stopwatch else {
            return self.stepper.step(batches, LR)?.read();
        };
        let result = stopwatch.time(0, || self.stepper.step(batches, LR))?;
        stopwatch.device_time();
        result.read()
    }

    /// The mean time of `count` steps, and the last one's loss.
    fn timed(&mut self, count: usize) -> Result<(Duration, f32)> {
        let start = Instant::now();
        for _ in 1..count {
            self.step()?;
        }
        let loss = Outcome::wait(self.step()?)?.loss;
        Ok((start.elapsed().div_f64(count as f64), loss))
    }

    /// Lets `count` steps end, the first of which is `queued`, and returns the last one's loss. As in
    /// training, the next step is queued before a loss is waited for, so that the device never runs dry.
    fn advance(&mut self, queued: &mut Readback, count: usize) -> Result<f32> {
        for _ in 1..count {
            *queued = self.step()?;
        }
        Ok(Outcome::wait(std::mem::replace(queued, self.step()?))?.loss)
    }

    /// The mean time of a step and the last loss, for each of `groups` after a warm-up.
    fn steady(&mut self, warmup: usize, groups: usize) -> Result<Vec<(Duration, f32)>> {
        let (mut queued, mut ends) = (self.step()?, Vec::new());
        for count in [warmup].into_iter().chain(std::iter::repeat_n(self.group, groups)) {
            let loss = self.advance(&mut queued, count)?;
            ends.push((Instant::now(), loss));
        }
        Outcome::wait(queued)?;
        let between = |pair: &[(Instant, f32)]| (pair[1].0 - pair[0].0).div_f64(self.group as f64);
        Ok(ends.windows(2).map(|pair| (between(pair), pair[1].1)).collect())
    }

    fn measure(&mut self, settings: &BenchSettings) -> Result<BenchReport> {
        let (first_time, _) = self.timed(1)?;
        let first_step_ended = Instant::now();
        let mut samples = Vec::new();
        // The first step may have been slow only for compiling.
        let mut is_slow = first_time > SLOW_STEP;
        while is_slow && samples.len() < settings.warmup + settings.steps.max(1) {
            samples.push(self.timed(1)?);
            is_slow = samples[0].0 > SLOW_STEP;
        }
        let mut samples = if is_slow {
            samples.split_off(settings.warmup)
        } else {
            self.steady(settings.warmup.max(1), (settings.steps / self.group).max(1))?
        };
        let groups = samples.len();
        let (loss, peak_bytes) =
            (samples[groups - 1].1, self.job.model.device().stats().peak_bytes());
        samples.sort_by_key(|&(time, _)| time);
        let steps = settings.steps.clamp(1, MOST_PROFILED_STEPS);
        let profile = settings.profile.as_ref().map(|trace| self.profile(steps, trace));
        Ok(BenchReport {
            batch: self.job.rows.batch,
            seq: self.job.rows.seq(),
            dtype: self.job.stepping.dtype,
            plan: self.job.planned.report.clone(),
            first_step_ended,
            step_time: (samples[(groups - 1) / 2].0 + samples[groups / 2].0) / 2,
            loss,
            peak_bytes,
            profile: profile.transpose()?,
        })
    }

    fn profile(&mut self, steps: usize, trace: &Path) -> Result<Profile> {
        let profiler = Profiler::start(self.job.model.device())?.modules(&self.job.model)?;
        self.timed(steps)?;
        let profile = profiler.finish()?;
        trace_file::write(trace, &profile)?;
        Ok(profile)
    }

    /// Saves a checkpoint from an idle device, as the trainer does, and takes steps until it is whole.
    fn save(
        &mut self,
        checkpoints: &mut Checkpoints,
        number: usize,
        step_time: Duration,
    ) -> Result<SaveReport> {
        let start = Instant::now();
        let delay = |steps: usize| start.elapsed().saturating_sub(step_time.mul_f64(steps as f64));
        checkpoints.save(number, &self.stepper.state(), Value::Null)?;
        thread::scope(|scope| {
            let written = scope.spawn(|| checkpoints.wait().map(|()| start.elapsed()));
            // A CPU ends each step as it is submitted, so none can be kept queued.
            let mut queued =
                if is_cpu(self.job.model.device()) { None } else { Some(self.step()?) };
            let group = self.group;
            let mut take_group = || match &mut queued {
                Some(queued) => self.advance(queued, group).map(drop),
                None => self.timed(group).map(drop),
            };
            take_group()?;
            let (mut steps, first_hold_up) = (group, delay(group));
            while !written.is_finished() {
                take_group()?;
                steps += group;
            }
            let hold_up = delay(steps).max(first_hold_up);
            if let Some(queued) = queued {
                Outcome::wait(queued)?;
            }
            let write_time = written.join().expect("waiting does not panic")?;
            Ok(SaveReport { hold_up, first_hold_up, steps, write_time })
        })
    }
}
