//! A device that plans as an H100 would and counts memory, but runs nothing.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::backend::{Bindings, Buffer, DeviceInfo, Download, Limits, MemoryUse, Program};
use crate::convolution::ConvolutionProblem;
use crate::kernel::Kernel;
use crate::plan::{Action, AttentionProblem, FusedMatmul, Matmul};
use crate::{Backend, DType, Error, Graph, Plan, Result, Target};

const MEMORY_BYTES: usize = (85_000_000_000u64 & usize::MAX as u64) as usize;

/// Opens a dry device. Whatever is downloaded from it is zeros.
pub fn open() -> Box<dyn Backend> {
    Box::new(Dry::new())
}

pub(crate) struct Dry {
    info: DeviceInfo,
    ledger: Arc<Ledger>,
}

impl Dry {
    pub fn new() -> Dry {
        let info = DeviceInfo {
            id: "dry".into(),
            other_ids: Vec::new(),
            name: "a GPU that runs nothing".into(),
            backend: "dry",
            vendor: None,
            kind: "discrete",
            memory_bytes: Some(MEMORY_BYTES),
            fast_bf16: true,
            compute_capability: None,
        };
        Dry { info, ledger: Ledger::new(MEMORY_BYTES) }
    }
}

impl Target for Dry {
    fn limits(&self) -> Limits {
        Limits {
            kernel_operands: 32,
            two_way_columns: 4096,
            column_blocks: 256,
            pitch_alignment: 128,
            attention_alignment: 16,
        }
    }

    fn decline_attention(&self, problem: &AttentionProblem) -> Option<String> {
        let fits = matches!(problem.dtype, DType::BF16 | DType::F16)
            && problem.head_size.is_multiple_of(8)
            && problem.head_size <= 128;
        (!fits).then(|| "fused attention needs bf16 or f16, and a head size of 8, 16 .. 128".into())
    }

    fn decline_convolution(&self, _: &ConvolutionProblem) -> Option<String> {
        None
    }

    fn fuses_into_matmul(&self, FusedMatmul { matmul, kernel, .. }: &FusedMatmul) -> bool {
        [matmul.input_dtype, matmul.output_dtype] == [DType::BF16; 2]
            && !matmul.a.transposed
            && matmul.n.is_multiple_of(256)
            && matmul.k <= 2048
            && kernel.stores.len() <= 2
            && matmul.m * matmul.n >= 1 << 23
    }

    fn takes_fp8(&self, _: &Matmul) -> bool {
        true
    }

    fn most_twins(&self, kernel: &Kernel) -> usize {
        511 / kernel.operands.len()
    }

    fn memory_bytes(&self) -> Option<usize> {
        Some(MEMORY_BYTES)
    }

    fn full_speed_channels(&self, dtype: DType) -> Option<usize> {
        (dtype != DType::F32).then_some(32)
    }

    fn workspace_bytes(&self, _: &Action) -> Result<usize> {
        Ok(0)
    }
}

impl Backend for Dry {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn memory(&self) -> MemoryUse {
        self.ledger.memory()
    }

    fn allocate(&self, bytes: usize) -> Result<Buffer> {
        Ok(Arc::new(self.ledger.reserve(bytes)?))
    }

    fn upload(&self, _: &Buffer, _: &[u8]) -> Result<()> {
        Ok(())
    }

    fn download(&self, _: &Buffer, bytes: usize) -> Result<Box<dyn Download>> {
        Ok(Box::new((vec![0; bytes], None)))
    }

    fn clear_fault(&self) -> Result<()> {
        Ok(())
    }

    fn compile(&self, graph: &Graph) -> Result<Box<dyn Program>> {
        Ok(Box::new(Idle(crate::compile(graph, self)?)))
    }
}

struct Idle(Plan);

impl Program for Idle {
    fn plan(&self) -> &Plan {
        &self.0
    }

    fn run(&mut self, _: &Bindings<'_>) -> Result<()> {
        Ok(())
    }
}

/// Counts a device's memory. The engine allocates from one thread at a time.
pub(crate) struct Ledger {
    capacity: usize,
    live: AtomicUsize,
    peak: AtomicUsize,
}

impl Ledger {
    pub fn new(capacity: usize) -> Arc<Ledger> {
        Arc::new(Ledger { capacity, live: 0.into(), peak: 0.into() })
    }

    pub fn memory(&self) -> MemoryUse {
        MemoryUse { live: self.live.load(Relaxed), peak: self.peak.load(Relaxed) }
    }

    pub fn reserve(self: &Arc<Ledger>, bytes: usize) -> Result<Reservation> {
        let free = self.capacity - self.live.load(Relaxed);
        if bytes > free {
            return Err(Error::OutOfMemory { requested: bytes, free: Some(free) });
        }
        self.peak.fetch_max(self.live.fetch_add(bytes, Relaxed) + bytes, Relaxed);
        Ok(Reservation { ledger: self.clone(), bytes })
    }
}

/// Memory that counts as live until this is dropped.
pub(crate) struct Reservation {
    ledger: Arc<Ledger>,
    bytes: usize,
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.ledger.live.fetch_sub(self.bytes, Relaxed);
    }
}
