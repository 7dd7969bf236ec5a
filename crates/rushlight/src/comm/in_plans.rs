//! Carrying the collectives that are steps of a plan. Their thread holds the engine's lock, so these
//! jobs, unlike the others, never ask for it.

use std::marker::PhantomData;
use std::sync::Arc;

use rushlight_ir::library::{self, Collective};
use rushlight_ir::streams::{Marker, Queue};

use super::ledger::{InFlight, Shared};
use super::{Buffers, DeviceBuffers, Operation, Pattern, ReduceOp};
use crate::sharding::Carrier;
use crate::{DType, Device, Result};

impl Carrier for Arc<Shared> {
    fn device(&self) -> &Device {
        self.stream.device()
    }

    fn is_checked(&self) -> bool {
        self.is_checked
    }

    fn await_turn(&self) {
        self.start();
        // The plan's first collective reports a failure.
        drop(self.wait_until(|ledger| ledger.worked >= ledger.submitted));
    }

    fn queue(&self) -> Option<&Queue> {
        if self.transport.uses_device_memory() { self.stream.queue() } else { None }
    }

    fn exchange(&self, op: Collective, input: Vec<u8>) -> Result<Vec<u8>> {
        let (operation, name) = operation_of(op);
        self.submit(name, move |link| link.on_bytes(operation, &input, op.sizes()[1]))?.wait()
    }

    fn launch(
        &self,
        op: Collective,
        (stream, addresses): (usize, [u64; 2]),
        run: u64,
        mark: &dyn Fn() -> Result<Arc<dyn Marker>>,
    ) -> Result<()> {
        let (operation, name) = operation_of(op);
        let queued = self.submit(name.clone(), move |link| {
            link.await_room(operation)?;
            let buffers = DeviceBuffers { operation, stream, addresses, call: PhantomData };
            link.shared.transport.run(operation, Buffers::Device(buffers))
        })?;
        let ticket = queued.ticket;
        queued.queued()?;
        let end = mark()?;
        let mut ledger = self.ledger();
        // A failure before this entry exists could not report it.
        ledger.usable()?;
        ledger.note_progress();
        let (peer, has_output, is_handed_on) = (None, true, true);
        ledger.in_flight.push_back(InFlight {
            ticket,
            name,
            peer,
            run,
            end,
            has_output,
            is_handed_on,
        });
        Ok(())
    }
}

/// With what messages call it.
fn operation_of(op: Collective) -> (Operation, Arc<str>) {
    let pattern = match op.pattern {
        library::Pattern::AllGather => Pattern::AllGather,
        library::Pattern::ReduceScatter => Pattern::ReduceScatter(ReduceOp::Sum),
        library::Pattern::AllReduce => Pattern::AllReduce(ReduceOp::Sum),
    };
    let operation = Operation { pattern, dtype: DType::of_ir(op.dtype), count: op.count };
    (operation, format!("the {}", operation.describe(0)).into())
}
