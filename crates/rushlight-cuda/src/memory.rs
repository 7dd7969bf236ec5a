//! Device memory, allocated and freed in the order of a stream so that neither waits.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};

use cudarc::driver::sys::{self, CUresult};
use rushlight_ir::backend::{Buffer, MemoryUse};
use rushlight_ir::plan::BUFFER_ALIGNMENT;
use rushlight_ir::{Error, Result};

use crate::driver::{Address, Context, Event, Pinned, Raw, Stream, call, check, status};
use crate::ordering::{Access, Point, Uses};
use crate::threads::lock;

type Pool = Raw<sys::CUmemPoolHandle_st>;

/// The pool grows by blocks of this size. Under a limit, it gets no larger buffer.
const LARGE_BYTES: usize = 32 << 20;

/// A device's streams, and the pool whose memory is reused in their order.
pub(crate) struct Queue {
    main: Arc<Stream>,
    others: Mutex<Vec<Weak<Stream>>>,
    selected: Mutex<Option<Arc<Stream>>>,
    /// Some virtual GPUs have no pools. There, each free waits for the buffer's uses.
    pool: Option<Pool>,
    live: AtomicUsize,
    peak: AtomicUsize,
    /// What buffers may take, with the blocks that the pool keeps.
    limit: AtomicUsize,
    /// The part of `live` that is not from the pool.
    unpooled: AtomicUsize,
}

impl Queue {
    pub fn new(context: Context) -> Result<Arc<Queue>> {
        let main = Arc::new(Stream::new(context)?);
        let pool = if context.card.has_memory_pools { Some(create_pool(context)?) } else { None };
        let (others, selected, live, peak, unpooled) = Default::default();
        let limit = context.card.memory_bytes.into();
        Ok(Arc::new(Queue { main, others, selected, pool, live, peak, limit, unpooled }))
    }

    pub fn context(&self) -> Context {
        self.main.context
    }

    /// The stream that work goes to now.
    pub fn stream(&self) -> Arc<Stream> {
        lock(&self.selected).as_ref().unwrap_or(&self.main).clone()
    }

    pub fn select(&self, stream: Option<Arc<Stream>>) {
        *lock(&self.selected) = stream;
    }

    pub fn add_stream(&self, stream: Stream) -> Arc<Stream> {
        let (stream, mut others) = (Arc::new(stream), lock(&self.others));
        others.retain(|other| other.strong_count() > 0);
        others.push(Arc::downgrade(&stream));
        stream
    }

    /// Has the selected stream wait for all that the others have been given.
    pub fn join_streams(&self) -> Result<()> {
        let stream = self.stream();
        let others: Vec<_> = lock(&self.others).iter().filter_map(Weak::upgrade).collect();
        let all = others.iter().chain([&self.main]);
        all.filter(|other| !Arc::ptr_eq(other, &stream))
            .try_for_each(|other| stream.wait_for(&Point::record(other, false)?.event))
    }

    pub fn usage(&self) -> MemoryUse {
        MemoryUse { live: self.live.load(Relaxed), peak: self.peak.load(Relaxed) }
    }

    pub fn limit(&self, bytes: usize) {
        self.limit.store(bytes.min(self.context().card.memory_bytes), Relaxed);
    }

    /// What a passing copy may take. The steps that follow need some of the memory too.
    pub fn spare_bytes(&self) -> usize {
        (self.limit.load(Relaxed) / 4 * 3).saturating_sub(self.usage().live)
    }

    /// What the pool has of the driver and no buffer takes.
    pub fn idle_bytes(&self) -> usize {
        let Some(Raw(pool)) = self.pool else { return 0 };
        let mut bytes = 0u64;
        let reserved = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT;
        // SAFETY: the pool is live, and the attribute is a `u64`. A failure leaves 0.
        unsafe { status!(cuMemPoolGetAttribute(pool, reserved, (&raw mut bytes).cast())) };
        (bytes as usize + self.unpooled.load(Relaxed)).saturating_sub(self.usage().live)
    }

    pub fn allocate_on_host(self: &Arc<Queue>, bytes: usize) -> Result<Allocation> {
        let pinned = Pinned::new(self.context(), bytes.max(1)).map_err(|error| {
            let gigabytes = bytes as f64 / 1e9;
            Error::Unsupported(format!("the host cannot pin {gigabytes:.2} GB more: {error}"))
        })?;
        // With unified addresses, the GPU reaches pinned memory where the host does.
        let address = pinned.start().expose_provenance() as Address;
        let uses = Mutex::new(Uses::new(Point::record(&self.stream(), false)?));
        Ok(Allocation {
            address,
            bytes,
            uses,
            origin: Origin::Host { _memory: pinned },
            queue: self.clone(),
        })
    }

