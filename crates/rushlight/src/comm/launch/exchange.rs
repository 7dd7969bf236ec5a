//! The start-up exchange, in which rank 0 tells the others how to reach it.

use std::fmt;

use super::rendezvous::{MOST_BYTES, Rendezvous};
use super::socket::Waiting;
use super::{port, store};
use crate::comm::{Buffers, Operation, Pattern, Transport, failure, threads};
use crate::sync::lock;
use crate::{Device, Error, Result};

/// One rank's means of getting a short message from rank 0 before any transport is up, as NCCL
/// needs for its id. It has no deadline: a [`Transport`] that uses it cancels it when aborted.
pub struct Exchange {
    rank: usize,
    size: usize,
    way: Way,
    waiting: Waiting,
    /// Whether other ranks are in this process.
    #[cfg_attr(not(feature = "cuda"), allow(dead_code))]
    pub(crate) is_among_threads: bool,
}

pub(super) enum Way {
    Network(Rendezvous),
    /// A transport on the host's memory, which is closed afterwards.
    Carrier(Box<dyn Transport>),
}

impl Exchange {
    pub(super) fn new(rank: usize, size: usize, way: Way) -> Exchange {
        Exchange { rank, size, way, waiting: Waiting::default(), is_among_threads: false }
    }

    /// One for each of `size` ranks in this process, in the order of rank.
    pub fn among_threads(size: usize) -> Vec<Exchange> {
        let carriers = threads(size).into_iter().map(Way::Carrier).enumerate();
        let is_among_threads = size > 1;
        carriers
            .map(|(rank, way)| Exchange { is_among_threads, ..Exchange::new(rank, size, way) })
            .collect()
    }

    /// This rank's number, from 0.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Returns rank 0's `message`; on rank 0, once all have it. Each rank calls this once, with its
    /// device and a message of the same length.
    ///
    /// # Panics
    /// If the message has over 1024 bytes.
    #[track_caller]
    pub fn share(&self, message: &[u8], device: &Device) -> Result<Vec<u8>> {
        assert!(message.len() <= MOST_BYTES, "a start-up message has at most {MOST_BYTES} bytes");
        let mut output = message.to_vec();
        match &self.way {
            Way::Carrier(carrier) => {
                carrier.connect(device)?;
                let operation = Operation::of_bytes(Pattern::Broadcast(0), message.len());
                carrier.run(operation, Buffers::Host { input: message, output: &mut output })?;
                carrier.close()?;
            }
            Way::Network(rendezvous) => {
                let share = if rendezvous.is_store { store::share } else { port::share };
                share(rendezvous, &mut output, &self.waiting).map_err(|error| {
                    let Rendezvous { host, port, .. } = rendezvous;
                    failure(format!("the exchange at {host}:{port}: {error}"))
                })?;
                lock(&self.waiting.awaited).clear();
            }
        }
        Ok(output)
    }

    /// The ranks that [`Exchange::share`] is known to wait for.
    pub fn awaited(&self) -> Vec<usize> {
        match &self.way {
            Way::Carrier(carrier) => carrier.awaited(),
            Way::Network(_) => lock(&self.waiting.awaited).clone(),
        }
    }

    /// Fails once a rank of the same process has cancelled, even after [`Exchange::share`]. This
    /// never waits.
    pub fn check(&self) -> Result<()> {
        match &self.way {
            Way::Carrier(carrier) => carrier.check(),
            Way::Network(_) => Ok(()),
        }
    }

    /// Makes [`Exchange::share`] give up. Any thread may call it.
    pub fn cancel(&self, cause: &Error) {
        match &self.way {
            Way::Carrier(carrier) => carrier.abort(cause),
            Way::Network(_) => self.waiting.cancel(),
        }
    }
}

impl fmt::Debug for Exchange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Exchange(rank {} of {})", self.rank, self.size)
    }
}
