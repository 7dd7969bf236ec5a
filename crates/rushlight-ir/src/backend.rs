//! The boundary between the engine and a kind of device.

use std::any::Any;
use std::sync::Arc;
use std::task::Waker;

use crate::convolution::ConvolutionProblem;
use crate::kernel::Kernel;
use crate::library::{AttentionProblem, Peers};
use crate::plan::{Action, FusedLoss, FusedMatmul, Matmul, SCALAR_SLOT_BYTES};
use crate::streams::{HostMarker, Marker, Span, Streams, host_nanos};
use crate::{DType, Graph, Plan};

/// What a device of unknown size is taken to have: the memory of a small GPU.
pub const ASSUMED_MEMORY_BYTES: usize = 4_000_000_000;

/// Why a device could not do something. Messages are for users and say what to do where they can.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// The device, its driver or a library that it needs is missing.
    #[error("{0}")]
    Unavailable(String),
    /// An allocation failed. The device is still usable.
    #[error("out of memory: {requested} bytes were needed")]
    OutOfMemory {
        /// The bytes asked for.
        requested: usize,
        /// The bytes that were free, if known.
        free: Option<usize>,
    },
    /// The device cannot run this work. It is still usable.
    #[error("{0}")]
    Unsupported(String),
    /// The driver or a library reported a failure.
    #[error("{0}")]
    Failed(String),
}

/// The result of a call to a device.
pub type Result<T> = std::result::Result<T, Error>;

/// What the compiler must know about a device. None of it may depend on the number of threads.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The most operands of a kernel, not counting up to 64 that are scalar slots.
    pub kernel_operands: usize,
    /// The most columns of a kernel that has both row reductions and column sums.
    pub two_way_columns: usize,
    /// The most partial sums per column: enough blocks of rows to occupy the device.
    pub column_blocks: usize,
    /// Rows of awkward length that a matmul touches are padded to a multiple of this many bytes.
    pub pitch_alignment: usize,
    /// See [`crate::library::Heads`].
    pub attention_alignment: usize,
}

/// The questions that the compiler asks.
pub trait Target {
    /// The device's limits.
    fn limits(&self) -> Limits;

    /// Why the device has no kernel for this attention, or `None` if it can run both the forward
    /// and the backward pass. The answer never changes, so both passes draw the same dropout mask.
    fn decline_attention(&self, problem: &AttentionProblem) -> Option<String>;

    /// Why the device has no kernel for this pass of a convolution, or `None` if it has one.
    fn decline_convolution(&self, _: &ConvolutionProblem) -> Option<String> {
        Some("the device has no kernel for it".into())
    }

    /// The channels that an image of this type needs for its convolutions to run at full speed,
    /// where far fewer are no faster.
    fn full_speed_channels(&self, _: DType) -> Option<usize> {
        None
    }

    /// The scratch memory that `action` needs. Of its places, only the alignment is final.
    fn workspace_bytes(&self, action: &Action) -> Result<usize>;

    /// Whether the device runs this as one step, faster than as two. Of its places, only the
    /// alignment is final.
    fn fuses_into_matmul(&self, _: &FusedMatmul) -> bool {
        false
    }

    /// Whether the device runs this, faster than the product and a pass over its result. Of its
    /// places, only the alignment is final.
    fn fuses_loss(&self, _: &FusedLoss) -> bool {
        false
    }

    /// Whether the device runs this product of 8-bit factors, and [`Action::Narrow`]. Of its places,
    /// only the alignment is final.
    fn takes_fp8(&self, _: &Matmul) -> bool {
        false
    }

    /// On how many lists of operands one [`Action::Twins`] can run `kernel`.
    fn most_twins(&self, _: &Kernel) -> usize {
        1
    }

    /// If this can be part of an [`Action::Abreast`], the type that it must share with the others. Of
    /// its places, only the alignment is final.
    fn runs_abreast_in(&self, _: &Action) -> Option<DType> {
        None
    }

