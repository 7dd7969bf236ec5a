//! The NVIDIA driver: its GPUs, and owned contexts, streams, events and pinned memory.
//!
//! Every call in this crate needs a [`Card`], which exists only once the driver is known to have
//! CUDA 12, and with it each function that we use. Calls go through `call!` or `status!`: cudarc's
//! own functions would load another copy of the driver.

use std::ffi::{CStr, c_int};
use std::ptr::{null, null_mut};
use std::sync::OnceLock;

use cudarc::driver::sys::{self, CUdevice_attribute::*, CUevent_flags::*, CUresult};
use rushlight_ir::backend::DeviceInfo;
use rushlight_ir::{Error, Result};

use crate::kernels::Gpu;
pub(crate) use crate::libraries::driver::status;
use crate::libraries::driver::{ADVICE, Driver};

/// An address in device memory.
pub(crate) type Address = sys::CUdeviceptr;

/// Calls a driver function, and turns its failure into an error that names it.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::driver::check(
            stringify!($function),
            $crate::driver::status!($function($($argument),*)),
        )
    };
}
pub(crate) use call;

pub(crate) fn check(function: &str, status: CUresult) -> Result<()> {
    if status == CUresult::CUDA_SUCCESS {
        return Ok(());
    }
    let mut text = null();
    // SAFETY: the driver stores a static C string or null.
    let text = unsafe {
        status!(cuGetErrorString(status, &mut text));
        if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) }
    };
    let (text, code) = (text.to_string_lossy(), status as u32);
    Err(Error::Failed(format!(
        "the NVIDIA driver reported \"{text}\" (error {code} in {function})"
    )))
}

/// An opaque handle of NVIDIA's libraries, none of which is tied to the thread that made it.
pub(crate) struct Raw<T>(pub *mut T);

impl<T> Clone for Raw<T> {
    fn clone(&self) -> Raw<T> {
        *self
    }
}

impl<T> Copy for Raw<T> {}

// SAFETY: we never dereference the pointer, and the libraries take it from any thread.
unsafe impl<T> Send for Raw<T> {}
// SAFETY: sharing only copies the pointer. The owners of handles that forbid concurrent use keep
// them behind a lock.
unsafe impl<T> Sync for Raw<T> {}

impl<T> Raw<T> {
    /// The handle that `create` stores.
    pub fn new(create: impl FnOnce(*mut *mut T) -> Result<()>) -> Result<Raw<T>> {
        let mut handle = null_mut();
        create(&mut handle)?;
        Ok(Raw(handle))
    }
}

/// A GPU as the driver describes it.
pub(crate) struct Card {
    pub info: DeviceInfo,
    pub gpu: Gpu,
    pub memory_bytes: usize,
    pub has_memory_pools: bool,
    /// The newest CUDA that the driver supports, as (major, minor).
    pub driver_version: (u32, u32),
    pub device: sys::CUdevice,
}

pub(crate) fn is_installed() -> bool {
    Driver::get().is_ok()
}

/// The machine's GPUs: at least one.
pub(crate) fn cards() -> Result<&'static [Card]> {
    static CARDS: OnceLock<Result<Vec<Card>>> = OnceLock::new();
    let cards = CARDS.get_or_init(|| {
        find_cards().map_err(|error| match error {
            Error::Failed(cause) => Error::Unavailable(format!(
                "CUDA did not start: {cause}. Check `nvidia-smi` and CUDA_VISIBLE_DEVICES, or use \
                 the CPU."
            )),
            other => other,
        })
    });
    cards.as_deref().map_err(Error::clone)
}

fn find_cards() -> Result<Vec<Card>> {
    let version = Driver::get()?.version;
    if version.0 < 12 {
        return Err(Error::Unavailable(format!(
            "the NVIDIA driver supports CUDA {}.{}, and 12 is needed. {ADVICE}",
            version.0, version.1
        )));
    }
    let mut count = 0;
    // SAFETY: `count` is a valid place for the result.
    unsafe {
        call!(cuInit(0))?;
        call!(cuDeviceGetCount(&mut count))?;
    }
    if count == 0 {
        return Err(Error::Failed("the NVIDIA driver shows no GPU".into()));
    }
    (0..count).map(|ordinal| describe(ordinal, version)).collect()
}

