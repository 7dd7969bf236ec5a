//! A device whose markers end when a test says so, with the timestamps that it says.

use std::any::Any;
use std::collections::VecDeque;
use std::sync::{Arc, Mutex, OnceLock};

use rushlight_ir::backend::{Buffer, DeviceInfo, Download, MemoryUse, Program};
use rushlight_ir::streams::{Marker, nanos_between};
use rushlight_ir::{Backend, Error, Graph, Plan, Result, oracle};

use crate::Device;
use crate::sync::lock;

/// An oracle whose events stay pending until its [`Clock`] ends them. Its counter ticks every
/// `period` nanoseconds; with `None`, it has no timestamps.
pub fn scripted_clock(period: Option<f64>) -> (Device, Clock) {
    let clock = Clock(Arc::default());
    let scripted = Scripted { inner: oracle::open(), period, clock: clock.clone() };
    (Device::from_backend(Box::new(scripted), Vec::new()), clock)
}

/// The pending markers of a [`scripted_clock`] device. Waiting for one panics.
#[derive(Clone)]
pub struct Clock(Arc<Mutex<VecDeque<Arc<Stamp>>>>);

impl Clock {
    /// Ends the oldest markers with these raw timestamps.
    pub fn reach(&self, ticks: &[u64]) {
        ticks.iter().for_each(|&ticks| self.end_oldest(Ok(ticks)));
    }

    /// Ends the oldest marker with a failure to read it back.
    pub fn fail(&self) {
        self.end_oldest(Err(Error::Failed("the mapping failed".into())));
    }

    /// How many markers have not ended.
    pub fn pending(&self) -> usize {
        lock(&self.0).len()
    }

    fn end_oldest(&self, ticks: Result<u64>) {
        lock(&self.0).pop_front().expect("a marker is pending").ticks.get_or_init(|| ticks);
    }
}

struct Stamp {
    ticks: OnceLock<Result<u64>>,
    period: f64,
}

impl Stamp {
    fn ticks(&self) -> Result<u64> {
        self.ticks.get().expect("nothing waits for pending work").clone()
    }
}

impl Marker for Stamp {
    fn is_reached(&self) -> bool {
        self.ticks.get().is_some()
    }

    fn wait(&self) -> Result<()> {
        self.ticks().map(drop)
    }

    fn nanos_since(&self, start: &dyn Marker) -> Result<Option<i64>> {
        let start: &Stamp = (start as &dyn Any).downcast_ref().expect("both are of one device");
        Ok(nanos_between(start.ticks()?, self.ticks()?, self.period))
    }
}

struct Scripted {
    inner: Box<dyn Backend>,
    period: Option<f64>,
    clock: Clock,
}

impl Backend for Scripted {
    fn info(&self) -> &DeviceInfo {
        self.inner.info()
    }

    fn memory(&self) -> MemoryUse {
        self.inner.memory()
    }

    fn allocate(&self, bytes: usize) -> Result<Buffer> {
        self.inner.allocate(bytes)
    }

    fn upload(&self, buffer: &Buffer, offset: usize, data: &[u8]) -> Result<()> {
        self.inner.upload(buffer, offset, data)
    }

    fn download(&self, buffer: &Buffer, bytes: usize) -> Result<Box<dyn Download>> {
        self.inner.download(buffer, bytes)
    }

    fn clear_fault(&self) -> Result<()> {
        self.inner.clear_fault()
    }

    fn plan(&self, graph: &Graph) -> Result<Plan> {
        self.inner.plan(graph)
    }

    fn prepare(&self, graph: &Graph, plan: Plan) -> Result<Box<dyn Program>> {
        self.inner.prepare(graph, plan)
    }

    fn mark(&self, _: bool) -> Result<Arc<dyn Marker>> {
        let stamp = Arc::new(Stamp { ticks: OnceLock::new(), period: self.period.unwrap_or(0.0) });
        lock(&self.clock.0).push_back(stamp.clone());
        Ok(stamp)
    }

    fn has_timestamps(&self) -> bool {
        self.period.is_some()
    }
}
