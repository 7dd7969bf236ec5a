//! The steps that a GPU takes together with other ranks.

use std::sync::Arc;

use rushlight_ir::Result;
use rushlight_ir::library::{Collective, Peers};
use rushlight_ir::streams::Marker;

use crate::driver::{Address, Stream};
use crate::ordering::Point;
use crate::transfer::Transfers;

pub(crate) struct Collectives<'a> {
    peers: &'a dyn Peers,
    /// The communicator's, or the run's own if the traffic goes through the host.
    pub stream: Arc<Stream>,
    transfers: &'a Transfers,
}

impl<'a> Collectives<'a> {
    pub fn new(peers: &'a dyn Peers, transfers: &'a Transfers) -> Collectives<'a> {
        let stream = match peers.queue() {
            Some(queue) => queue.clone().downcast().expect("a CUDA stream"),
            None => transfers.queue.stream(),
        };
        Collectives { peers, stream, transfers }
    }

    /// # Safety
    /// The addresses must hold the input and the output of `op` until the stream has run it.
    pub unsafe fn queue(&self, op: Collective, [from, to]: [Address; 2]) -> Result<()> {
        let Collectives { peers, stream, transfers } = self;
        if peers.queue().is_some() {
            let mark = || Ok(Point::record(stream, false)? as Arc<dyn Marker>);
            return peers.launch(op, stream.raw().expose_provenance(), [from, to], &mark);
        }
        stream.synchronize()?;
        // SAFETY: the caller vouches for both ranges, and the idle stream has written the first.
        unsafe {
            let output = peers.exchange(op, transfers.read(from, op.sizes()[0])?)?;
            transfers.upload(to, &output, stream)
        }
    }
}
