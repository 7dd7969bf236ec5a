//! What communicators need of a device with streams: foreign work in place, and copies of bytes.

use std::sync::Arc;

use rushlight_ir::Backend;
use rushlight_ir::streams::{Marker, Piece, Streams};

use super::Engine;
use super::node::{Data, Stored};
use crate::{Result, Tensor};

/// Bytes to copy from an offset in one tensor to an offset in another.
pub(crate) struct Part<'a> {
    pub from: (&'a Tensor, usize),
    pub to: (&'a Tensor, usize),
    pub bytes: usize,
}

impl Engine {
    /// Lets `queue` queue work on the stream that it is given, with the addresses of `input` and
    /// `output`, which may be one tensor. Returns the work's run and its end.
    ///
    /// An output that has memory is overwritten, so it must be one that no user holds.
    pub fn exchange(
        &mut self,
        (name, bytes): (&str, usize),
        input: Option<&Tensor>,
        output: Option<&Tensor>,
        queue: impl FnOnce(usize, [u64; 2]) -> Result<()>,
    ) -> Result<(u64, Arc<dyn Marker>)> {
        self.health.take_reports();
        let read = match input {
            Some(input) => vec![self.stored(input)?.buffer],
            None => Vec::new(),
        };
        let home = output.map(|output| self.memory_of(output)).transpose()?;
        let written = Vec::from_iter(home.as_ref().map(|home| home.buffer.clone()));
        if self.recorder.is_some() {
            // The profile's span should start after the wait for the buffers.
            let awaited = streams(&*self.backend).lend(&read, &written, Box::new(|_, _| {}));
            awaited.map_err(|error| self.error(error))?;
        }
        let mut queued = Ok(());
        let lent = self.copy(name, bytes, |backend| {
            let stream = streams(backend).handle();
            let launch = |read: &[u64], written: &[u64]| {
                queued = queue(stream, [read, written].map(|at| at.first().copied().unwrap_or(0)));
            };
            streams(backend).lend(&read, &written, Box::new(launch))
        });
        queued.and(lent.map_err(|error| self.error(error)))?;
        let run = self.health.next_run();
        if let Some((output, home)) = output.zip(home) {
            output.0.set_stored(Stored { run, ..home });
        }
        Ok((run, self.marker(false)?))
    }

    /// Queues the copies, whose targets must be tensors that no user holds yet.
    pub fn copy_parts(&mut self, name: &str, parts: &[Part<'_>]) -> Result<()> {
        self.health.take_reports();
        let mut pieces = Vec::with_capacity(parts.len());
        for &Part { from: (from, skipped), to: (to, offset), bytes } in parts {
            let (source, target) = (self.stored(from)?, self.memory_of(to)?);
            let buffer = target.buffer.clone();
            pieces.push(Piece { from: (source.buffer, skipped), to: (buffer, offset), bytes });
            to.0.set_stored(target);
        }
        let bytes = parts.iter().map(|part| part.bytes).sum();
        let queued = self.copy(name, bytes, |backend| streams(backend).copy(&pieces));
        queued.map_err(|error| self.error(error))
    }

    fn memory_of(&mut self, tensor: &Tensor) -> Result<Stored> {
        let data = tensor.0.state().data.clone();
        match data {
            Some(Data::Stored(stored)) => Ok(Stored { run: 0, ..stored }),
            _ => self.home_for(tensor),
        }
    }
}

fn streams(backend: &dyn Backend) -> &dyn Streams {
    backend.streams().expect("a transport on device memory has a device with streams")
}
