//! The leaves of a module tree other than parameters. A clone is the same leaf.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};

use crate::error::invalid;
use crate::variable::Placement;
use crate::{Device, Result, Sharding, Tensor, Variable};

/// A tensor that belongs to a module and is not trained, such as a running mean.
#[derive(Clone, Debug)]
pub struct Buffer {
    pub(crate) variable: Variable,
    persistent: bool,
}

impl Buffer {
    /// A buffer that is saved with its module.
    pub fn new(value: &Tensor) -> Result<Buffer> {
        Buffer::among(None, value)
    }

    /// With a `sharding`, each rank holds a share of a matrix.
    pub(crate) fn among(sharding: Option<&Sharding>, value: &Tensor) -> Result<Buffer> {
        Ok(Buffer {
            variable: Variable::placed(value, sharding.map(Placement::new))?,
            persistent: true,
        })
    }

    /// A buffer that moves with its module but is neither saved nor loaded.
    pub fn non_persistent(value: &Tensor) -> Result<Buffer> {
        Ok(Buffer { persistent: false, ..Buffer::new(value)? })
    }

    /// Whether the buffer is saved with its module.
    pub fn is_persistent(&self) -> bool {
        self.persistent
    }

    /// The current value.
    #[track_caller]
    pub fn tensor(&self) -> Tensor {
        self.variable.tensor()
    }

    /// Records a new value, as a forward pass does.
    ///
    /// # Panics
    /// If the value has another shape, dtype or device.
    #[track_caller]
    pub fn assign(&self, value: &Tensor) {
        self.variable.assign(value);
    }

    /// Replaces the value at once. One of another shape, dtype or device is refused.
    pub fn replace(&self, value: &Tensor) -> Result<()> {
        let (shape, dtype) = (self.variable.shape(), self.variable.dtype());
        if value.shape() != shape || value.dtype() != dtype {
            return Err(invalid(format!(
                "a buffer of {dtype} {shape:?} cannot take a value of {} {:?}",
                value.dtype(),
                value.shape()
            )));
        }
        if *value.device() != self.variable.device() {
            return Err(invalid(
                "a buffer cannot take a value from another device: use `to_device`",
            ));
        }
        self.variable.load(value)
    }

    pub(crate) fn move_to(&self, device: &Device) -> Result<()> {
        move_variable(&self.variable, device)
    }
}

pub(super) fn move_variable(variable: &Variable, device: &Device) -> Result<()> {
    if variable.device() == *device {
        return Ok(());
    }
    variable.replace(&variable.tensor().to_device(device)?)
}

/// A number on the host that is saved with its module, as an `i64` of rank 0.
#[derive(Clone, Debug, Default)]
pub struct Counter(Arc<AtomicI64>);

impl Counter {
    /// A counter that starts at `value`.
    pub fn new(value: i64) -> Counter {
        Counter(Arc::new(AtomicI64::new(value)))
    }

    /// The current value.
    pub fn get(&self) -> i64 {
        self.0.load(Ordering::Relaxed)
    }

    /// Changes the value.
    pub fn set(&self, value: i64) {
        self.0.store(value, Ordering::Relaxed);
    }

    /// Adds one.
    pub fn increment(&self) {
        self.0.fetch_add(1, Ordering::Relaxed);
    }

    pub(super) fn address(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }
}

/// A switch on the host that is saved with its module, as a `bool` of rank 0.
#[derive(Clone, Debug, Default)]
pub struct Flag(pub(super) Counter);

impl Flag {
    /// A flag that starts at `value`.
    pub fn new(value: bool) -> Flag {
        Flag(Counter::new(value.into()))
    }

    /// The current value.
    pub fn get(&self) -> bool {
        self.0.get() != 0
    }

    /// Changes the value.
    pub fn set(&self, value: bool) {
        self.0.set(value.into());
    }
}
