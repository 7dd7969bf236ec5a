//! Making batches, on the caller's thread or ahead of it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, sync_channel};
use std::thread::{Builder, JoinHandle};

use super::order::{Order, Position};
use super::{Collate, Dataset};
use crate::{Device, Error, ErrorKind, Result, StepOutput, Stream};

pub(super) type Batch<D> = <<D as Dataset>::Item as Collate>::Batch;

/// The batch at `at`. It is cut short, and of no use, once `is_wanted` says no.
pub(super) fn make_batch<D: Dataset>(
    dataset: &D,
    order: &Order,
    at: Position,
    device: &Device,
    is_wanted: impl Fn() -> bool,
) -> Result<Batch<D>> {
    let mut items = Vec::new();
    for index in order.indices(at) {
        let item = dataset.sample(index, &mut order.rng(at.epoch, index));
        let named = |error: Error| Error::new(error.kind(), format!("sample {index}: {error}"));
        items.push(item.map_err(named)?);
        if !is_wanted() {
            break;
        }
    }
    Collate::collate(items, device)
}

/// Threads that take turns at the batches, so that these arrive in order.
pub(super) struct Workers<D: Dataset> {
    queues: Vec<Receiver<Result<Batch<D>>>>,
    threads: Vec<JoinHandle<()>>,
    turn: usize,
    is_stopping: Arc<AtomicBool>,
}

impl<D: Dataset> Workers<D> {
    /// Starts `count` workers, each up to `prefetch` batches ahead.
    pub fn start(
        dataset: &Arc<D>,
        order: Order,
        first: Position,
        device: &Device,
        [count, prefetch]: [usize; 2],
    ) -> Result<Workers<D>> {
        // Only CUDA copies beside a step. Elsewhere a worker would just wait for the device.
        let overlaps = device.info().backend() == "cuda";
        let stream = if overlaps { Some(Stream::new("batches", device)?) } else { None };
        let (queues, threads, is_stopping) = Default::default();
        let mut workers = Workers { queues, threads, turn: 0, is_stopping };
        for number in 0..count {
            // The worker holds one more batch while it waits to send it.
            let (sender, queue) = sync_channel(prefetch - 1);
            let (dataset, device, stream) = (dataset.clone(), device.clone(), stream.clone());
            let is_stopping = workers.is_stopping.clone();
            let work = move || {
                let is_wanted = || !is_stopping.load(Ordering::Relaxed);
                for at in order.starts(first).skip(number).step_by(count) {
                    let batch = make_batch(&*dataset, &order, at, &device, is_wanted);
                    let batch = batch.and_then(|batch| upload(batch, stream.as_ref()));
                    if sender.send(batch).is_err() {
                        return;
                    }
                }
            };
            let thread = Builder::new().name(format!("loader {number}")).spawn(work);
            workers.threads.push(thread.map_err(|error| {
                Error::new(ErrorKind::Io, format!("cannot start a worker of the loader: {error}"))
            })?);
            workers.queues.push(queue);
        }
        Ok(workers)
    }

    /// The next batch and the workers, unless its worker panicked: then the panic goes on here.
    pub fn take(mut self) -> (Result<Batch<D>>, Workers<D>) {
        let Ok(batch) = self.queues[self.turn].recv() else {
            let ended = self.threads.swap_remove(self.turn).join();
            drop(self);
            std::panic::resume_unwind(ended.expect_err("only a panic ends a worker early"));
        };
        self.turn = (self.turn + 1) % self.queues.len();
        (batch, self)
    }
}

fn upload<B: StepOutput>(batch: B, stream: Option<&Stream>) -> Result<B> {
    if let Some(stream) = stream {
        let mut tensors = Vec::new();
        batch.tensors(&mut tensors);
        tensors.into_iter().try_for_each(|tensor| stream.upload(tensor))?;
    }
    Ok(batch)
}

/// Waits only for the sample that each worker is at.
impl<D: Dataset> Drop for Workers<D> {
    fn drop(&mut self) {
        self.is_stopping.store(true, Ordering::Relaxed);
        self.queues.clear();
        // A panic in a batch that nobody asked for is of no concern.
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }
}
