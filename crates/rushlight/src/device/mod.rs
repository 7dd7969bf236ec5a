//! Devices: where tensors live and steps run.

mod absent;
mod discovery;
mod draft;
pub(crate) mod executor;
mod info;
mod memory;
mod random;
mod repeated;
mod step;
#[cfg(feature = "wgpu")]
mod wgpu;

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Mutex, MutexGuard, Weak};

#[cfg(all(feature = "cuda", not(target_family = "wasm")))]
use rushlight_cuda as cuda;
use rushlight_ir::Backend;

#[cfg(any(not(feature = "cuda"), target_family = "wasm"))]
use self::absent::cuda;
#[cfg(not(feature = "wgpu"))]
use self::absent::wgpu;
pub use self::draft::{Draft, PlannedStep};
pub use self::info::{DeviceInfo, Stats};
pub use self::random::RandomState;
pub use self::repeated::RepeatedStep;
pub use self::step::StepOutput;
#[cfg(feature = "wgpu")]
pub use self::wgpu::WgpuHandles;
use crate::engine::Engine;
use crate::sharding::Line;
use crate::sync::lock;
use crate::variable;

/// A processor with its memory, its compiled plans and its random state.
///
/// Open a device once and clone it. Each call of a constructor gives an independent device, even
/// on the same hardware, and tensors of different devices do not mix.
///
/// ```
/// use rushlight::prelude::*;
///
/// let (first, second) = (Device::open("cpu")?, Device::open("cpu")?);
/// let sum = first.step(|| Tensor::ones([3], DType::F32, &first).sum())?;
/// let moved = sum.to_device(&second)?;
/// assert_eq!(moved.item::<f32>()?, 3.0);
/// # Ok::<(), rushlight::Error>(())
/// ```
#[derive(Clone)]
pub struct Device(Arc<Shared>);

pub(crate) struct Shared {
    info: DeviceInfo,
    passed_over: Vec<String>,
    is_stand_in: bool,
    engine: Mutex<Engine>,
    random: Mutex<RandomState>,
    /// The variables assigned since the last flush.
    pub assigned: Mutex<Vec<Weak<variable::Shared>>>,
    /// One for each of its communicators.
    pub lines: Mutex<Vec<Weak<Line>>>,
    pub live_nodes: AtomicUsize,
    /// Counts the times that a variable may have left its memory.
    pub moves: AtomicUsize,
    #[cfg(feature = "wgpu")]
    wgpu: Option<WgpuHandles>,
}

impl Shared {
    fn new(backend: Box<dyn Backend>, passed_over: Vec<String>) -> Shared {
        Shared {
            info: DeviceInfo(backend.info().clone()),
            passed_over,
            is_stand_in: false,
            engine: Mutex::new(Engine::new(backend)),
            random: Mutex::new(RandomState::new(0, 0, 0)),
            assigned: Mutex::default(),
            lines: Mutex::default(),
            live_nodes: AtomicUsize::new(0),
            moves: AtomicUsize::new(0),
            #[cfg(feature = "wgpu")]
            wgpu: None,
        }
    }
}

impl Device {
    pub(crate) fn from_backend(backend: Box<dyn Backend>, passed_over: Vec<String>) -> Device {
        Device(Arc::new(Shared::new(backend, passed_over)))
    }

    /// What the device is.
    pub fn info(&self) -> &DeviceInfo {
        &self.0.info
    }

    /// Why [`Device::best`] did not take each faster device that it saw.
    pub fn passed_over(&self) -> &[String] {
        &self.0.passed_over
    }

    /// Counts of plans and memory so far.
    pub fn stats(&self) -> Stats {
        let engine = self.engine();
        let (plan_hits, plan_misses) = (engine.plans.hits, engine.plans.misses);
        Stats {
            plan_hits,
            plan_misses,
            memory: engine.backend.memory(),
            host_bytes: engine.hosted.bytes(),
        }
    }

    /// The memory that no program has taken, or `None` where the API does not tell, as in wgpu.
    pub fn free_bytes(&self) -> Option<u64> {
        self.engine().backend.free_bytes().map(|bytes| bytes as u64)
    }

    /// False once the device is known to be lost, as after a reset of its driver. Its tensors are
    /// then gone: open a device anew and load a checkpoint. This does not wait for queued work.
    pub fn is_usable(&self) -> bool {
        self.engine().backend.is_usable()
    }

    pub(crate) fn shared(&self) -> &Shared {
        &self.0
    }

    pub(crate) fn engine(&self) -> MutexGuard<'_, Engine> {
        lock(&self.0.engine)
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Device) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Device {}

impl Hash for Device {
    fn hash<H: Hasher>(&self, state: &mut H) {
        Arc::as_ptr(&self.0).hash(state);
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.info().id())
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({self})")
    }
}
