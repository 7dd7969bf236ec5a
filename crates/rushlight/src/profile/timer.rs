//! Timing sections of every step, without ever waiting for the device.

use std::collections::{HashMap, VecDeque};
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use rushlight_ir::streams::{Marker, Span};

use crate::stream::elapsed;
use crate::{Error, Result, Stream};

/// How many measurements may be on their way. On wgpu each holds two read-back buffers.
const RING: usize = 64;

/// Measures the device's time for named sections, and never waits for the device.
///
/// A measurement arrives some steps later, with the number of its step. Starting and stopping
/// record a [`TimedEvent`](crate::TimedEvent) each, so they first submit the lazy work before them:
/// bracket whole steps, since a section inside one cuts its plan in two.
///
/// ```
/// # use rushlight::prelude::*;
/// use rushlight::{Stream, profile::Timer};
///
/// # let device = Device::cpu()?;
/// let mut timer = Timer::new(&Stream::main(&device));
/// for step in 1..=3 {
///     timer.start("train", step)?;
///     device.step(|| Tensor::rand([64, 64], &device).sum())?;
///     timer.stop()?;
///     if let Some(sample) = timer.section("train").and_then(|section| section.latest()) {
///         println!("step {} took {:?}", sample.step(), sample.duration()?);
///     }
/// }
/// # Ok::<(), rushlight::Error>(())
/// ```
pub struct Timer {
    stream: Stream,
    is_available: bool,
    /// The sections that have started and not stopped, outermost first. A dropped one has no marker.
    open: Vec<(Bracket, Option<Arc<dyn Marker>>)>,
    pending: VecDeque<(Bracket, Span)>,
    sections: HashMap<String, Section>,
}

struct Bracket {
    path: String,
    step: u64,
}

impl Timer {
    /// What an application must request of a wgpu device that it shares, for timers to work on it.
    #[cfg(feature = "wgpu")]
    pub const WGPU_FEATURES: crate::wgpu::Features = crate::wgpu::Features::TIMESTAMP_QUERY;

    /// A timer for the work of `stream`. On wgpu that is all work on the queue, including what an
    /// application submits between a start and a stop.
    pub fn new(stream: &Stream) -> Timer {
        let is_available = stream.device().engine().backend.has_timestamps();
        let (open, pending, sections) = Default::default();
        Timer { stream: stream.clone(), is_available, open, pending, sections }
    }

    /// Whether the device has timestamps. Without them, the other calls do nothing.
    pub fn is_available(&self) -> bool {
        self.is_available
    }

    /// Starts the section `name` of a step or frame. Inside the section `outer`, its path is
    /// `outer/name`. If 64 measurements are still on their way, this one is dropped and counted.
    pub fn start(&mut self, name: &str, step: u64) -> Result<()> {
        if !self.is_available {
            return Ok(());
        }
        self.collect();
        let path = match self.open.last() {
            Some((outer, _)) => format!("{}/{name}", outer.path),
            None => name.to_owned(),
        };
        let has_room = self.pending.len() + self.open.len() < RING;
        let start = self.mark(has_room)?;
        self.sections.entry(path.clone()).or_default().dropped += u64::from(!has_room);
        self.open.push((Bracket { path, step }, start));
        Ok(())
    }

    /// Stops the section that started last.
    ///
    /// # Panics
    /// If every section has been stopped.
    #[track_caller]
    pub fn stop(&mut self) -> Result<()> {
        if !self.is_available {
            return Ok(());
        }
        let (bracket, start) = self.open.pop().expect("Timer::stop needs a started section");
        let end = self.mark(start.is_some())?;
        if let (Some(start), Some(end)) = (start, end) {
            self.pending.push_back((bracket, [start, end]));
        }
        Ok(())
    }

    /// What has arrived for the section at `path`, or `None` if that never started.
    pub fn section(&mut self, path: &str) -> Option<&Section> {
        self.collect();
        self.sections.get(path)
    }

    /// A dropped sample submits the same work, so that plans do not depend on the device's pace.
    fn mark(&self, is_kept: bool) -> Result<Option<Arc<dyn Marker>>> {
        self.stream.after_lazy_work(
            |engine| if is_kept { engine.marker(true).map(Some) } else { Ok(None) },
        )
    }

    fn collect(&mut self) {
        let has_ended =
            |(_, span): &mut (Bracket, Span)| span.iter().rev().all(|marker| marker.is_reached());
        while let Some((Bracket { path, step }, [start, end])) =
            self.pending.pop_front_if(has_ended)
        {
            let duration = elapsed(&*start, &*end, self.stream.device());
            self.sections.entry(path).or_default().add(Sample { step, duration });
        }
    }
}

impl fmt::Debug for Timer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Timer")
            .field("stream", &self.stream)
            .field("sections", &self.sections)
            .finish_non_exhaustive()
    }
}

/// The measurements of one section of a [`Timer`].
#[derive(Clone, Debug, Default)]
pub struct Section {
    latest: Option<Sample>,
    total: Duration,
    measured: u64,
    dropped: u64,
}

impl Section {
    /// The last measurement that has arrived.
    pub fn latest(&self) -> Option<&Sample> {
        self.latest.as_ref()
    }

    /// The mean of the samples that have a duration.
    pub fn mean(&self) -> Option<Duration> {
        (self.measured > 0).then(|| self.total.div_f64(self.measured as f64))
    }

    /// How many measurements were not taken, because too many were on their way.
    pub fn dropped(&self) -> u64 {
        self.dropped
    }

    fn add(&mut self, sample: Sample) {
        if let Ok(duration) = sample.duration {
            self.total = self.total.saturating_add(duration);
            self.measured += 1;
        }
        self.latest = Some(sample);
    }
}

/// One measurement of a [`Section`].
#[derive(Clone, Debug)]
pub struct Sample {
    step: u64,
    duration: Result<Duration, Error>,
}

impl Sample {
    /// The number that [`Timer::start`] was given.
    pub fn step(&self) -> u64 {
        self.step
    }

    /// The device's time, or why there is none: [`Invalid`](crate::ErrorKind::Invalid) if its clock
    /// ran backwards, [`Unsupported`](crate::ErrorKind::Unsupported) if it wrote no timestamps, and
    /// [`Device`](crate::ErrorKind::Device) if they could not be read.
    pub fn duration(&self) -> Result<Duration> {
        self.duration.clone()
    }
}
