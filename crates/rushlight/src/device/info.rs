//! Descriptions of a device.

use rushlight_ir::backend::{self, MemoryUse};

use crate::DType;

/// What a device is.
#[derive(Clone, Debug)]
pub struct DeviceInfo(pub(super) backend::DeviceInfo);

impl DeviceInfo {
    /// What [`Device::open`](crate::Device::open) takes to open it, such as `cpu`, `cuda:0` or
    /// `vulkan:0`.
    pub fn id(&self) -> &str {
        &self.0.id
    }

    /// The ids of the same card under its other graphics APIs.
    ///
    /// Only [`Device::list`](crate::Device::list) loads every API, so only it fills these in.
    pub fn other_ids(&self) -> &[String] {
        &self.0.other_ids
    }

    /// The product name.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The back end that drives it: `cpu`, `cuda` or `wgpu`.
    pub fn backend(&self) -> &str {
        self.0.backend
    }

    /// What the back end calls: `cpu`, `cuda`, `vulkan`, `metal`, `dx12`, `gl` or `webgpu`.
    pub fn api(&self) -> &str {
        self.id().split_once(':').map_or(self.id(), |(api, _)| api)
    }

    /// The maker, if known.
    pub fn vendor(&self) -> Option<&str> {
        self.0.vendor.as_deref()
    }

    /// What sort of hardware it is: `cpu`, `discrete`, `integrated`, `virtual`, `software` (a
    /// graphics API that runs on the CPU) or `unknown`.
    pub fn kind(&self) -> &str {
        self.0.kind
    }

    /// Its memory, if known.
    pub fn memory_bytes(&self) -> Option<u64> {
        self.0.memory_bytes.map(|bytes| bytes as u64)
    }

    /// The (major, minor) version of a CUDA device's hardware, such as (9, 0) for an H100.
    pub fn compute_capability(&self) -> Option<(u32, u32)> {
        self.0.compute_capability
    }

    /// The type to give [`autocast`](crate::autocast): bf16 where that is faster, else f32.
    pub fn preferred_dtype(&self) -> DType {
        if self.0.fast_bf16 { DType::BF16 } else { DType::F32 }
    }

    /// The same, but f16 on a GPU such as the T4, whose tensor cores take only that. Training in f16
    /// needs a [`LossScale`](crate::optim::LossScale).
    pub fn fastest_dtype(&self) -> DType {
        let has_tensor_cores = self.0.compute_capability >= Some((7, 5));
        if has_tensor_cores && !self.0.fast_bf16 { DType::F16 } else { self.preferred_dtype() }
    }
}

/// Counts of a device's plans and memory.
#[derive(Clone, Copy, Debug)]
pub struct Stats {
    pub(super) plan_hits: u64,
    pub(super) plan_misses: u64,
    pub(super) memory: MemoryUse,
    pub(super) host_bytes: usize,
}

impl Stats {
    /// The flushes that replayed a plan.
    pub fn plan_hits(&self) -> u64 {
        self.plan_hits
    }

    /// The flushes that compiled a plan.
    pub fn plan_misses(&self) -> u64 {
        self.plan_misses
    }

    /// The memory in variables, evaluated tensors and the arena, which holds library workspaces too.
    pub fn live_bytes(&self) -> u64 {
        self.memory.live as u64
    }

    /// The memory in variables that wait [on the host](crate::on_host).
    pub fn host_bytes(&self) -> u64 {
        self.host_bytes as u64
    }

    /// The most that [`Stats::live_bytes`] has been.
    pub fn peak_bytes(&self) -> u64 {
        self.memory.peak as u64
    }
}
