//! MPI, on the host's memory. Every call is non-blocking and comes from the thread that connected.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};
use std::{process, thread};

use bytemuck::Pod;
use mpi::collective::SystemOperation;
use mpi::environment::Universe;
use mpi::request::{self, Request, Scope};
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives, Destination, Equivalence, Root, Source};

use super::on_host;
use crate::comm::{Buffers, Operation, Pattern, ReduceOp, Transport, failure};
use crate::sync::lock;
use crate::{DType, Device, Error, Result};

/// The time that a program gets to report a failure and end by itself.
const GRACE: Duration = Duration::from_secs(2);
/// MPI moves data only while it is polled, so a wait spins this long before it starts to sleep.
const SPIN: Duration = Duration::from_millis(20);
/// MPI counts in 32 bits.
const MOST_ELEMENTS: usize = 1 << 30;
const DATA_TAG: i32 = 0;
const ROLL_CALL_TAG: i32 = 1;

pub(in crate::comm) struct Mpi {
    rank: usize,
    size: usize,
    universe: Mutex<Option<Universe>>,
    /// From the start of connecting to the end of closing.
    is_active: AtomicBool,
    is_aborted: AtomicBool,
    awaited: Mutex<Vec<usize>>,
}

impl Mpi {
    pub fn new(rank: usize, size: usize) -> Mpi {
        let (universe, is_active, is_aborted, awaited) = Default::default();
        Mpi { rank, size, universe, is_active, is_aborted, awaited }
    }

    fn pause(&self, began: Instant) {
        // MPI still owns the request's buffers, so this thread must not return before the exit.
        while self.is_aborted.load(SeqCst) {
            thread::park();
        }
        if began.elapsed() < SPIN { thread::yield_now() } else { thread::sleep(SPIN / 200) }
    }

    fn complete<'a, D: ?Sized>(&self, mut request: Request<'a, D, impl Scope<'a>>) {
        let began = Instant::now();
        while let Err(unfinished) = request.test() {
            request = unfinished;
            self.pause(began);
        }
    }

    /// Waits for an empty message from every rank, since a collective does not say who is missing.
    fn call_the_roll(&self, world: &SimpleCommunicator) {
        let peers = || (0..self.size).filter(|&peer| peer != self.rank);
        let process = |peer: usize| world.process_at_rank(peer as i32);
        let (nothing, began) = ([0_u8; 0], Instant::now());
        request::scope(|scope| {
            let send = |to| process(to).immediate_send_with_tag(scope, &nothing[..], ROLL_CALL_TAG);
            let (sent, mut missing): (Vec<_>, Vec<_>) =
                (peers().map(send).collect(), peers().collect());
            while !missing.is_empty() {
                missing.retain(|&peer| {
                    let found = process(peer).immediate_matched_probe_with_tag(ROLL_CALL_TAG);
                    let Some((message, _)) = found else { return true };
                    message.matched_receive_into(&mut [0_u8; 0][..]);
                    false
                });
                lock(&self.awaited).clone_from(&missing);
                self.pause(began);
            }
            sent.into_iter().for_each(|request| self.complete(request));
        });
    }

    fn reduce<T: Pod + Equivalence>(&self, by: ReduceOp, input: &[u8], output: &mut [u8]) {
        let world = SimpleCommunicator::world();
        let by = match by {
            ReduceOp::Sum => SystemOperation::sum(),
            ReduceOp::Min => SystemOperation::min(),
            ReduceOp::Max => SystemOperation::max(),
        };
        let [mut terms, mut totals] =
            [input.len(), output.len()].map(|bytes| vec![T::zeroed(); bytes / size_of::<T>()]);
        bytemuck::cast_slice_mut(&mut terms).copy_from_slice(input);
        request::scope(|scope| {
            let (terms, totals) = (&terms[..], &mut totals[..]);
            self.complete(if terms.len() == totals.len() {
                world.immediate_all_reduce_into(scope, terms, totals, by)
            } else {
                world.immediate_reduce_scatter_block_into(scope, terms, totals, by)
            });
        });
        output.copy_from_slice(bytemuck::cast_slice(&totals));
    }
}

