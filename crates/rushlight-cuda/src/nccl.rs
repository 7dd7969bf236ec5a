//! NCCL, loaded at run time. Its communicators are non-blocking, so that any wait can be given up.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::{null, null_mut, with_exposed_provenance_mut};
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering::SeqCst};
use std::sync::{Mutex, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use rushlight_ir::{DType, Error, Result};

use crate::driver::{self, Context};
use crate::libraries::{self, OLDEST_NCCL_AMONG_THREADS, Version, api};
use crate::threads::lock;

/// The size of what names a group of ranks.
pub const ID_BYTES: usize = 128;

const SUCCESS: u32 = 0;
const IN_PROGRESS: u32 = 7;
/// How long an abort waits for a call to leave NCCL. One that is stuck only leaves through the abort.
const STUCK_CALL: Duration = Duration::from_millis(500);
/// A launch takes less than this. Setting up connections takes far longer, and is slept through.
const SPIN: Duration = Duration::from_millis(2);

type Pointer = *mut c_void;

#[repr(C)]
struct Id([u8; ID_BYTES]);

/// `ncclConfig_t` as of 2.17. Later versions give the fields that it lacks their defaults.
#[repr(C)]
struct Config {
    size: usize,
    magic: u32,
    version: u32,
    blocking: c_int,
    /// The cluster size, and the fewest and most thread blocks.
    tuning: [c_int; 3],
    network: *const c_char,
}

api! { Nccl, Nccl:
    fn ncclGetVersion(*mut c_int) -> u32;
    fn ncclGetErrorString(u32) -> *const c_char;
    fn ncclGetLastError(Pointer) -> *const c_char;
    fn ncclGetUniqueId(*mut Id) -> u32;
    fn ncclCommInitRankConfig(*mut Pointer, c_int, Id, c_int, *mut Config) -> u32;
    fn ncclCommGetAsyncError(Pointer, *mut u32) -> u32;
    fn ncclCommFinalize(Pointer) -> u32;
    fn ncclCommDestroy(Pointer) -> u32;
    fn ncclCommAbort(Pointer) -> u32;
    fn ncclSend(u64, usize, c_int, c_int, Pointer, Pointer) -> u32;
    fn ncclRecv(u64, usize, c_int, c_int, Pointer, Pointer) -> u32;
    fn ncclAllReduce(u64, u64, usize, c_int, c_int, Pointer, Pointer) -> u32;
    fn ncclBroadcast(u64, u64, usize, c_int, c_int, Pointer, Pointer) -> u32;
    fn ncclAllGather(u64, u64, usize, c_int, Pointer, Pointer) -> u32;
    fn ncclReduceScatter(u64, u64, usize, c_int, c_int, Pointer, Pointer) -> u32;
}

impl Nccl {
    fn get(major: u32, is_among_threads: bool) -> Result<&'static Nccl> {
        static LOADED: OnceLock<Result<Nccl>> = OnceLock::new();
        let advise = |problem: &Error| {
            Error::Unavailable(format!("{problem}. {}", libraries::advice_with_nccl(major)))
        };
        let api = LOADED.get_or_init(|| libraries::load(major)).as_ref().map_err(advise)?;
        if is_among_threads {
            let mut number = 0;
            // SAFETY: `number` is a valid place for the result.
            api.check(unsafe { (api.ncclGetVersion)(&mut number) })?;
            check_among_threads(libraries::version_of(number as u32)).map_err(|it| advise(&it))?;
        }
        Ok(api)
    }

    /// Whether the call has ended.
    fn check(&self, status: u32) -> Result<bool> {
        if matches!(status, SUCCESS | IN_PROGRESS) {
            return Ok(status == SUCCESS);
        }
        // SAFETY: both return static C strings, and the second ignores its argument.
        let [kind, detail] = unsafe {
            [(self.ncclGetErrorString)(status), (self.ncclGetLastError)(null_mut())]
                .map(|text| CStr::from_ptr(text).to_string_lossy())
        };
        Err(Error::Failed(format!("NCCL reported \"{kind}\" {}", detail.trim()).trim().into()))
    }
}

