//! An opened GPU.

use std::sync::Arc;
use std::time::Instant;

use rushlight_ir::backend::{Buffer, DeviceInfo, Download, Limits, MemoryUse, Program};
use rushlight_ir::convolution::ConvolutionProblem;
use rushlight_ir::kernel::Kernel;
use rushlight_ir::library::{AttentionProblem, Library};
use rushlight_ir::plan::{Action, FusedLoss, FusedMatmul, Matmul};
use rushlight_ir::streams::{Marker, Streams};
use rushlight_ir::{Backend, DType, Error, Graph, Plan, Result, Target};

use crate::matmul::{FIRST_WITH_FP8, LibraryMatmul};
use crate::memory::{self, Allocation, Queue, in_order};
use crate::ordering::{Access, Point};
use crate::program::CudaProgram;
use crate::provider::choose;
use crate::shared::Shared;
use crate::transfer::Transfers;
use crate::{kernels, launch};

/// What kernels, graphs and the pool's rounding add to the driver's count while a run goes on.
const GROWTH_BYTES: usize = 400_000_000;

pub(crate) struct Device {
    pub shared: &'static Shared,
    pub transfers: Arc<Transfers>,
}

impl Device {
    pub fn open(ordinal: usize) -> Result<Device> {
        let cards = crate::target::cards()?;
        let card = cards.get(ordinal).ok_or_else(|| {
            let ids: Vec<_> = cards.iter().map(|card| card.info.id.as_str()).collect();
            Error::Unavailable(format!("there is no cuda:{ordinal}; use {}", ids.join(" or ")))
        })?;
        let open = || {
            let shared = Shared::of(card)?;
            shared.context.bind()?;
            Ok(Device { shared, transfers: Transfers::new(Queue::new(shared.context)?)? })
        };
        open().map_err(|error| match error {
            Error::Unavailable(_) => error,
            _ => Error::Unavailable(format!(
                "cuda:{ordinal} did not open: {error}. See with `nvidia-smi` whether another \
                 program holds it."
            )),
        })
    }

    /// The queue, with its context bound to the calling thread.
    pub fn queue(&self) -> Result<&Arc<Queue>> {
        self.shared.context.bind()?;
        Ok(&self.transfers.queue)
    }

    pub fn program(&self, plan: Plan) -> Result<CudaProgram> {
        self.shared.context.bind()?;
        let start = Instant::now();
        let launches = launch::prepare(&plan, self.shared)?;
        log::debug!("prepared {} launches in {:.2?}", launches.len(), start.elapsed());
        CudaProgram::new(plan, launches, self.shared, self.transfers.clone())
    }
}

impl Target for Device {
    fn limits(&self) -> Limits {
        kernels::LIMITS
    }

    fn decline_attention(&self, problem: &AttentionProblem) -> Option<String> {
        choose(&Library::Attention(*problem), self.shared).err()
    }

    fn decline_convolution(&self, problem: &ConvolutionProblem) -> Option<String> {
        choose(&Library::Convolution(*problem), self.shared).err()
    }

    fn takes_fp8(&self, matmul: &Matmul) -> bool {
        self.shared.context.card.gpu.compute_capability >= FIRST_WITH_FP8
            && self.shared.context.bind().is_ok()
            && LibraryMatmul::new(matmul, &self.shared.cublas).is_ok()
    }

    fn most_twins(&self, kernel: &Kernel) -> usize {
        kernels::most_twins(kernel)
    }

    fn runs_abreast_in(&self, action: &Action) -> Option<DType> {
        kernels::FewRows::of(action, &self.shared.context.card.gpu).map(|product| product.dtype)
    }

    fn fuses_loss(&self, fused: &FusedLoss) -> bool {
        kernels::suits_fused_loss(fused, &self.shared.context.card.gpu)
    }

    fn fuses_into_matmul(&self, fused: &FusedMatmul) -> bool {
        kernels::suits_fused_matmul(fused, &self.shared.context.card.gpu)
    }

    fn memory_bytes(&self) -> Option<usize> {
        Some(self.shared.context.card.memory_bytes)
    }

    fn full_speed_channels(&self, dtype: DType) -> Option<usize> {
        crate::convolution::full_speed_channels(dtype)
    }

    fn workspace_bytes(&self, action: &Action) -> Result<usize> {
        launch::workspace_bytes(action, self.shared, Some(self.shared))
    }
}

impl Backend for Device {
    fn info(&self) -> &DeviceInfo {
        &self.shared.context.card.info
    }

    fn memory(&self) -> MemoryUse {
        self.transfers.queue.usage()
    }

    fn free_bytes(&self) -> Option<usize> {
        self.shared.context.bind().ok()?;
        memory::free_bytes()
    }

    fn room_bytes(&self) -> Option<usize> {
        let reusable = self.queue().ok()?.idle_bytes();
        Some((self.free_bytes()? + reusable).saturating_sub(GROWTH_BYTES))
    }

    fn overhead_bytes(&self) -> usize {
        self.shared.context_bytes + GROWTH_BYTES
    }

    fn limit_buffers(&self, bytes: usize) {
        self.transfers.queue.limit(bytes);
    }

    fn is_usable(&self) -> bool {
        self.queue().is_ok_and(|queue| queue.stream().is_healthy())
    }

    fn allocate(&self, bytes: usize) -> Result<Buffer> {
        Ok(Arc::new(self.queue()?.allocate(bytes)?))
    }

    fn offloads(&self) -> bool {
        // Windows pins at most half of the memory, and its kernels' reads of that are not assured.
        cfg!(target_os = "linux")
    }

    fn allocate_on_host(&self, bytes: usize) -> Result<Buffer> {
        Ok(Arc::new(self.queue()?.allocate_on_host(bytes)?))
    }

    fn upload(&self, buffer: &Buffer, offset: usize, data: &[u8]) -> Result<()> {
        let queue = self.queue()?;
        let (to, stream) = (Allocation::of(buffer, offset + data.len(), queue)?, queue.stream());
        // SAFETY: the buffer is large enough, and is freed after this use.
        let upload = || unsafe { self.transfers.upload(to.address + offset as u64, data, &stream) };
        in_order(&stream, &[(to, Access::Write)], upload).map(drop)
    }

    fn download(&self, buffer: &Buffer, bytes: usize) -> Result<Box<dyn Download>> {
        let from = Allocation::of(buffer, bytes, self.queue()?)?;
        // SAFETY: the buffer is large enough.
        unsafe { self.transfers.download(from, bytes) }
    }

    fn clear_fault(&self) -> Result<()> {
        self.shared.context.bind()?;
        self.transfers.clear_fault()
    }

    fn plan(&self, graph: &Graph) -> Result<Plan> {
        self.shared.context.bind()?;
        rushlight_ir::compile(graph, self)
    }

    fn prepares_concurrently(&self) -> bool {
        true
    }

    fn prepare(&self, graph: &Graph, plan: Plan) -> Result<Box<dyn Program>> {
        let mut program = self.program(plan)?;
        program.writes_only(&graph.writes);
        Ok(Box::new(program))
    }

    fn mark(&self, timed: bool) -> Result<Arc<dyn Marker>> {
        Ok(Point::record(&self.queue()?.stream(), timed)?)
    }

    fn streams(&self) -> Option<&dyn Streams> {
        Some(self)
    }
}