    /// The device's memory, if large plans are to save some of it at a small cost in time.
    fn memory_bytes(&self) -> Option<usize> {
        None
    }

    /// The size of the pages that the device's buffers are made of, if a kernel cannot reach more
    /// through one binding. No temporary then crosses more page boundaries than its size forces.
    fn page_bytes(&self) -> Option<usize> {
        None
    }
}

/// What a device is.
#[derive(Clone, Debug)]
pub struct DeviceInfo {
    /// What selects it, such as `cpu`, `cuda:0` or `vulkan:0`.
    pub id: String,
    /// The ids of the same card under its other graphics APIs.
    pub other_ids: Vec<String>,
    /// The product name.
    pub name: String,
    /// `cpu`, `cuda` or `wgpu`.
    pub backend: &'static str,
    /// The maker, if known.
    pub vendor: Option<String>,
    /// `cpu`, `discrete`, `integrated`, `virtual`, `software` or `unknown`.
    pub kind: &'static str,
    /// Its memory, if known.
    pub memory_bytes: Option<usize>,
    /// Whether bf16 matmuls are faster on it than f32 ones.
    pub fast_bf16: bool,
    /// CUDA's (major, minor) version of the hardware.
    pub compute_capability: Option<(u32, u32)>,
}

/// The memory that a device's buffers take.
#[derive(Clone, Copy, Debug, Default)]
pub struct MemoryUse {
    /// The bytes in live buffers.
    pub live: usize,
    /// The most that `live` has been.
    pub peak: usize,
}

/// Device memory, of a type that only its back end knows. It may be dropped while queued work
/// still uses it.
pub type Buffer = Arc<dyn Any + Send + Sync>;

/// An index that a kernel found out of range.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct IndexFault {
    pub index: i64,
    pub limit: usize,
}

/// One device, with one queue of work unless it has [`Streams`]. The engine makes one call at a time,
/// from any thread, but for [`Backend::plan`] and, where it is allowed, [`Backend::prepare`].
///
/// Only [`Download::wait`] waits for queued work, except that a call may block to keep the queue bounded.
pub trait Backend: Send + Sync {
    /// What the device is.
    fn info(&self) -> &DeviceInfo;

    /// How much memory is in use.
    fn memory(&self) -> MemoryUse;

    /// The memory that no program has taken, if the driver or the system tells.
    fn free_bytes(&self) -> Option<usize> {
        None
    }

    /// The memory that further buffers could take, if that is known.
    fn room_bytes(&self) -> Option<usize> {
        self.info().memory_bytes.map(|all| all.saturating_sub(self.memory().live))
    }

    /// What the process takes of the device's memory besides its buffers, once it has run a few plans.
    fn overhead_bytes(&self) -> usize {
        0
    }

    /// Tells it that the engine keeps its buffers within `bytes`, as its own copies and pools must too.
    fn limit_buffers(&self, _bytes: usize) {}

    /// False once the device is known to be lost for good. It does not wait for queued work.
    fn is_usable(&self) -> bool {
        true
    }

    /// A buffer with undefined contents. `bytes` may be 0, or more than any device has.
    fn allocate(&self, bytes: usize) -> Result<Buffer>;

    /// Whether it has [`Backend::allocate_on_host`].
    fn offloads(&self) -> bool {
        false
    }

    /// A buffer in the host's memory, which does not count as the device's. Transfers, copies and a
    /// kernel's gathers may touch it.
    fn allocate_on_host(&self, _bytes: usize) -> Result<Buffer> {
        Err(Error::Unsupported("its plans cannot reach the host's memory".into()))
    }

    /// Queues a copy of `data` into `buffer`, from `offset` on, which 4 divides.
    fn upload(&self, buffer: &Buffer, offset: usize, data: &[u8]) -> Result<()>;

