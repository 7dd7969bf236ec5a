//! Device memory, allocated and freed in the order of a device's queue so that neither waits.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use cudarc::driver::sys::{self, CUresult};
use rushlight_ir::backend::{Buffer, MemoryUse};
use rushlight_ir::plan::BUFFER_ALIGNMENT;
use rushlight_ir::{Error, Result};

use crate::driver::{Address, Context, Raw, Stream, call, check};

/// A device's stream, and the pool whose memory is reused in that stream's order.
pub(crate) struct Queue {
    pub stream: Stream,
    /// Some virtual GPUs have no pools. There, each free waits for the stream.
    pool: Option<Raw<sys::CUmemPoolHandle_st>>,
    live: AtomicUsize,
    peak: AtomicUsize,
}

impl Queue {
    pub fn new(context: Context) -> Result<Arc<Queue>> {
        let stream = Stream::new(context)?;
        let pool = context.card.has_memory_pools.then(|| create_pool(context)).transpose()?;
        Ok(Arc::new(Queue { stream, pool, live: AtomicUsize::new(0), peak: AtomicUsize::new(0) }))
    }

    pub fn context(&self) -> Context {
        self.stream.context
    }

    pub fn usage(&self) -> MemoryUse {
        MemoryUse { live: self.live.load(Relaxed), peak: self.peak.load(Relaxed) }
    }

    pub fn allocate(self: &Arc<Queue>, bytes: usize) -> Result<Allocation> {
        let address = match bytes {
            0 => 0,
            _ if bytes > self.context().card.memory_bytes => return Err(out_of_memory(bytes)),
            _ => self.reserve(bytes)?,
        };
        self.peak.fetch_max(self.live.fetch_add(bytes, Relaxed) + bytes, Relaxed);
        Ok(Allocation { address, bytes, queue: self.clone() })
    }

    fn reserve(&self, bytes: usize) -> Result<Address> {
        let rounded = bytes.next_multiple_of(BUFFER_ALIGNMENT);
        for _attempt in 0..2 {
            let mut address = 0;
            // SAFETY: `address` is a valid place for the result, and the handles are live.
            let status = unsafe {
                match self.pool {
                    Some(Raw(pool)) => {
                        sys::cuMemAllocFromPoolAsync(&mut address, rounded, pool, self.stream.raw())
                    }
                    None => sys::cuMemAlloc_v2(&mut address, rounded),
                }
            };
            if status != CUresult::CUDA_ERROR_OUT_OF_MEMORY {
                return check("an allocation", status).map(|()| address);
            }
            // Let the queued frees happen, and give up the pool's scattered free blocks.
            self.stream.synchronize()?;
            if let Some(Raw(pool)) = self.pool {
                // SAFETY: the pool is live.
                unsafe { call!(cuMemPoolTrimTo(pool, 0))? };
            }
        }
        Err(out_of_memory(bytes))
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        if let Some(Raw(pool)) = self.pool {
            // SAFETY: the pool is ours; the driver keeps it until the queued frees have happened.
            self.context().release(|| unsafe { call!(cuMemPoolDestroy(pool)) });
        }
    }
}

fn create_pool(context: Context) -> Result<Raw<sys::CUmemPoolHandle_st>> {
    // SAFETY: all zeros are valid properties, and the threshold is the `u64` that the driver reads.
    unsafe {
        let mut properties: sys::CUmemPoolProps = std::mem::zeroed();
        properties.allocType = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
        properties.location.type_ = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE;
        properties.location.id = context.card.device;
        let pool = Raw::new(|out| call!(cuMemPoolCreate(out, &properties)))?;
        // By default a pool returns its free memory to the system whenever the host waits.
        let threshold = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
        let mut keep = u64::MAX;
        call!(cuMemPoolSetAttribute(pool.0, threshold, (&raw mut keep).cast()))?;
        Ok(pool)
    }
}

fn out_of_memory(requested: usize) -> Error {
    Error::OutOfMemory { requested, free: free_bytes() }
}

/// The free memory of the GPU whose context is bound.
pub(crate) fn free_bytes() -> Option<usize> {
    let (mut free, mut total) = (0, 0);
    // SAFETY: both pointers are valid places for a result.
    let known = unsafe { call!(cuMemGetInfo_v2(&mut free, &mut total)) }.is_ok();
    known.then_some(free)
}

/// Device memory. Work queued before it is dropped may still use it.
pub(crate) struct Allocation {
    pub address: Address,
    bytes: usize,
    queue: Arc<Queue>,
}

impl Allocation {
    /// The address of `buffer`, which must belong to `queue` and hold at least `bytes`.
    pub fn address_of(buffer: &Buffer, bytes: usize, queue: &Arc<Queue>) -> Result<Address> {
        match buffer.downcast_ref::<Allocation>() {
            Some(own) if Arc::ptr_eq(&own.queue, queue) && own.bytes >= bytes => Ok(own.address),
            _ => Err(Error::Failed(format!("expected a buffer of {bytes} bytes on this device"))),
        }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if self.bytes == 0 {
            return;
        }
        let queue = &self.queue;
        queue.live.fetch_sub(self.bytes, Relaxed);
        // SAFETY: the memory is ours, and is freed after all the work that was queued on it.
        queue.context().release(|| unsafe {
            match queue.pool {
                Some(_) => call!(cuMemFreeAsync(self.address, queue.stream.raw())),
                None => queue.stream.synchronize().and_then(|()| call!(cuMemFree_v2(self.address))),
            }
        });
    }
}
