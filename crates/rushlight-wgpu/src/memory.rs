//! Buffers of any size, made of pages that each fit one binding.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

use rushlight_ir::backend::{Buffer, MemoryUse};
use rushlight_ir::{Error, Result};
use wgpu::BufferUsages;

use crate::queue::{Queue, failed};
use crate::shaders::QUAD_BYTES;

/// What a device of unknown size is taken not to have.
const UNKNOWN_CAPACITY: u64 = 256 << 30;

pub(crate) const STORAGE: BufferUsages =
    BufferUsages::STORAGE.union(BufferUsages::COPY_SRC).union(BufferUsages::COPY_DST);

/// A device's memory.
pub(crate) struct Memory {
    pub queue: Queue,
    pub page_bytes: usize,
    capacity: u64,
    live: AtomicUsize,
    peak: AtomicUsize,
    allocations: AtomicU64,
}

pub(crate) struct Allocation {
    /// No other allocation of the device has had it.
    pub id: u64,
    pub pages: Vec<wgpu::Buffer>,
    bytes: usize,
    memory: Arc<Memory>,
}

impl Memory {
    pub fn new(queue: Queue, page_bytes: usize, capacity: Option<usize>) -> Arc<Memory> {
        let capacity = capacity.map_or(UNKNOWN_CAPACITY, |bytes| bytes as u64);
        let (live, peak, allocations) = Default::default();
        Arc::new(Memory { queue, page_bytes, capacity, live, peak, allocations })
    }

    pub fn usage(&self) -> MemoryUse {
        MemoryUse {
            live: self.live.load(Ordering::Relaxed),
            peak: self.peak.load(Ordering::Relaxed),
        }
    }

    /// Fails if `bytes` could not be had even on an empty device.
    pub fn check_capacity(&self, bytes: usize) -> Result<()> {
        if bytes as u64 > self.capacity || bytes > isize::MAX as usize {
            return Err(Error::OutOfMemory { requested: bytes, free: None });
        }
        Ok(())
    }

    pub fn allocate(self: &Arc<Self>, bytes: usize) -> Result<Allocation> {
        self.check_capacity(bytes)?;
        let free = self.capacity.saturating_sub(self.usage().live as u64);
        if bytes as u64 > free {
            return Err(Error::OutOfMemory { requested: bytes, free: usize::try_from(free).ok() });
        }
        let page = |start| self.buffer(self.page_bytes.min(bytes - start), STORAGE, bytes);
        let pages = (0..bytes).step_by(self.page_bytes).map(page).collect::<Result<_>>()?;
        let live = self.live.fetch_add(bytes, Ordering::Relaxed) + bytes;
        self.peak.fetch_max(live, Ordering::Relaxed);
        let id = self.allocations.fetch_add(1, Ordering::Relaxed);
        Ok(Allocation { id, pages, bytes, memory: self.clone() })
    }

    /// A buffer of at most a page, which is part of a request for `requested` bytes.
    pub fn buffer(
        &self,
        bytes: usize,
        usage: BufferUsages,
        requested: usize,
    ) -> Result<wgpu::Buffer> {
        let size = bytes.next_multiple_of(QUAD_BYTES) as u64;
        let descriptor =
            wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: false };
        let translate = |error| match error {
            wgpu::Error::OutOfMemory { .. } => Error::OutOfMemory { requested, free: None },
            error => failed(error),
        };
        let create =
            || self.queue.guard_with(|| self.queue.device.create_buffer(&descriptor), translate);
        create().or_else(|_| {
            self.queue.drain();
            create()
        })
    }

    /// The allocation behind `buffer`, if it is one of this device's with at least `bytes`.
    pub fn find<'a>(self: &Arc<Self>, buffer: &'a Buffer, bytes: usize) -> Result<&'a Allocation> {
        let found = buffer.downcast_ref::<Allocation>();
        found
            .filter(|found| Arc::ptr_eq(&found.memory, self) && bytes <= found.bytes)
            .ok_or_else(|| Error::Failed("a buffer is too small or of another device".into()))
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // Cached bind groups would keep the memory. wgpu frees it once submitted work has ended.
        self.pages.iter().for_each(wgpu::Buffer::destroy);
        self.memory.live.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}
