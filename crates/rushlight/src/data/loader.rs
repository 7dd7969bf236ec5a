//! The loader, and its position.

use std::fmt;
use std::sync::Arc;

use serde::Deserialize;
use serde_json::{Value, json};

use super::Dataset;
use super::order::{Order, Position};
use super::workers::{Batch, Workers, make_batch};
use crate::error::invalid;
use crate::{Device, Result};

/// The version of what [`DataLoader::tell`] returns, and of the order that it stands for.
const POSITION_FORMAT: u64 = 1;

/// An iterator over the batches of a [`Dataset`]. It returns `None` at the end of each epoch, and
/// then starts on the next.
///
/// A sample's error takes the place of its batch, and the loader goes on behind it. A worker's panic
/// continues on the thread that asks for its batch.
pub struct DataLoader<D: Dataset> {
    dataset: Arc<D>,
    device: Device,
    order: Order,
    at: Position,
    worker_count: usize,
    prefetch: usize,
    /// They are at `at`, or at the next epoch if this one has no batch left.
    workers: Option<Workers<D>>,
}

impl<D: Dataset> DataLoader<D> {
    /// A loader that goes through `dataset` in order, on the caller's thread.
    ///
    /// # Panics
    /// If `batch_size` is 0.
    #[track_caller]
    pub fn new(dataset: D, batch_size: usize, device: &Device) -> DataLoader<D> {
        assert!(batch_size > 0, "a batch needs at least one sample");
        let (len, shuffles, drops_last) = (dataset.len(), false, false);
        DataLoader {
            dataset: Arc::new(dataset),
            device: device.clone(),
            order: Order { len, batch_size, seed: 0, shuffles, drops_last, rank: 0, ranks: 1 },
            at: Position::default(),
            worker_count: 0,
            prefetch: 2,
            workers: None,
        }
    }

    /// Whether each epoch has a random order of its own.
    #[must_use]
    pub fn shuffle(self, shuffles: bool) -> DataLoader<D> {
        DataLoader { order: Order { shuffles, ..self.order }, workers: None, ..self }
    }

    /// The seed of the order and of the samples' generators: 0 by default, and the same on all ranks.
    #[must_use]
    pub fn seed(self, seed: u64) -> DataLoader<D> {
        DataLoader { order: Order { seed, ..self.order }, workers: None, ..self }
    }

    /// Whether an epoch ends before a batch that would not be full on every rank.
    #[must_use]
    pub fn drop_last(self, drops_last: bool) -> DataLoader<D> {
        DataLoader { order: Order { drops_last, ..self.order }, workers: None, ..self }
    }

    /// Yields only the share of one of `ranks` processes. Together, their batches hold what those of
    /// one loader with `ranks` times the batch size would.
    ///
    /// All ranks get equally many batches. For that, if an epoch ends with fewer samples than there
    /// are ranks, those left over repeat one.
    ///
    /// # Panics
    /// If `rank` is not below `ranks`.
    #[must_use]
    #[track_caller]
    pub fn shard(self, rank: usize, ranks: usize) -> DataLoader<D> {
        assert!(rank < ranks, "there is no rank {rank} among {ranks}");
        DataLoader { order: Order { rank, ranks, ..self.order }, workers: None, ..self }
    }

    /// How many threads make batches ahead of time. On CUDA they also copy them to the device.
    #[must_use]
    pub fn workers(self, worker_count: usize) -> DataLoader<D> {
        DataLoader { worker_count, workers: None, ..self }
    }

    /// How many batches each worker may be ahead: 2 by default.
    ///
    /// # Panics
    /// If `batches` is 0.
    #[must_use]
    #[track_caller]
    pub fn prefetch(self, batches: usize) -> DataLoader<D> {
        assert!(batches > 0, "a worker is at least one batch ahead; use no workers instead");
        DataLoader { prefetch: batches, workers: None, ..self }
    }

    /// The data set.
    pub fn dataset(&self) -> &D {
        &self.dataset
    }

    /// The number of batches in a whole epoch.
    pub fn batches_per_epoch(&self) -> usize {
        self.order.batches_left(Position::default())
    }

    /// How many epochs have ended.
    pub fn epoch(&self) -> usize {
        self.at.epoch
    }

    /// The place behind the last batch that was yielded, for
    /// [`Checkpoints::save`](crate::checkpoint::Checkpoints::save). It is the same on all ranks.
    pub fn tell(&self) -> Value {
        let (Position { epoch, samples }, Order { len, seed, shuffles, .. }) =
            (self.at, self.order);
        json!({
            "format": POSITION_FORMAT, "epoch": epoch, "samples": samples,
            "len": len, "seed": seed, "shuffle": shuffles,
        })
    }

    /// Continues from a position of [`DataLoader::tell`]. The batch size, ranks and workers may have changed
    /// since; another length, seed or shuffling is an error.
    pub fn seek(&mut self, position: &Value) -> Result<()> {
        #[derive(Deserialize)]
        struct Saved {
            epoch: u32,
            samples: usize,
        }
        let own = self.tell();
        let malformed = || invalid(format!("{position} is not the position of a DataLoader"));
        for key in ["format", "len", "seed", "shuffle"] {
            let saved = position.get(key).ok_or_else(malformed)?;
            if *saved != own[key] {
                let own = &own[key];
                return Err(invalid(format!(
                    "the saved position has the {key} {saved}, but the loader has {own}"
                )));
            }
        }
        let saved = Saved::deserialize(position).ok().filter(|at| at.samples <= self.order.len);
        let Saved { epoch, samples } = saved.ok_or_else(malformed)?;
        (self.at, self.workers) = (Position { epoch: epoch as usize, samples }, None);
        Ok(())
    }

    fn batch_at(&mut self, at: Position) -> Result<Batch<D>> {
        let DataLoader { dataset, device, order, worker_count, prefetch, .. } = self;
        let workers = match self.workers.take() {
            Some(workers) => workers,
            None if *worker_count == 0 => {
                return make_batch(&**dataset, order, at, device, || true);
            }
            None => Workers::start(dataset, *order, at, device, [*worker_count, *prefetch])?,
        };
        let (batch, workers) = workers.take();
        self.workers = Some(workers);
        batch
    }
}

impl<D: Dataset> Iterator for DataLoader<D> {
    type Item = Result<Batch<D>>;

    fn next(&mut self) -> Option<Self::Item> {
        let at = self.at;
        if self.order.batches_left(at) == 0 {
            self.at = Position { epoch: at.epoch + 1, samples: 0 };
            return None;
        }
        self.at = self.order.after(at);
        Some(self.batch_at(at))
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        let left = self.order.batches_left(self.at);
        (left, Some(left))
    }
}

impl<D: Dataset> fmt::Debug for DataLoader<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("DataLoader");
        fields.field("order", &self.order).field("at", &self.at).finish_non_exhaustive()
    }
}
