//! A device's streams, as the engine sees them.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use rushlight_ir::Result;
use rushlight_ir::backend::Buffer;
use rushlight_ir::streams::{Launch, Marker, Piece, Queue, Streams};

use crate::device::Device;
use crate::driver::Stream;
use crate::memory::{Allocation, in_order};
use crate::ordering::{Access, Point};

impl Streams for Device {
    fn create(&self) -> Result<Queue> {
        Ok(self.queue()?.add_stream(Stream::new(self.shared.context)?))
    }

    fn create_urgent(&self) -> Result<Queue> {
        Ok(self.queue()?.add_stream(Stream::urgent(self.shared.context)?))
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

    fn copy(&self, pieces: &[Piece]) -> Result<()> {
        let queue = self.queue()?;
        let (stream, mut uses, mut copies) = (queue.stream(), Vec::new(), Vec::new());
        for &Piece { from: (ref from, skipped), to: (ref to, offset), bytes } in pieces {
            let from = Allocation::of(from, skipped + bytes, queue)?;
            let to = Allocation::of(to, offset + bytes, queue)?;
            uses.extend([(from, Access::Read), (to, Access::Write)]);
            copies.push((from.address + skipped as u64, to.address + offset as u64, bytes));
        }
        // SAFETY: the ranges lie within distinct buffers, which are freed after this use.
        let copy = |&(from, to, bytes): &_| unsafe { stream.copy(from, to, bytes) };
        in_order(&stream, &uses, || copies.iter().try_for_each(copy)).map(drop)
    }
}
