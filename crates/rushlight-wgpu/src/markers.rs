//! Points in the device's one queue, which wgpu reports through callbacks.

use std::any::Any;
use std::sync::{Arc, OnceLock};

use rushlight_ir::streams::{Marker, nanos_between};
use rushlight_ir::{Error, Result};

use crate::memory::Memory;
use crate::polling::{self, CAN_WAIT};
use crate::queue::{Ticket, lock, lost};

/// The timestamps of one submission, once they have been read back.
pub(crate) type Ticks = Arc<OnceLock<Vec<u64>>>;

pub(crate) struct Point {
    pub memory: Arc<Memory>,
    pub ticket: u64,
    /// Its submission's timestamps and its position among them, if it is timed.
    pub time: Option<(Ticks, usize)>,
}

impl Point {
    pub fn untimed(memory: &Arc<Memory>) -> Result<Arc<dyn Marker>> {
        let ticket = Ticket::new(&memory.queue);
        let point = Point { memory: memory.clone(), ticket: ticket.number, time: None };
        memory.queue.guard(|| memory.queue.queue.on_submitted_work_done(move || drop(ticket)))?;
        Ok(Arc::new(point))
    }

    fn has_ended(&self) -> bool {
        let queue = &self.memory.queue;
        let has_run = lock(&queue.callbacks).have_run_up_to(self.ticket);
        has_run || queue.check().is_err()
    }

    /// 0 if it is not timed.
    fn ticks(&self) -> Result<u64> {
        let Some((ticks, position)) = &self.time else { return Ok(0) };
        self.memory.queue.check()?;
        let ticks = ticks.get().map(|ticks| ticks[*position]);
        ticks.ok_or_else(|| Error::Failed("a buffer of timestamps could not be mapped".into()))
    }
}

impl Marker for Point {
    fn is_reached(&self) -> bool {
        if !self.has_ended() {
            polling::wait_until(&self.memory.queue.device, || true);
        }
        self.has_ended()
    }

    fn wait(&self) -> Result<()> {
        if !self.has_ended() {
            polling::wait_until(&self.memory.queue.device, || self.has_ended());
        }
        self.memory.queue.check()?;
        match self.has_ended() {
            true => Ok(()),
            false if CAN_WAIT => Err(lost()),
            false => Err(Error::Unsupported(
                "a browser cannot wait for the GPU: await Device::synchronize_async first".into(),
            )),
        }
    }

    fn nanos_since(&self, start: &dyn Marker) -> Result<Option<i64>> {
        let Some(start) = (start as &dyn Any).downcast_ref::<Point>() else { return Ok(None) };
        let period = self.memory.queue.queue.get_timestamp_period();
        Ok(nanos_between(start.ticks()?, self.ticks()?, period.into()))
    }
}