    /// Queues a copy of the first `bytes` (possibly 0) of `buffer` to the host.
    fn download(&self, buffer: &Buffer, bytes: usize) -> Result<Box<dyn Download>>;

    /// Queues forgetting the index fault. Until then, every download reports the first one.
    fn clear_fault(&self) -> Result<()>;

    /// Plans `graph` with [`crate::compile`]. Several threads may do so at once.
    fn plan(&self, graph: &Graph) -> Result<Plan>;

    /// Prepares all that a run of the plan of `graph` needs, changing no buffer.
    fn prepare(&self, graph: &Graph, plan: Plan) -> Result<Box<dyn Program>>;

    /// Whether [`Backend::prepare`] is slow, and may be called beside any other call.
    fn prepares_concurrently(&self) -> bool {
        false
    }

    /// Marks the end of the work queued so far. The default suits a device that queues nothing.
    fn mark(&self, _timed: bool) -> Result<Arc<dyn Marker>> {
        Ok(HostMarker::now())
    }

    /// Whether timed markers tell the time.
    fn has_timestamps(&self) -> bool {
        host_nanos().is_some()
    }

    /// Its further queues, if it can have any.
    fn streams(&self) -> Option<&dyn Streams> {
        None
    }
}

/// A copy on its way to the host. It may be polled or dropped on any thread, at any time.
pub trait Download: Send {
    /// Whether [`Download::wait`] would return at once.
    fn is_ready(&self) -> bool;

    /// Wakes `waker` once the copy has ended. Only a browser, where no thread may wait, calls it.
    fn wake_when_ready(&self, waker: &Waker) {
        waker.wake_by_ref();
    }

    /// The bytes, and the fault of any work that was queued before the copy.
    fn wait(self: Box<Self>) -> Result<(Vec<u8>, Option<IndexFault>)>;
}

/// A download that has already ended.
impl Download for (Vec<u8>, Option<IndexFault>) {
    fn is_ready(&self) -> bool {
        true
    }

    fn wait(self: Box<Self>) -> Result<(Vec<u8>, Option<IndexFault>)> {
        Ok(*self)
    }
}

/// A plan that is ready to run. It may be dropped while its runs are still queued.
pub trait Program: Send {
    /// The plan.
    fn plan(&self) -> &Plan;

    /// Queues one run. After [`Error::OutOfMemory`], no buffer has changed.
    fn run(&mut self, bindings: &Bindings<'_>) -> Result<()>;

    /// Does now whatever would otherwise hold up the first runs with these buffers, such as tuning.
    /// It may overwrite the arenas, but no other buffer, and changes no result.
    fn warm_up(&mut self, _bindings: &Bindings<'_>) -> Result<()> {
        Ok(())
    }

    /// Keeps its first choices of algorithms.
    fn forgo_tuning(&mut self) {}

    /// Like [`Program::run`], to the bit, with a span for each step of the plan, or for none.
    fn run_timed(&mut self, bindings: &Bindings<'_>) -> Result<Vec<Span>> {
        self.run(bindings).map(|()| Vec::new())
    }

    /// What only this back end knows about a step, for a profile.
    fn detail(&self, _step: usize) -> Option<String> {
        None
    }
}

/// The buffers and scalars of one run: distinct buffers, each at least as large as the plan says.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub struct Bindings<'a> {
    pub inputs: &'a [Buffer],
    pub outputs: &'a [Buffer],
    pub arenas: &'a [Buffer],
    /// Present if the plan has [`Plan::host_bytes`].
    pub host: Option<&'a Buffer>,
    pub scalars: &'a [[u8; SCALAR_SLOT_BYTES]],
    pub peers: Option<&'a dyn Peers>,
}

impl<'a> Bindings<'a> {
    /// The other ranks, which a plan with collectives needs.
    pub fn peers(&self) -> Result<&'a dyn Peers> {
        self.peers.ok_or_else(|| Error::Unsupported("the other ranks are only planned".into()))
    }
}
