//! Devices that count memory, but run nothing.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::backend::{Bindings, Buffer, DeviceInfo, Download, MemoryUse, Program};
use crate::{Backend, Error, Graph, Plan, Result, Target};

/// Opens a dry device that plans for `target`, and has its memory. Whatever is downloaded from it is zeros.
pub fn open(target: &'static (dyn Target + Sync)) -> Box<dyn Backend> {
    let info = DeviceInfo {
        id: "dry".into(),
        other_ids: Vec::new(),
        name: "a GPU that runs nothing".into(),
        backend: "dry",
        vendor: None,
        kind: "discrete",
        memory_bytes: target.memory_bytes(),
        fast_bf16: true,
        compute_capability: None,
    };
    let ledger = Ledger::new(info.memory_bytes.unwrap_or(usize::MAX));
    Box::new(Dry { info, ledger, offloads: true, target: Some(target) })
}

/// A dry device that passes for `real`, with no end to its memory. Its own plans are empty.
pub fn stand_in(real: &dyn Backend) -> Box<dyn Backend> {
    let (info, ledger) = (real.info().clone(), Ledger::new(usize::MAX));
    Box::new(Dry { info, ledger, offloads: real.offloads(), target: None })
}

struct Dry {
    info: DeviceInfo,
    ledger: Arc<Ledger>,
    offloads: bool,
    target: Option<&'static (dyn Target + Sync)>,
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

    fn offloads(&self) -> bool {
        self.offloads
    }

    fn allocate_on_host(&self, _: usize) -> Result<Buffer> {
        Ok(Arc::new(()))
    }

    fn upload(&self, _: &Buffer, _: usize, _: &[u8]) -> Result<()> {
        Ok(())
    }

    fn download(&self, _: &Buffer, bytes: usize) -> Result<Box<dyn Download>> {
        Ok(Box::new((vec![0; bytes], None)))
    }

    fn clear_fault(&self) -> Result<()> {
        Ok(())
    }

    fn plan(&self, graph: &Graph) -> Result<Plan> {
        match self.target {
            Some(target) => crate::compile(graph, target),
            None => Ok(Plan::default()),
        }
    }

    fn prepare(&self, _: &Graph, plan: Plan) -> Result<Box<dyn Program>> {
        Ok(Box::new(Idle(plan)))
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
