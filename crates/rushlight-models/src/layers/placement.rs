//! Which of a network's weights wait on the host, decided as each layer is made.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rushlight::{DType, Device};

use crate::{ModelConfig, Savings};

/// Where no run plans the memory, a table waits on the host if it would take more than one part in so many of the room.
const LOOKUP_SHARE: u64 = 3;

pub(crate) struct Placement {
    savings: Savings,
    vocabulary: usize,
    is_tied: bool,
    /// Narrow weights without adapters are not trained.
    only_infers: bool,
    /// The weights of the linear layers so far, and those of them that are on the host.
    seen: AtomicU64,
    offloaded: AtomicU64,
}

impl Placement {
    pub fn of(config: &ModelConfig) -> Self {
        Self {
            savings: config.savings,
            vocabulary: config.vocabulary_size(),
            is_tied: config.architecture.weight_map().is_tied,
            only_infers: config.lora.is_none() && config.weights_dtype != DType::F32,
            seen: 0.into(),
            offloaded: 0.into(),
        }
    }

    /// A tied table would cross the bus whole in each pass, and not just the rows that are looked up.
    pub fn offloads_embedding(&self) -> bool {
        self.savings.offloads_all() || (self.savings.offloads_embedding && !self.is_tied)
    }

    pub fn offloads_lookup(&self, bytes: usize, device: &Device) -> bool {
        let crowds = || device.room_bytes().is_some_and(|room| bytes as u64 > room / LOOKUP_SHARE);
        self.savings.offloads_all()
            || self.savings.offloads_embedding
            || (self.only_infers && crowds())
    }

    pub fn offloads_linear(&self, inputs: usize, outputs: usize) -> bool {
        // The head is needed at the moment when the most is held.
        if self.savings.offloads_all() || outputs == self.vocabulary {
            return self.savings.offloads_all();
        }
        let count = inputs.saturating_mul(outputs) as u64;
        let seen = self.seen.fetch_add(count, Relaxed).saturating_add(count);
        let is_due = (self.offloaded.load(Relaxed) as f64 + count as f64 / 2.0)
            < self.savings.offloaded_share * seen as f64;
        self.offloaded.fetch_add(if is_due { count } else { 0 }, Relaxed);
        is_due
    }
}
