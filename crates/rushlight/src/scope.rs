//! What the current thread is recording for: gradients, mixed precision, a step.

use std::cell::Cell;

use rushlight_ir::graph::Source;

use crate::DType;

#[derive(Clone, Copy)]
pub(crate) struct Scope {
    pub tracks_gradients: bool,
    pub autocast: DType,
    pub fp8: bool,
    pub in_step: bool,
    pub on_host: bool,
    /// The line whose gradient is being recorded.
    pub gradient_of: Option<Source>,
}

thread_local! {
    static SCOPE: Cell<Scope> = const {
        Cell::new(Scope {
            tracks_gradients: true,
            autocast: DType::F32,
            fp8: false,
            in_step: false,
            on_host: false,
            gradient_of: None,
        })
    };
}

impl Scope {
    pub fn current() -> Scope {
        SCOPE.get()
    }

    /// Makes this the current scope until the guard is dropped.
    #[must_use]
    pub fn enter(self) -> ScopeGuard {
        ScopeGuard(SCOPE.replace(self))
    }
}

pub(crate) struct ScopeGuard(Scope);

impl Drop for ScopeGuard {
    fn drop(&mut self) {
        SCOPE.set(self.0);
    }
}

/// Runs `record` without keeping what [`Tensor::backward`](crate::Tensor::backward) would need.
pub fn no_grad<T>(record: impl FnOnce() -> T) -> T {
    let _scope = Scope { tracks_gradients: false, ..Scope::current() }.enter();
    record()
}

/// Runs `make`, and with `true` has the large variables that it makes wait in the host's memory, on a
/// device that [can offload](crate::Device::can_offload).
///
/// A step copies each to the device shortly before it is needed, and back if it has changed. A table
/// whose rows are only looked up is read where it lies. No bit of any result changes.
pub fn on_host<T>(is_on_host: bool, make: impl FnOnce() -> T) -> T {
    let _scope = Scope { on_host: is_on_host, ..Scope::current() }.enter();
    make()
}

/// Runs `record` in mixed precision: matmuls and attention cast their inputs to `dtype`.
///
/// Parameters keep their own precision and get their gradients in it. They are read through a
/// copy in `dtype`, which every assignment keeps current. Sums, norms, softmax and losses work in
/// f32 as always. `DType::F32` turns the casts off.
///
/// ```
/// use rushlight::prelude::*;
///
/// let device = Device::cpu()?;
/// let layer = Linear::new(8, 2, &device)?;
/// let output = autocast(DType::BF16, || layer.forward(&Tensor::randn([4, 8], &device)));
/// assert_eq!(output.dtype(), DType::BF16);
/// assert_eq!(output.sum().backward().get(layer.weight()).unwrap().dtype(), DType::F32);
/// # Ok::<(), rushlight::Error>(())
/// ```
///
/// # Panics
/// If `dtype` is not a float type.
#[track_caller]
pub fn autocast<T>(dtype: DType, record: impl FnOnce() -> T) -> T {
    assert!(dtype.is_float(), "autocast needs a float type, not {dtype}");
    let outer = Scope::current();
    let _scope = Scope { autocast: dtype, fp8: outer.fp8 && dtype == DType::BF16, ..outer }.enter();
    record()
}

/// Runs `record` as [`autocast`] does in bf16, but lets large matmuls and their gradients round
/// their factors to 8 bits.
///
/// Each factor is scaled by its largest magnitude, and a product is off by about 4% of its typical
/// size. Small matmuls stay in bf16, as do all on a device other than an NVIDIA GPU of compute
/// capability 8.9 or more. An [`autocast`] to another type than bf16 turns it off.
pub fn autocast_fp8<T>(record: impl FnOnce() -> T) -> T {
    let _scope = Scope { autocast: DType::BF16, fp8: true, ..Scope::current() }.enter();
    record()
}
