//! Keeping a device within some memory.

use crate::Device;

impl Device {
    /// Keeps what the process takes of the device within `bytes`, as the driver counts it. Past that,
    /// the device is out of memory. Plans from now on are [sized for](Self::size_plans_for) it.
    pub fn limit_memory(&self, bytes: u64) {
        self.limit_buffers(bytes.saturating_sub(self.overhead_bytes()));
        let is_less = self.info().memory_bytes().is_none_or(|all| bytes < all);
        self.size_plans_for(is_less.then_some(bytes));
    }

    /// Keeps [`Stats::live_bytes`](crate::Stats::live_bytes) within `bytes`, whatever else the process takes.
    pub fn limit_buffers(&self, bytes: u64) {
        let mut engine = self.engine();
        engine.buffer_limit = Some(saturated(bytes));
        engine.backend.limit_buffers(saturated(bytes));
    }

    /// What further tensors and plans could take, within the limit and beside other programs. It is
    /// `None` if there is no limit and the device does not tell its size.
    pub fn room_bytes(&self) -> Option<u64> {
        let engine = self.engine();
        let bounds = engine.backend.room_bytes().into_iter().chain(engine.room_under_limit());
        bounds.min().map(|bytes| bytes as u64)
    }

    /// What the driver counts for the process besides [`Stats::live_bytes`](crate::Stats::live_bytes).
    pub fn overhead_bytes(&self) -> u64 {
        self.engine().backend.overhead_bytes() as u64
    }

    /// Has plans divide their work as on a device of `bytes`, or with `None` as suits this one. It
    /// decides the chunks of a huge product, and so changes the rounding.
    pub fn size_plans_for(&self, bytes: Option<u64>) {
        self.engine().economy.memory_bytes = bytes.map(saturated);
    }

    /// Gives back the scratch memory of the steps so far. The next step takes what it needs.
    pub fn release_scratch(&self) {
        self.engine().scratch = Default::default();
    }

    /// Whether data can wait in the host's memory, as it can with CUDA on Linux. Where it cannot,
    /// [`on_host`](crate::on_host) and [`offload_activations`](Self::offload_activations) change nothing.
    pub fn can_offload(&self) -> bool {
        self.engine().backend.offloads()
    }

    /// Whether the tensors that [`recompute`](crate::recompute) starts from, and the results of
    /// attention, wait on the host for the backward pass. It changes no bit.
    pub fn offload_activations(&self, offloads: bool) {
        let mut engine = self.engine();
        engine.economy.offloads_activations = offloads && engine.backend.offloads();
    }
}

fn saturated(bytes: u64) -> usize {
    usize::try_from(bytes).unwrap_or(usize::MAX)
}