fn describe(ordinal: c_int, driver_version: (u32, u32)) -> Result<Card> {
    let (mut device, mut memory_bytes, mut name) = (0, 0, [0u8; 256]);
    // SAFETY: each pointer is a valid place for its result, and the name's last byte stays 0.
    unsafe {
        call!(cuDeviceGet(&mut device, ordinal))?;
        call!(cuDeviceTotalMem_v2(&mut memory_bytes, device))?;
        call!(cuDeviceGetName(name.as_mut_ptr().cast(), 255, device))?;
    }
    let attribute = |attribute| {
        let mut value = 0;
        // SAFETY: `value` is a valid place for the result.
        unsafe { call!(cuDeviceGetAttribute(&mut value, attribute, device)) }.map(|()| value as u32)
    };
    let gpu = Gpu {
        compute_capability: (
            attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
            attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
        ),
        multiprocessors: attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
        max_shared_bytes: attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?
            as usize,
    };
    let integrated = attribute(CU_DEVICE_ATTRIBUTE_INTEGRATED)? != 0;
    let info = DeviceInfo {
        id: format!("cuda:{ordinal}"),
        other_ids: Vec::new(),
        name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into(),
        backend: "cuda",
        vendor: Some("NVIDIA".into()),
        kind: if integrated { "integrated" } else { "discrete" },
        memory_bytes: Some(memory_bytes),
        fast_bf16: gpu.compute_capability >= (8, 0),
        compute_capability: Some(gpu.compute_capability),
    };
    let has_memory_pools = attribute(CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED)? != 0;
    Ok(Card { info, gpu, memory_bytes, has_memory_pools, driver_version, device })
}

/// A GPU's primary context. It lasts as long as the process, as it does in NVIDIA's own runtime.
#[derive(Clone, Copy)]
pub(crate) struct Context {
    raw: Raw<sys::CUctx_st>,
    pub card: &'static Card,
}

impl Context {
    pub fn retain(card: &'static Card) -> Result<Context> {
        // SAFETY: the device came from the driver.
        let raw = Raw::new(|out| unsafe { call!(cuDevicePrimaryCtxRetain(out, card.device)) })?;
        Ok(Context { raw, card })
    }

    /// Makes this the calling thread's context. Every entry point of the crate starts with it.
    pub fn bind(self) -> Result<()> {
        // SAFETY: the context is never released.
        unsafe { call!(cuCtxSetCurrent(self.raw.0)) }
    }

    /// Runs `release` in this context, for a `Drop`: nobody could act on its failure.
    pub fn release(self, release: impl FnOnce() -> Result<()>) {
        if let Err(error) = self.bind().and_then(|()| release()) {
            log::debug!("could not release a CUDA resource: {error}");
        }
    }
}

/// A queue of work that never waits for the default stream.
pub(crate) struct Stream {
    raw: Raw<sys::CUstream_st>,
    pub context: Context,
}

impl Stream {
    pub fn new(context: Context) -> Result<Stream> {
        Stream::with_priority(context, 0)
    }

    /// A stream whose kernels start before those that wait in ordinary streams and graphs.
    pub fn urgent(context: Context) -> Result<Stream> {
        // Lower is more urgent, and the driver clamps it to the GPU's range.
        Stream::with_priority(context, -100)
    }

    fn with_priority(context: Context, priority: c_int) -> Result<Stream> {
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: `out` is a valid place for the handle.
        let raw =
            Raw::new(|out| unsafe { call!(cuStreamCreateWithPriority(out, flags, priority)) })?;
        Ok(Stream { raw, context })
    }

    pub fn raw(&self) -> sys::CUstream {
        self.raw.0
    }

    /// False after a fault that spoils the context, which the driver then reports from every call.
    pub fn is_healthy(&self) -> bool {
        // SAFETY: the stream is live.
        let status = unsafe { status!(cuStreamQuery(self.raw())) };
        matches!(status, CUresult::CUDA_SUCCESS | CUresult::CUDA_ERROR_NOT_READY)
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is live.
        unsafe { call!(cuStreamSynchronize(self.raw())) }
    }

    /// Holds back the work that follows until `event` is reached, which may be of another GPU.
    pub fn wait_for(&self, event: &Event) -> Result<()> {
        // SAFETY: both handles are live.
        unsafe { call!(cuStreamWaitEvent(self.raw(), event.raw(), 0)) }
    }

