//! A device's streams, as the engine sees them.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use rushlight_ir::Result;
use rushlight_ir::backend::Buffer;
use rushlight_ir::streams::{Launch, Marker, Queue, Streams};

use crate::device::Device;
use crate::memory::Allocation;
use crate::ordering::{Access, Point, in_order};

impl Streams for Device {
    fn create(&self) -> Result<Queue> {
        Ok(self.queue()?.add_stream()?)
    }

    fn select(&self, queue: Option<&Queue>) {
        let stream = queue.map(|queue| queue.clone().downcast().expect("a CUDA stream"));
        self.transfers.queue.select(stream);
    }

    fn wait_for(&self, marker: &dyn Marker) -> Result<bool> {
        let Some(point) = (marker as &dyn Any).downcast_ref::<Point>() else { return Ok(false) };
        self.queue()?.stream().wait_for(&point.event).map(|()| true)
    }

    fn handle(&self) -> usize {
        self.transfers.queue.stream().raw().expose_provenance()
    }

    fn lend(&self, read: &[Buffer], written: &[Buffer], launch: Launch<'_>) -> Result<()> {
        let queue = self.queue()?;
        let reads = read.iter().map(|buffer| (buffer, Access::Read));
        let uses = reads.chain(written.iter().map(|buffer| (buffer, Access::Write)));
        let uses = uses.map(|(buffer, access)| Ok((Allocation::of(buffer, 0, queue)?, access)));
        let uses: Vec<_> = uses.collect::<Result<_>>()?;
        let addresses: Vec<_> = uses.iter().map(|(allocation, _)| allocation.address).collect();
        let (read, written) = addresses.split_at(read.len());
        // What was queued before a panic still needs its buffers.
        let mut outcome = Ok(());
        let end = in_order(&queue.stream(), &uses, || {
            outcome = catch_unwind(AssertUnwindSafe(|| launch(read, written)));
            queue.context().bind()
        });
        outcome.unwrap_or_else(|panic| resume_unwind(panic));
        end.map(drop)
    }
}
