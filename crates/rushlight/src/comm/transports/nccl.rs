//! NCCL, which works on the GPU's memory and in its streams.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use rushlight_cuda::nccl::{self as raw, Call, Comm};
use rushlight_ir as ir;

use crate::comm::{Buffers, Exchange, Operation, Pattern, ReduceOp, Transport, failure};
use crate::{Device, Error, ErrorKind, Result};

/// This rank's end of NCCL, whose ranks find each other through `exchange`. Each needs a CUDA
/// device of its own. The library is loaded when the communicator is created.
pub fn nccl(exchange: Exchange) -> Box<dyn Transport> {
    Box::new(Nccl { exchange, comm: OnceLock::new(), is_aborted: AtomicBool::new(false) })
}

struct Nccl {
    exchange: Exchange,
    comm: OnceLock<Comm>,
    is_aborted: AtomicBool,
}

impl Transport for Nccl {
    fn name(&self) -> &str {
        "NCCL"
    }

    fn rank(&self) -> usize {
        self.exchange.rank()
    }

    fn size(&self) -> usize {
        self.exchange.size()
    }

    fn uses_device_memory(&self) -> bool {
        true
    }

    fn connect(&self, device: &Device) -> Result<()> {
        let ordinal = device.info().id().strip_prefix("cuda:").and_then(|it| it.parse().ok());
        let ordinal = ordinal.ok_or_else(|| failure(format!("{device} is not a CUDA device")))?;
        let comm = Comm::new(ordinal, self.exchange.is_among_threads).map_err(translate)?;
        let comm = self.comm.get_or_init(|| comm);
        if self.is_aborted.load(SeqCst) {
            comm.abort();
        }
        let own = if self.rank() == 0 { comm.new_id() } else { Ok([0; raw::ID_BYTES]) };
        let id = self.exchange.share(&own.map_err(translate)?, device)?;
        let id = id.try_into().map_err(|_| failure("rank 0 sent no id of NCCL's"))?;
        comm.join(id, self.rank(), self.size()).map_err(translate)
    }

    #[allow(unsafe_code, reason = "NCCL takes addresses")]
    fn run(&self, _: Operation, buffers: Buffers<'_>) -> Result<()> {
        let (Buffers::Device(buffers), Some(comm)) = (buffers, self.comm.get()) else {
            return Err(failure("NCCL takes only the memory of the GPU that it is connected on"));
        };
        let Operation { pattern, dtype, count } = buffers.operation;
        let reduction = |by| match by {
            ReduceOp::Sum => raw::Reduction::Sum,
            ReduceOp::Min => raw::Reduction::Min,
            ReduceOp::Max => raw::Reduction::Max,
        };
        let call = match pattern {
            Pattern::Send(to) => Call::Send(to),
            Pattern::Receive(from) => Call::Receive(from),
            Pattern::AllReduce(by) => Call::AllReduce(reduction(by)),
            Pattern::Broadcast(root) => Call::Broadcast(root),
            Pattern::AllGather => Call::AllGather,
            Pattern::ReduceScatter(by) => Call::ReduceScatter(reduction(by)),
        };
        // SAFETY: only a communicator makes these buffers. It sizes them for the operation that they
        // carry, and the device keeps them until their stream has passed this call.
        unsafe { comm.queue(call, (dtype.ir(), count), buffers.addresses, buffers.stream) }
            .map_err(translate)
    }

    fn check(&self) -> Result<()> {
        // NCCL need not notice that a peer on the same host has aborted.
        self.exchange.check()?;
        self.comm.get().map_or(Ok(()), Comm::check).map_err(translate)
    }

    fn awaited(&self) -> Vec<usize> {
        self.exchange.awaited()
    }

    fn close(&self) -> Result<()> {
        self.comm.get().map_or(Ok(()), Comm::close).map_err(translate)
    }

    fn abort(&self, cause: &Error) {
        self.is_aborted.store(true, SeqCst);
        self.exchange.cancel(cause);
        if let Some(comm) = self.comm.get() {
            comm.abort();
        }
    }
}

fn translate(error: ir::Error) -> Error {
    match error {
        ir::Error::Unavailable(message) => Error::new(ErrorKind::Unavailable, message),
        other => failure(other.to_string()),
    }
}
