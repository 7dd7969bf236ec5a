//! Sending the engine's work to a stream other than the device's main one.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use rushlight_ir::backend::Buffer;
use rushlight_ir::streams::{Launch, Marker, Queue, Streams};

use super::Engine;
use super::memory::Scratch;
use super::node::Stored;
use crate::sync::lock;
use crate::{Result, Tensor};

/// A further stream.
pub(crate) struct Lane {
    /// Never 0, which stands for the main stream.
    pub id: u64,
    pub name: String,
    pub is_urgent: bool,
    /// Absent where the device has only one.
    pub queue: Option<Queue>,
    /// Plans that shared the main stream's would have to take turns with it.
    scratch: Mutex<Scratch>,
}

impl Engine {
    pub fn new_lane(&self, name: &str, is_urgent: bool) -> Result<Lane> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let create = |it: &dyn Streams| if is_urgent { it.create_urgent() } else { it.create() };
        let queue = self.backend.streams().map(create).transpose();
        let queue = queue.map_err(|error| self.error(error))?;
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        Ok(Lane { id, name: name.into(), is_urgent, queue, scratch: Mutex::default() })
    }

    /// Has `work` submit to `lane`, or to the main stream.
    pub fn on<T>(&mut self, lane: Option<&Arc<Lane>>, work: impl FnOnce(&mut Engine) -> T) -> T {
        struct Restore<'a>(&'a mut Engine);

        impl Drop for Restore<'_> {
            fn drop(&mut self) {
                self.0.switch_to(None);
            }
        }

        self.switch_to(lane);
        work(Restore(self).0)
    }

    /// One of the two lanes is the main stream.
    fn switch_to(&mut self, lane: Option<&Arc<Lane>>) {
        let left = std::mem::replace(&mut self.lane, lane.cloned());
        if let (Some(streams), Some(side)) = (self.backend.streams(), lane.or(left.as_ref())) {
            streams.select(lane.and_then(|lane| lane.queue.as_ref()));
            std::mem::swap(&mut self.scratch, &mut lock(&side.scratch));
        }
    }

    pub fn marker(&self, timed: bool) -> Result<Arc<dyn Marker>> {
        self.backend.mark(timed).map_err(|error| self.error(error))
    }

    /// Uploads `tensor` if its values are still on the host.
    pub fn place(&mut self, tensor: &Tensor) -> Result<()> {
        if tensor.host_bytes().is_some() { self.stored(tensor).map(drop) } else { Ok(()) }
    }

    /// Lets `launch` read the evaluated `inputs` and fill new memory for `outputs`.
    pub fn lend(&mut self, inputs: &[Tensor], outputs: &[Tensor], launch: Launch) -> Result<()> {
        let inputs: Vec<Stored> = inputs.iter().map(|t| self.stored(t)).collect::<Result<_>>()?;
        let run = inputs.iter().map(|input| input.run).max().unwrap_or(0);
        let read: Vec<Buffer> = inputs.into_iter().map(|input| input.buffer).collect();
        let written = outputs.iter().map(|output| self.allocate(output.0.bytes()));
        let written: Vec<Buffer> = written.collect::<Result<_>>()?;
        let streams = self.backend.streams().expect("the caller has seen the stream's handle");
        streams.lend(&read, &written, launch).map_err(|error| self.error(error))?;
        for (output, buffer) in outputs.iter().zip(written) {
            output.0.set_stored(Stored { buffer, run, is_variable: false });
        }
        Ok(())
    }
}
