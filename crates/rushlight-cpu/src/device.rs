//! The CPU as a back end. Every call does its work before it returns.

use std::sync::{Arc, Mutex};

use rushlight_ir::backend::{Buffer, DeviceInfo, Download, Limits, MemoryUse, Program};
use rushlight_ir::convolution::ConvolutionProblem;
use rushlight_ir::library::AttentionProblem;
use rushlight_ir::plan::Action;
use rushlight_ir::{Backend, Error, Graph, Plan, Result, Target};

use crate::buffers::{Buffers, address_of};
use crate::host;
use crate::isa::Isa;
use crate::lock::lock;
use crate::memory::check_room;
use crate::program::{CpuProgram, Shared};
use crate::workers::Workers;

pub struct Cpu {
    info: DeviceInfo,
    buffers: Buffers,
    pub shared: Arc<Shared>,
    /// What answers the compiler's questions in place of the CPU itself.
    pub planned_as: Option<&'static (dyn Target + Sync)>,
}

/// What the search for a plan, recorded steps and the threads' scratch add while a run goes on.
const GROWTH_BYTES: usize = 150_000_000;

impl Cpu {
    pub fn new(isa: Isa, threads: usize) -> Result<Cpu> {
        let shared = Shared { workers: Workers::new(isa, threads)?, fault: Mutex::new(None) };
        Ok(Cpu {
            info: host::info(),
            buffers: Buffers::default(),
            shared: Arc::new(shared),
            planned_as: None,
        })
    }
}

impl Target for Cpu {
    fn limits(&self) -> Limits {
        Limits {
            kernel_operands: 32,
            two_way_columns: 16384,
            column_blocks: 32,
            pitch_alignment: 64,
            attention_alignment: 1,
        }
    }

    fn decline_attention(&self, _: &AttentionProblem) -> Option<String> {
        None
    }

    fn decline_convolution(&self, _: &ConvolutionProblem) -> Option<String> {
        None
    }

    /// Scratch depends on the number of threads, so the threads keep it and plans never see it.
    fn workspace_bytes(&self, _: &Action) -> Result<usize> {
        Ok(0)
    }
}

impl Backend for Cpu {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn memory(&self) -> MemoryUse {
        self.buffers.usage()
    }

    fn free_bytes(&self) -> Option<usize> {
        host::free_bytes()
    }

    fn room_bytes(&self) -> Option<usize> {
        host::memory().map(|memory| memory.available)
    }

    fn overhead_bytes(&self) -> usize {
        host::resident_bytes()
            .map_or(0, |all| all.saturating_sub(self.memory().live) + GROWTH_BYTES)
    }

    fn limit_buffers(&self, _: usize) {
        self.buffers.keep_no_spares();
    }

    fn allocate(&self, bytes: usize) -> Result<Buffer> {
        self.buffers.allocate(bytes)
    }

    fn upload(&self, buffer: &Buffer, offset: usize, data: &[u8]) -> Result<()> {
        let _exclusive = lock(&self.shared.fault);
        let to = address_of(buffer, offset + data.len())?.plus(offset);
        // SAFETY: the buffer is large enough, and the lock keeps its other users out.
        unsafe { to.slice_mut(data.len()) }.copy_from_slice(data);
        Ok(())
    }

    fn download(&self, buffer: &Buffer, bytes: usize) -> Result<Box<dyn Download>> {
        let fault = lock(&self.shared.fault);
        let address = address_of(buffer, bytes)?;
        check_room(bytes)?;
        let mut data = Vec::new();
        let refused = |_| Error::OutOfMemory { requested: bytes, free: None };
        data.try_reserve_exact(bytes).map_err(refused)?;
        // SAFETY: the buffer is large enough, and the lock keeps its other users out.
        data.extend_from_slice(unsafe { address.slice::<u8>(bytes) });
        Ok(Box::new((data, *fault)))
    }

    fn clear_fault(&self) -> Result<()> {
        *lock(&self.shared.fault) = None;
        Ok(())
    }

    fn plan(&self, graph: &Graph) -> Result<Plan> {
        rushlight_ir::compile(graph, self.planned_as.unwrap_or(self))
    }

    fn prepare(&self, _: &Graph, plan: Plan) -> Result<Box<dyn Program>> {
        Ok(Box::new(CpuProgram::new(plan, &self.shared)?))
    }
}