fn check_among_threads((major, minor): Version) -> Result<()> {
    if (major, minor) >= OLDEST_NCCL_AMONG_THREADS {
        return Ok(());
    }
    let (_, needed) = OLDEST_NCCL_AMONG_THREADS;
    Err(Error::Unavailable(format!(
        "NCCL {major}.{minor} is not safe between the threads of one process: start a process for \
         each GPU, use the transport `threads`, or get NCCL 2.{needed} or newer"
    )))
}

/// `ncclRedOp_t`.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub enum Reduction {
    Sum = 0,
    Max = 2,
    Min = 3,
}

/// One of NCCL's operations, with its peer, root or reduction.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub enum Call {
    Send(usize),
    Receive(usize),
    AllReduce(Reduction),
    Broadcast(usize),
    AllGather,
    ReduceScatter(Reduction),
}

/// One rank's NCCL communicator. One thread drives it, and any other may check or abort it.
pub struct Comm {
    api: &'static Nccl,
    context: Context,
    /// Null before it is joined and after it is released.
    raw: AtomicPtr<c_void>,
    /// Held during each call, so that none meets a released communicator.
    calling: Mutex<()>,
    is_aborted: AtomicBool,
}

impl Comm {
    /// Loads NCCL, and binds the calling thread to the GPU with this number. `is_among_threads`
    /// says that other ranks of the group are in this process.
    pub fn new(ordinal: usize, is_among_threads: bool) -> Result<Comm> {
        let missing = || Error::Unavailable(format!("there is no cuda:{ordinal}"));
        let card = driver::cards()?.get(ordinal).ok_or_else(missing)?;
        let context = Context::retain(card)?;
        context.bind()?;
        let api = Nccl::get(libraries::usable_majors(card)[0], is_among_threads)?;
        let (raw, calling, is_aborted) = Default::default();
        Ok(Comm { api, context, raw, calling, is_aborted })
    }

    /// The name of a new group. One rank makes it, and hands it to the others.
    pub fn new_id(&self) -> Result<[u8; ID_BYTES]> {
        let mut id = Id([0; ID_BYTES]);
        // SAFETY: `id` is a valid place for the result.
        self.api.check(unsafe { (self.api.ncclGetUniqueId)(&mut id) }).map(|_| id.0)
    }

    /// Waits until all ranks of the group have joined.
    pub fn join(&self, id: [u8; ID_BYTES], rank: usize, size: usize) -> Result<()> {
        let mut config = Config {
            size: size_of::<Config>(),
            magic: 0xcafe_beef,
            version: 21700,
            blocking: 0,
            tuning: [c_int::MIN; 3],
            network: null(),
        };
        self.context.bind()?;
        let (rank, size, init) = (rank as c_int, size as c_int, self.api.ncclCommInitRankConfig);
        // SAFETY: both pointers are valid, and NCCL stores the handle before it returns.
        self.complete(|_| unsafe { init(self.raw.as_ptr(), size, Id(id), rank, &mut config) })
    }

