//! What keeps the uses of a buffer in order when they come from several streams.

use std::any::Any;
use std::sync::Arc;

use rushlight_ir::Result;
use rushlight_ir::streams::Marker;

use crate::driver::{Event, Stream};

/// The end of the work that a stream had been given at some moment.
pub(crate) struct Point {
    pub stream: Arc<Stream>,
    pub event: Event,
}

impl Point {
    pub fn record(stream: &Arc<Stream>, timed: bool) -> Result<Arc<Point>> {
        let event = if timed { Event::timed } else { Event::spinning }(stream.context)?;
        event.record(stream)?;
        Ok(Arc::new(Point { stream: stream.clone(), event }))
    }

    pub fn is_on(&self, stream: &Arc<Stream>) -> bool {
        Arc::ptr_eq(&self.stream, stream)
    }
}

impl Marker for Point {
    fn is_reached(&self) -> bool {
        self.stream.context.bind().is_err() || self.event.is_reached()
    }

    fn wait(&self) -> Result<()> {
        self.stream.context.bind()?;
        self.event.wait()
    }

    fn nanos_since(&self, start: &dyn Marker) -> Result<Option<i64>> {
        let Some(start) = (start as &dyn Any).downcast_ref::<Point>() else { return Ok(None) };
        self.stream.context.bind()?;
        Ok(Some((f64::from(self.event.milliseconds_since(&start.event)?) * 1e6) as i64))
    }

    fn handle(&self) -> Option<usize> {
        Some(self.event.raw().expose_provenance())
    }
}

/// The latest uses of a buffer.
pub(crate) struct Uses {
    /// Allocating counts as a write, since the memory's last owner may use it until then.
    write: Arc<Point>,
    /// The last read on each stream since the write, in the order of submission.
    reads: Vec<Arc<Point>>,
}

impl Uses {
    pub fn new(allocated: Arc<Point>) -> Uses {
        Uses { write: allocated, reads: Vec::new() }
    }

    /// The points after which nothing uses the buffer: at least one. Every read follows the write.
    pub fn last(&self) -> &[Arc<Point>] {
        if self.reads.is_empty() { std::slice::from_ref(&self.write) } else { &self.reads }
    }

    /// The points that a new use must come after.
    pub fn conflicts(&self, access: Access) -> &[Arc<Point>] {
        match access {
            Access::Read => std::slice::from_ref(&self.write),
            Access::Write => self.last(),
        }
    }

    pub fn add(&mut self, access: Access, end: &Arc<Point>) {
        match access {
            Access::Write => {
                self.write = end.clone();
                self.reads.clear();
            }
            Access::Read => {
                // Forgetting the reads that have ended lets go of streams that nobody uses any more.
                self.reads.retain(|read| !read.is_on(&end.stream) && !read.event.is_reached());
                self.reads.push(end.clone());
            }
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Access {
    Read,
    Write,
}
