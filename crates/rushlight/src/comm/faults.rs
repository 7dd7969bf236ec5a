//! Failures and delays on demand, for tests. Only the `testing` feature compiles them.

use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use super::{Buffers, Operation, Transport, failure};
use crate::sync::lock;
use crate::{Device, Error, Result};

/// The call that a fault strikes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FaultSite {
    /// Connecting.
    Creation,
    /// Any operation of the transport, the warm-up included.
    Transfer,
    /// The transport's own check.
    HealthCheck,
}

/// What happens to a call.
#[derive(Clone, Copy, Debug)]
pub enum Fault {
    /// It returns an error.
    Fail,
    /// It first sleeps this long, or until the transport is aborted.
    Delay(Duration),
}

/// The faults that lie in wait for one transport. A clone is the same set.
#[derive(Clone, Default)]
pub struct Faults(Arc<(Mutex<Planned>, Condvar)>);

#[derive(Default)]
struct Planned {
    faults: Vec<(FaultSite, Fault)>,
    releases: usize,
}

impl Faults {
    /// `transport`, subject to these faults.
    pub fn wrap(&self, transport: Box<dyn Transport>) -> Box<dyn Transport> {
        Box::new(Faulty { inner: transport, faults: self.clone() })
    }

    /// Has `fault` strike the next call at `site`.
    pub fn inject(&self, site: FaultSite, fault: Fault) {
        lock(&self.0.0).faults.push((site, fault));
    }

    /// How often the transport has been closed or aborted.
    pub fn releases(&self) -> usize {
        lock(&self.0.0).releases
    }

    fn strike(&self, site: FaultSite) -> Result<()> {
        let mut planned = lock(&self.0.0);
        let due = planned.faults.iter().position(|&(at, _)| at == site);
        match due.map(|due| planned.faults.remove(due).1) {
            Some(Fault::Fail) => return Err(failure(format!("a fault was injected at {site:?}"))),
            Some(Fault::Delay(delay)) => {
                drop(self.0.1.wait_timeout_while(planned, delay, |it| it.releases == 0));
            }
            None => {}
        }
        Ok(())
    }

    fn release(&self) {
        lock(&self.0.0).releases += 1;
        self.0.1.notify_all();
    }
}

struct Faulty {
    inner: Box<dyn Transport>,
    faults: Faults,
}

impl Transport for Faulty {
    fn name(&self) -> &str {
        self.inner.name()
    }

    fn rank(&self) -> usize {
        self.inner.rank()
    }

    fn size(&self) -> usize {
        self.inner.size()
    }

    fn uses_device_memory(&self) -> bool {
        self.inner.uses_device_memory()
    }

    fn connect(&self, device: &Device) -> Result<()> {
        self.faults.strike(FaultSite::Creation).and_then(|()| self.inner.connect(device))
    }

    fn run(&self, operation: Operation, buffers: Buffers<'_>) -> Result<()> {
        self.faults.strike(FaultSite::Transfer).and_then(|()| self.inner.run(operation, buffers))
    }

    fn check(&self) -> Result<()> {
        self.faults.strike(FaultSite::HealthCheck).and_then(|()| self.inner.check())
    }

    fn awaited(&self) -> Vec<usize> {
        self.inner.awaited()
    }

    fn close(&self) -> Result<()> {
        self.inner.close().map(|()| self.faults.release())
    }

    fn abort(&self, cause: &Error) {
        self.inner.abort(cause);
        self.faults.release();
    }
}