    pub fn allocate(self: &Arc<Queue>, bytes: usize) -> Result<Allocation> {
        let stream = self.stream();
        let event = Event::spinning(self.context())?;
        let (all, limit) = (self.context().card.memory_bytes, self.limit.load(Relaxed));
        // One small buffer in a large freed block would keep the pool from giving any of it back.
        let pool = if bytes < LARGE_BYTES || limit == all { self.pool } else { None };
        if pool.is_none()
            && limit < all
            && bytes.saturating_add(self.usage().live + self.idle_bytes()) > limit
        {
            self.trim(&stream)?;
        }
        let address = match bytes {
            0 => 0,
            _ if bytes > all => return Err(out_of_memory(bytes)),
            _ => self.reserve(bytes, pool, &stream)?,
        };
        if pool.is_none() {
            self.unpooled.fetch_add(bytes, Relaxed);
        }
        let origin = if pool.is_some() { Origin::Pool } else { Origin::Driver };
        self.peak.fetch_max(self.live.fetch_add(bytes, Relaxed) + bytes, Relaxed);
        let recorded = event.record(&stream);
        let uses = Mutex::new(Uses::new(Arc::new(Point { stream, event })));
        recorded.and(Ok(Allocation { address, bytes, uses, origin, queue: self.clone() }))
    }

    fn reserve(&self, bytes: usize, pool: Option<Pool>, stream: &Stream) -> Result<Address> {
        let rounded = bytes.next_multiple_of(BUFFER_ALIGNMENT);
        for _attempt in 0..2 {
            let mut address = 0;
            // SAFETY: `address` is a valid place for the result, and the handles are live.
            let status = unsafe {
                match pool {
                    Some(Raw(pool)) => {
                        status!(cuMemAllocFromPoolAsync(&mut address, rounded, pool, stream.raw()))
                    }
                    None => status!(cuMemAlloc_v2(&mut address, rounded)),
                }
            };
            if status != CUresult::CUDA_ERROR_OUT_OF_MEMORY {
                return check("an allocation", status).map(|()| address);
            }
            self.trim(stream)?;
        }
        Err(out_of_memory(bytes))
    }

    /// Lets the queued frees happen, and gives up the pool's free blocks.
    fn trim(&self, stream: &Stream) -> Result<()> {
        self.join_streams()?;
        stream.synchronize()?;
        let Some(Raw(pool)) = self.pool else { return Ok(()) };
        // SAFETY: the pool is live.
        unsafe { call!(cuMemPoolTrimTo(pool, 0)) }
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

fn create_pool(context: Context) -> Result<Pool> {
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

enum Origin {
    Pool,
    Driver,
    Host { _memory: Pinned },
}

/// Memory that the device reaches. Work queued before it is dropped may still use it.
pub(crate) struct Allocation {
    pub address: Address,
    bytes: usize,
    uses: Mutex<Uses>,
    origin: Origin,
    queue: Arc<Queue>,
}

impl Allocation {
    /// What is behind `buffer`, which must belong to `queue` and hold at least `bytes`.
    pub fn of<'a>(buffer: &'a Buffer, bytes: usize, queue: &Arc<Queue>) -> Result<&'a Allocation> {
        match buffer.downcast_ref::<Allocation>() {
            Some(own) if Arc::ptr_eq(&own.queue, queue) && own.bytes >= bytes => Ok(own),
            _ => Err(Error::Failed(format!("expected a buffer of {bytes} bytes on this device"))),
        }
    }

    /// Waits until no stream uses it.
    pub fn wait_until_unused(&self) -> Result<()> {
        lock(&self.uses).last().iter().try_for_each(|point| point.event.wait())
    }

    fn free(&self) -> Result<()> {
        if matches!(self.origin, Origin::Driver) {
            self.queue.unpooled.fetch_sub(self.bytes, Relaxed);
            self.wait_until_unused()?;
            // SAFETY: the memory is ours, and unused.
            return unsafe { call!(cuMemFree_v2(self.address)) };
        }
        // The stream that used it last seldom has another to wait for.
        let uses = lock(&self.uses);
        let (last, others) = uses.last().split_last().expect("allocating is a use");
        others.iter().try_for_each(|other| last.stream.wait_for(&other.event))?;
        // SAFETY: the memory is ours, and is freed after all the work that was queued on it.
        unsafe { call!(cuMemFreeAsync(self.address, last.stream.raw())) }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if matches!(self.origin, Origin::Host { .. }) {
            self.queue.context().release(|| self.wait_until_unused());
        } else if self.bytes > 0 {
            self.queue.live.fetch_sub(self.bytes, Relaxed);
            self.queue.context().release(|| self.free());
        }
    }
}

/// Has `stream` wait for the uses on other streams that conflict with these.
pub(crate) fn await_others(stream: &Arc<Stream>, uses: &[(&Allocation, Access)]) -> Result<()> {
    let mut awaited: Vec<Arc<Point>> = Vec::new();
    for (allocation, access) in uses {
        let earlier = lock(&allocation.uses);
        for point in earlier.conflicts(*access).iter().filter(|point| !point.is_on(stream)) {
            if !awaited.iter().any(|other| Arc::ptr_eq(other, point)) {
                stream.wait_for(&point.event)?;
                awaited.push(point.clone());
            }
        }
    }
    Ok(())
}

/// Lets `queue_work` queue work on `stream` that makes these `uses`, and returns its end.
pub(crate) fn in_order(
    stream: &Arc<Stream>,
    uses: &[(&Allocation, Access)],
    queue_work: impl FnOnce() -> Result<()>,
) -> Result<Arc<Point>> {
    await_others(stream, uses)?;
    // Work that fails halfway has still used the buffers.
    let queued = queue_work();
    let end = Point::record(stream, false);
    if let Ok(end) = &end {
        for (allocation, access) in uses {
            lock(&allocation.uses).add(*access, end);
        }
    }
    queued.and(end)
}
