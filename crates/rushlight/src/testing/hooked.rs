//! A back end around another, which can fail on demand, check each graph, or have a host.

use std::sync::{Arc, Mutex};

use rushlight_ir::backend::{self, Bindings, Buffer, Download, MemoryUse, Program};
use rushlight_ir::{self as ir, Backend, Graph, Plan};

use crate::Device;
use crate::sync::lock;

/// An oracle, and a switch that makes its next compilation or launch fail.
pub fn unreliable() -> (Device, Failure) {
    let hooked = Hooked::new("oracle", ir::oracle::open());
    let failure = hooked.failure.clone();
    (hooked.into_device(), failure)
}

/// The switch of an [`unreliable`] device.
#[derive(Clone, Debug, Default)]
pub struct Failure(Arc<Mutex<Option<Stage>>>);

/// Where an [`unreliable`] device fails.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// The device cannot compile the step.
    Compile,
    /// The device runs out of memory before it launches anything.
    Prepare,
    /// The device reports a failure after it has written to the step's buffers.
    Launch,
}

impl Failure {
    /// Makes the device fail once, when it next reaches `stage`.
    pub fn at(&self, stage: Stage) {
        *lock(&self.0) = Some(stage);
    }

    fn reach(&self, stage: Stage) -> ir::Result<()> {
        match lock(&self.0).take_if(|chosen| *chosen == stage) {
            None => Ok(()),
            Some(Stage::Compile) => Err(ir::Error::Unsupported("compiling failed".into())),
            Some(Stage::Prepare) => Err(ir::Error::OutOfMemory { requested: 1, free: None }),
            Some(Stage::Launch) => Err(ir::Error::Failed("the launch failed".into())),
        }
    }
}

/// Another back end, with more ways to fail.
pub(super) struct Hooked {
    inner: Box<dyn Backend>,
    info: backend::DeviceInfo,
    failure: Failure,
    pub on_compile: fn(&Graph) -> ir::Result<()>,
    /// A second CPU, whose buffers pass for the host's.
    pub host: Option<Box<dyn Backend>>,
}

impl Hooked {
    /// One that differs from `inner` only in its `id`.
    pub fn new(id: &str, inner: Box<dyn Backend>) -> Hooked {
        let info = backend::DeviceInfo { id: id.into(), ..inner.info().clone() };
        Hooked { inner, info, failure: Failure::default(), on_compile: |_| Ok(()), host: None }
    }

    pub fn into_device(self) -> Device {
        Device::from_backend(Box::new(self), Vec::new())
    }
}

impl Backend for Hooked {
    fn info(&self) -> &backend::DeviceInfo {
        &self.info
    }

    fn memory(&self) -> MemoryUse {
        self.inner.memory()
    }

    fn free_bytes(&self) -> Option<usize> {
        self.inner.free_bytes()
    }

    fn allocate(&self, bytes: usize) -> ir::Result<Buffer> {
        self.inner.allocate(bytes)
    }

    fn offloads(&self) -> bool {
        self.host.is_some() || self.inner.offloads()
    }

    fn allocate_on_host(&self, bytes: usize) -> ir::Result<Buffer> {
        match &self.host {
            Some(host) => host.allocate(bytes),
            None => self.inner.allocate_on_host(bytes),
        }
    }

    fn upload(&self, buffer: &Buffer, offset: usize, data: &[u8]) -> ir::Result<()> {
        self.inner.upload(buffer, offset, data)
    }

    fn download(&self, buffer: &Buffer, bytes: usize) -> ir::Result<Box<dyn Download>> {
        self.inner.download(buffer, bytes)
    }

    fn clear_fault(&self) -> ir::Result<()> {
        self.inner.clear_fault()
    }

    fn plan(&self, graph: &Graph) -> ir::Result<Plan> {
        self.inner.plan(graph)
    }

    fn prepare(&self, graph: &Graph, plan: Plan) -> ir::Result<Box<dyn Program>> {
        self.failure.reach(Stage::Compile)?;
        (self.on_compile)(graph)?;
        Ok(Box::new(HookedProgram(self.inner.prepare(graph, plan)?, self.failure.clone())))
    }
}

struct HookedProgram(Box<dyn Program>, Failure);

impl Program for HookedProgram {
    fn plan(&self) -> &Plan {
        self.0.plan()
    }

    fn run(&mut self, bindings: &Bindings<'_>) -> ir::Result<()> {
        self.1.reach(Stage::Prepare)?;
        self.0.run(bindings)?;
        self.1.reach(Stage::Launch)
    }

    fn warm_up(&mut self, bindings: &Bindings<'_>) -> ir::Result<()> {
        self.0.warm_up(bindings)
    }

    fn run_timed(&mut self, bindings: &Bindings<'_>) -> ir::Result<Vec<ir::streams::Span>> {
        self.1.reach(Stage::Prepare)?;
        let spans = self.0.run_timed(bindings)?;
        self.1.reach(Stage::Launch).map(|()| spans)
    }
}