    /// Queues a copy within the device, or between it and pinned memory.
    ///
    /// # Safety
    /// Both ranges must be allocated until the copy has run, and must not overlap.
    pub unsafe fn copy(&self, from: Address, to: Address, bytes: usize) -> Result<()> {
        if bytes == 0 {
            return Ok(());
        }
        // SAFETY: the caller vouches for the ranges.
        unsafe { call!(cuMemcpyAsync(to, from, bytes, self.raw())) }
    }

    /// Queues setting every byte of a range.
    ///
    /// # Safety
    /// The range must be allocated until that has run.
    pub unsafe fn fill(&self, to: Address, bytes: usize, byte: u8) -> Result<()> {
        // SAFETY: the caller vouches for the range.
        unsafe { call!(cuMemsetD8Async(to, byte, bytes, self.raw())) }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: the stream is ours, and the driver lets its queued work finish.
        self.context.release(|| unsafe { call!(cuStreamDestroy_v2(self.raw())) });
    }
}

/// A point in a stream. One that was never recorded counts as reached.
pub(crate) struct Event {
    raw: Raw<sys::CUevent_st>,
    context: Context,
}

impl Event {
    /// An event whose waiter spins, and so wakes soonest.
    pub fn spinning(context: Context) -> Result<Event> {
        Event::new(context, CU_EVENT_DISABLE_TIMING as u32)
    }

    /// An event whose waiter leaves its core to others.
    pub fn sleeping(context: Context) -> Result<Event> {
        Event::new(context, CU_EVENT_DISABLE_TIMING as u32 | CU_EVENT_BLOCKING_SYNC as u32)
    }

    /// An event that notes when it is reached.
    pub fn timed(context: Context) -> Result<Event> {
        Event::new(context, CU_EVENT_DEFAULT as u32)
    }

    fn new(context: Context, flags: u32) -> Result<Event> {
        // SAFETY: `out` is a valid place for the handle.
        let raw = Raw::new(|out| unsafe { call!(cuEventCreate(out, flags)) })?;
        Ok(Event { raw, context })
    }

    pub fn raw(&self) -> sys::CUevent {
        self.raw.0
    }

    pub fn record(&self, stream: &Stream) -> Result<()> {
        // SAFETY: both handles are live.
        unsafe { call!(cuEventRecord(self.raw.0, stream.raw())) }
    }

    /// Whether [`Event::wait`] would return at once, as it also does with an error.
    pub fn is_reached(&self) -> bool {
        // SAFETY: the event is live.
        unsafe { status!(cuEventQuery(self.raw.0)) != CUresult::CUDA_ERROR_NOT_READY }
    }

    pub fn wait(&self) -> Result<()> {
        // SAFETY: the event is live.
        unsafe { call!(cuEventSynchronize(self.raw.0)) }
    }

    /// The time between two timed events that have been reached.
    pub fn milliseconds_since(&self, start: &Event) -> Result<f32> {
        type Elapsed = unsafe extern "C" fn(*mut f32, sys::CUevent, sys::CUevent) -> CUresult;
        let mut milliseconds = 0.0;
        // SAFETY: the events are live, and the type is that of cuda.h. cudarc binds only a later
        // form of this function, which drivers before CUDA 12.8 lack.
        let status = unsafe {
            let elapsed = sys::culib().get::<Elapsed>("cuEventElapsedTime");
            let elapsed = elapsed.map_err(|error| Error::Failed(error.to_string()))?;
            elapsed(&mut milliseconds, start.raw.0, self.raw.0)
        };
        check("cuEventElapsedTime", status).map(|()| milliseconds)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is ours, and may be destroyed before it is reached.
        self.context.release(|| unsafe { call!(cuEventDestroy_v2(self.raw.0)) });
    }
}

/// Host memory that the GPU can copy to and from on its own. Its owner waits for those copies.
pub(crate) struct Pinned {
    start: Raw<u8>,
    context: Context,
}

impl Pinned {
    pub fn new(context: Context, bytes: usize) -> Result<Pinned> {
        // SAFETY: `out` is a valid place for a pointer.
        let start = Raw::<u8>::new(|out| unsafe { call!(cuMemHostAlloc(out.cast(), bytes, 0)) })?;
        Ok(Pinned { start, context })
    }

    pub fn start(&self) -> *mut u8 {
        self.start.0
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: the memory is ours, and no copy uses it any more.
        self.context.release(|| unsafe { call!(cuMemFreeHost(self.start().cast())) });
    }
}
