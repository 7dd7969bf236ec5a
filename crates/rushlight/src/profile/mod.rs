//! Where the device's time goes: a [`Timer`] for sections of every step, and a [`Profiler`] for
//! each kernel of a few.

mod labels;
mod memory;
mod modules;
mod phase;
mod recorder;
mod run;
mod table;
mod timer;
mod trace;
mod work;

use std::sync::Arc;
use std::time::Duration;

use self::labels::Label;
use self::memory::Peak;
use self::phase::Phase;
pub(crate) use self::recorder::{HostWork, Recorder};
pub(crate) use self::run::Run;
pub use self::timer::{Sample, Section, Timer};
use crate::error::invalid;
use crate::nn::Module;
use crate::{Device, Error, ErrorKind, Result};

/// Times each kernel and copy of a device, on all its streams, until it is finished or dropped.
///
/// Results keep their bits. Kernels are launched one by one, which slows small steps. It stops
/// listening after 200,000 events.
///
/// ```
/// # use rushlight::prelude::*;
/// use rushlight::profile::Profiler;
///
/// # let device = Device::cpu()?;
/// let model = Linear::new(64, 64, &device)?;
/// let profiler = Profiler::start(&device)?.modules(&model)?;
/// device.step(|| model.forward(&Tensor::rand([8, 64], &device)).gelu())?;
/// let profile = profiler.finish()?;
/// println!("{profile}");
/// # let file = std::io::sink();
/// profile.write_trace(file)?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Profiler {
    /// Absent once it is finished.
    device: Option<Device>,
}

impl Profiler {
    /// Starts with the next work that is submitted. It is an error if the device has no timestamps
    /// or another profiler.
    pub fn start(device: &Device) -> Result<Profiler> {
        let mut engine = device.engine();
        if !engine.backend.has_timestamps() {
            let message = format!("{device} cannot be profiled: it has no timestamps");
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        if engine.recorder.is_some() {
            let message = format!("{device} has a profiler already; finish that one first");
            return Err(invalid(message));
        }
        let recorder = Recorder::new(&*engine.backend).map_err(|error| engine.error(error))?;
        engine.recorder = Some(recorder);
        Ok(Profiler { device: Some(device.clone()) })
    }

    /// Has kernels attributed to the modules of `model`, by the parameters that they read.
    pub fn modules(self, model: &(impl Module + ?Sized)) -> Result<Profiler> {
        let parameters = model.named_parameters()?;
        if let Some(recorder) = &mut self.device().engine().recorder {
            recorder.add_parameters(parameters);
        }
        Ok(self)
    }

    /// Stops, and waits for the work that was submitted. In a browser, await
    /// `Device::synchronize_async` first.
    pub fn finish(mut self) -> Result<Profile> {
        let device = self.device().clone();
        self.device = None;
        let mut engine = device.engine();
        let recorder = engine.recorder.take().expect("a profiler has a recorder");
        let lifetime = Lifetime {
            misses: engine.plans.misses,
            compile_time: Duration::from_nanos(engine.compile_nanos),
            peak_bytes: engine.backend.memory().peak,
        };
        drop(engine);
        let profile = recorder.finish(device.info(), lifetime);
        profile.map_err(|error| Error::from_backend(device.info().id(), error))
    }

    fn device(&self) -> &Device {
        self.device.as_ref().expect("finishing takes the profiler")
    }
}

impl Drop for Profiler {
    fn drop(&mut self) {
        if let Some(device) = &self.device {
            device.engine().recorder = None;
        }
    }
}

/// What a [`Profiler`] saw. Printing it gives tables by kernel and by module, and the largest
/// tensors at the memory peak.
#[derive(Clone)]
pub struct Profile {
    device: String,
    lanes: Vec<String>,
    host: Vec<Slice<HostWork>>,
    launches: Vec<Slice<Arc<Label>>>,
    counts: Counts,
    lifetime: Lifetime,
    peak: Option<Peak>,
}

/// A stretch of one lane, in nanoseconds since the profiler started.
#[derive(Clone)]
struct Slice<T> {
    what: T,
    lane: usize,
    start: i64,
    end: i64,
}

#[derive(Clone, Copy, Default)]
struct Counts {
    steps: usize,
    runs: usize,
    misses: usize,
    /// The launches that the device gave no valid time.
    untimed: usize,
    is_cut_short: bool,
}

/// The figures since the device was opened.
#[derive(Clone, Copy)]
struct Lifetime {
    misses: u64,
    compile_time: Duration,
    peak_bytes: usize,
}

impl<T> Slice<T> {
    fn duration(&self) -> Duration {
        Duration::from_nanos((self.end - self.start).unsigned_abs())
    }
}

impl Profile {
    /// The calls of [`Device::step`] and [`Stream::step`](crate::Stream::step) that it covers.
    pub fn steps(&self) -> usize {
        self.counts.steps
    }

    /// The sum of all kernels' times.
    pub fn kernel_time(&self) -> Duration {
        self.kernels().map(Slice::duration).sum()
    }

    /// The sum of the times of the kernels whose names in the printed table start with `prefix`.
    pub fn time_of(&self, prefix: &str) -> Duration {
        self.kernels()
            .filter(|kernel| kernel.what.name.starts_with(prefix))
            .map(Slice::duration)
            .sum()
    }

    fn kernels(&self) -> impl Iterator<Item = &Slice<Arc<Label>>> {
        self.launches.iter().filter(|launch| launch.what.phase != Phase::Copy)
    }
}

impl std::fmt::Debug for Profile {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Profile({} launches on {})", self.launches.len(), self.device)
    }
}