    /// Queues `call` on `stream`. `count` is the elements of the smaller of the two buffers.
    ///
    /// # Safety
    /// `stream` must be a live stream of this GPU. The addresses that the call uses must hold its
    /// elements until the stream has run it.
    pub unsafe fn queue(
        &self,
        call: Call,
        (dtype, count): (DType, usize),
        [input, output]: [u64; 2],
        stream: usize,
    ) -> Result<()> {
        let (api, stream) = (self.api, with_exposed_provenance_mut(stream));
        let dtype = match dtype {
            DType::U8 | DType::Bool => 1,
            DType::I32 => 2,
            DType::U32 => 3,
            DType::I64 => 4,
            DType::F16 => 6,
            DType::F32 => 7,
            DType::BF16 => 9,
        };
        // SAFETY: the communicator is live or null, which NCCL refuses; the caller vouches for the rest.
        self.complete(|raw| unsafe {
            match call {
                Call::Send(to) => (api.ncclSend)(input, count, dtype, to as c_int, raw, stream),
                Call::Receive(from) => {
                    (api.ncclRecv)(output, count, dtype, from as c_int, raw, stream)
                }
                Call::AllReduce(op) => {
                    (api.ncclAllReduce)(input, output, count, dtype, op as c_int, raw, stream)
                }
                Call::Broadcast(root) => {
                    (api.ncclBroadcast)(input, output, count, dtype, root as c_int, raw, stream)
                }
                Call::AllGather => (api.ncclAllGather)(input, output, count, dtype, raw, stream),
                Call::ReduceScatter(op) => {
                    (api.ncclReduceScatter)(input, output, count, dtype, op as c_int, raw, stream)
                }
            }
        })
    }

    /// The error that NCCL's own threads have met, if any. This never waits.
    pub fn check(&self) -> Result<()> {
        let Ok(_calling) = self.calling.try_lock() else { return Ok(()) };
        let raw = self.raw.load(SeqCst);
        if raw.is_null() { Ok(()) } else { self.api.check(self.status(raw)).map(drop) }
    }

    /// Waits until what was sent has left, and releases the communicator.
    pub fn close(&self) -> Result<()> {
        self.context.bind()?;
        // SAFETY: the communicator is live or null, which NCCL refuses.
        self.complete(|raw| unsafe { (self.api.ncclCommFinalize)(raw) })?;
        // SAFETY: the swap makes this the handle's last use, and NCCL ignores null.
        self.call(|_| unsafe { (self.api.ncclCommDestroy)(self.raw.swap(null_mut(), SeqCst)) })
            .map(drop)
    }

    /// Ends the queued operations, whose outputs are then undefined, and releases the communicator.
    pub fn abort(&self) {
        self.is_aborted.store(true, SeqCst);
        let began = Instant::now();
        while self.calling.try_lock().is_err() && began.elapsed() < STUCK_CALL {
            thread::sleep(Duration::from_millis(1));
        }
        let raw = self.raw.swap(null_mut(), SeqCst);
        // SAFETY: no call starts with the handle any more, and NCCL ignores null.
        self.context.release(|| self.api.check(unsafe { (self.api.ncclCommAbort)(raw) }).map(drop));
    }

    /// Makes a call, and waits until NCCL's threads have carried it out.
    fn complete(&self, call: impl FnOnce(Pointer) -> u32) -> Result<()> {
        let (began, mut has_ended) = (Instant::now(), self.call(call)?);
        while !has_ended {
            if began.elapsed() < SPIN {
                thread::yield_now()
            } else {
                thread::sleep(SPIN / 10)
            }
            has_ended = self.call(|raw| self.status(raw))?;
        }
        Ok(())
    }

    fn call(&self, call: impl FnOnce(Pointer) -> u32) -> Result<bool> {
        let _calling = lock(&self.calling);
        if self.is_aborted.load(SeqCst) {
            return Err(Error::Failed("NCCL was aborted".into()));
        }
        self.api.check(call(self.raw.load(SeqCst)))
    }

    fn status(&self, raw: Pointer) -> u32 {
        let mut status = SUCCESS;
        // SAFETY: the caller holds `calling`, so the communicator is live or null.
        let asked = unsafe { (self.api.ncclCommGetAsyncError)(raw, &mut status) };
        if asked == SUCCESS { status } else { asked }
    }
}

impl Drop for Comm {
    fn drop(&mut self) {
        if !self.raw.get_mut().is_null() {
            self.abort();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn threads_refuse_an_nccl_that_writes_into_a_peers_buffers() {
        let refusal = check_among_threads(libraries::version_of(22203)).unwrap_err().to_string();
        assert!(refusal.contains("NCCL 2.22") && refusal.contains("2.23 or newer"), "{refusal}");
        check_among_threads(libraries::version_of(22304)).unwrap();
    }
}