impl Transport for Mpi {
    fn name(&self) -> &str {
        "MPI"
    }

    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn connect(&self, _: &Device) -> Result<()> {
        self.is_active.store(true, SeqCst);
        let Some((universe, _)) = mpi::initialize_with_threading(mpi::Threading::Funneled) else {
            self.is_active.store(false, SeqCst);
            return Err(failure("MPI can be started only once in a process"));
        };
        let found = (universe.world().rank() as usize, universe.world().size() as usize);
        *lock(&self.universe) = Some(universe);
        if found != (self.rank, self.size) {
            return Err(failure(format!(
                "MPI makes this rank {} of {}, and the launcher rank {} of {}; use the launcher of \
                 the MPI that this was built with, and with srun add --mpi=pmix",
                found.0, found.1, self.rank, self.size
            )));
        }
        Ok(())
    }

    fn run(&self, operation: Operation, buffers: Buffers<'_>) -> Result<()> {
        let ((input, output), world) = (on_host(buffers)?, SimpleCommunicator::world());
        let process = |rank: usize| world.process_at_rank(rank as i32);
        if operation.peer().is_none() {
            self.call_the_roll(&world);
        }
        match operation.pattern {
            // Open MPI takes the address of an empty slice of bytes for `MPI_IN_PLACE`.
            _ if operation.count == 0 => {}
            Pattern::Send(to) => request::scope(|scope| {
                for part in input.chunks(MOST_ELEMENTS) {
                    self.complete(process(to).immediate_send_with_tag(scope, part, DATA_TAG));
                }
            }),
            Pattern::Receive(from) => request::scope(|scope| {
                for part in output.chunks_mut(MOST_ELEMENTS) {
                    let from = process(from);
                    self.complete(from.immediate_receive_into_with_tag(scope, part, DATA_TAG));
                }
            }),
            Pattern::Broadcast(root) => request::scope(|scope| {
                if root == self.rank {
                    output.copy_from_slice(input);
                }
                for part in output.chunks_mut(MOST_ELEMENTS) {
                    self.complete(process(root).immediate_broadcast_into(scope, part));
                }
            }),
            Pattern::AllGather if output.len() <= i32::MAX as usize => request::scope(|scope| {
                self.complete(world.immediate_all_gather_into(scope, input, output));
            }),
            Pattern::AllReduce(by) | Pattern::ReduceScatter(by)
                if input.len() / operation.dtype.size() <= i32::MAX as usize =>
            {
                match operation.dtype {
                    DType::F32 => self.reduce::<f32>(by, input, output),
                    DType::I64 => self.reduce::<i64>(by, input, output),
                    DType::I32 => self.reduce::<i32>(by, input, output),
                    DType::U32 => self.reduce::<u32>(by, input, output),
                    DType::U8 => self.reduce::<u8>(by, input, output),
                    DType::BF16 | DType::F16 | DType::Bool => unreachable!("no host reduces these"),
                }
            }
            _ => return Err(failure("it is too large for MPI, which counts in 32 bits; split it")),
        }
        Ok(())
    }

    fn awaited(&self) -> Vec<usize> {
        lock(&self.awaited).clone()
    }

    fn close(&self) -> Result<()> {
        let universe = lock(&self.universe).take();
        drop(universe);
        self.is_active.store(false, SeqCst);
        Ok(())
    }

    fn abort(&self, cause: &Error) {
        self.is_aborted.store(true, SeqCst);
        if self.is_active.load(SeqCst) {
            let cause = cause.clone();
            thread::spawn(move || {
                thread::sleep(GRACE);
                log::error!("{cause}; MPI cannot cancel an operation, so the process exits");
                process::exit(1);
            });
        }
    }
}

impl Drop for Mpi {
    fn drop(&mut self) {
        // Finalizing would wait for ranks that have failed. Ending without it makes mpirun stop them.
        std::mem::forget(lock(&self.universe).take());
    }
}
