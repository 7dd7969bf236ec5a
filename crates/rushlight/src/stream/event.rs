//! Events: points in a stream to wait for, and to measure between.

use std::ffi::c_void;
use std::fmt;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use rushlight_ir::streams::Marker;

use crate::error::invalid;
use crate::{Device, Error, ErrorKind, Result, Stream};

/// A point in a [`Stream`] that the host or another stream can wait for. It is cheap and keeps no
/// time, so measuring one does not compile:
///
/// ```compile_fail,E0599
/// let (start, end) = (rushlight::Event::new(), rushlight::Event::new());
/// end.duration_since(&start);
/// ```
#[derive(Default)]
pub struct Event(Option<Recorded>);

pub(crate) struct Recorded {
    pub marker: Arc<dyn Marker>,
    pub device: Device,
}

impl Event {
    /// An event that is not recorded yet. Until it is, it counts as complete.
    pub fn new() -> Event {
        Event(None)
    }

    /// Moves the event to the end of `stream`'s work, without waiting for that.
    ///
    /// The lazy work before it is first submitted to `stream`: the device's assignments, and the
    /// tensors that this thread has recorded and that are still held. Inside a step, that cuts the
    /// step in two as a read does.
    pub fn record(&mut self, stream: &Stream) -> Result<()> {
        self.record_as(stream, false)
    }

    fn record_as(&mut self, stream: &Stream, timed: bool) -> Result<()> {
        let marker = stream.after_lazy_work(|engine| engine.marker(timed))?;
        self.0 = Some(Recorded { marker, device: stream.device().clone() });
        Ok(())
    }

    /// Whether the work before it has ended, or failed. This never waits.
    pub fn is_complete(&self) -> bool {
        self.0.as_ref().is_none_or(|recorded| recorded.marker.is_reached())
    }

    /// Blocks until it is complete. A browser cannot: there, that is an error until it is.
    pub fn synchronize(&self) -> Result<()> {
        let Some(Recorded { marker, device }) = &self.0 else { return Ok(()) };
        marker.wait().map_err(|error| Error::from_backend(device.info().id(), error))
    }

    /// The `CUevent`, valid until this is recorded again or dropped. `None` if it is not recorded
    /// on CUDA.
    pub fn cuda_handle(&self) -> Option<*mut c_void> {
        self.0.as_ref()?.marker.handle().map(std::ptr::with_exposed_provenance_mut)
    }

    pub(super) fn recorded(&self) -> Option<&Recorded> {
        self.0.as_ref()
    }
}

impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Some(recorded) => write!(f, "Event(on {})", recorded.device),
            None => f.write_str("Event(unrecorded)"),
        }
    }
}

/// An [`Event`] that also notes the device's time.
///
/// ```
/// # use rushlight::prelude::*;
/// use rushlight::{Stream, TimedEvent};
///
/// # let device = Device::cpu()?;
/// let stream = Stream::main(&device);
/// let (mut start, mut end) = (TimedEvent::new(), TimedEvent::new());
/// let x = Tensor::rand([64, 64], &device);
/// start.record(&stream)?;
/// let product = x.matmul(&x);
/// end.record(&stream)?; // submits the product
/// end.synchronize()?;
/// println!("{product:?} took {:?}", end.duration_since(&start)?);
/// # Ok::<(), rushlight::Error>(())
/// ```
#[derive(Debug, Default)]
pub struct TimedEvent(Event);

impl TimedEvent {
    /// An event that is not recorded yet.
    pub fn new() -> TimedEvent {
        TimedEvent(Event::new())
    }

    /// As [`Event::record`].
    pub fn record(&mut self, stream: &Stream) -> Result<()> {
        self.0.record_as(stream, true)
    }

    /// The device's time from `start` to this event. This never waits.
    ///
    /// It is an error if either is unrecorded or unfinished, if they are reversed or of different
    /// devices, or (of the kind [`ErrorKind::Unsupported`]) if the device gave no timestamps.
    pub fn duration_since(&self, start: &TimedEvent) -> Result<Duration> {
        let (start, end) = (start.recorded_as("start")?, self.recorded_as("end")?);
        if start.device != end.device {
            let (first, second) = (&start.device, &end.device);
            return Err(no_time(format!("they are of different devices, {first} and {second}")));
        }
        elapsed(&*start.marker, &*end.marker, &end.device)
    }

    fn recorded_as(&self, role: &str) -> Result<&Recorded> {
        self.recorded().ok_or_else(|| no_time(format!("the {role} was never recorded")))
    }
}

impl Deref for TimedEvent {
    type Target = Event;

    fn deref(&self) -> &Event {
        &self.0
    }
}

/// The time between two timed markers of `device`.
pub(crate) fn elapsed(start: &dyn Marker, end: &dyn Marker, device: &Device) -> Result<Duration> {
    for (role, marker) in [("start", start), ("end", end)] {
        if !marker.is_reached() {
            return Err(no_time(format!("the {role} is unfinished; synchronize it first")));
        }
    }
    match end.nanos_since(start).map_err(|error| Error::from_backend(device.info().id(), error))? {
        Some(nanos @ 0..) => Ok(Duration::from_nanos(nanos.unsigned_abs())),
        Some(_) => Err(no_time("they are reversed, with the end before the start".into())),
        None => {
            let message = format!("timestamps are unavailable: {device} wrote none");
            Err(Error::new(ErrorKind::Unsupported, message))
        }
    }
}

fn no_time(cause: String) -> Error {
    invalid(format!("cannot measure between two events: {cause}"))
}
