//! The variables that gradients are taken for.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ops::Deref;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};

use super::packed::{EightBit, Nibbles, Packed};
use super::{Placement, Shared, Variable, VariableId};
use crate::engine::node::{Kind, Tracking};
use crate::error::invalid;
use crate::four_bit::NF4_BLOCK;
use crate::scope::Scope;
use crate::{DType, Device, FourBit, Groups, Result, Sharding, Tensor, on_host};

/// A variable that gradients are taken for. A clone is the same parameter, which is how weights are tied.
#[derive(Clone, Debug)]
pub struct Parameter(Variable);

impl Parameter {
    /// A trainable parameter that starts as `value`.
    ///
    /// # Panics
    /// If `value` is not of a float type.
    #[track_caller]
    pub fn new(value: &Tensor) -> Result<Parameter> {
        value.check_float("a parameter");
        let placement = Sharding::ambient(value.device()).as_ref().map(Placement::new);
        let parameter = Parameter(Variable::placed(value, placement)?);
        parameter.set_trainable(true);
        Ok(parameter)
    }

    /// A frozen parameter of zeros that takes only the memory of a [packed](Self::pack) one.
    ///
    /// # Panics
    /// If `dtype` is not a float type.
    #[track_caller]
    pub fn packed_zeros(shape: &[usize], dtype: DType, device: &Device) -> Result<Parameter> {
        Parameter::packed_zeros_in_blocks(shape, NF4_BLOCK, dtype, device)
    }

    /// The same for values whose blocks have another size than NF4's.
    #[doc(hidden)]
    #[track_caller]
    pub fn packed_zeros_in_blocks(
        shape: &[usize],
        block: usize,
        dtype: DType,
        device: &Device,
    ) -> Result<Parameter> {
        let parameter = Parameter::new(&Tensor::zeros([0], dtype, device))?;
        let zeros = Nibbles::zeros(shape, block, dtype, parameter.placement(), device)?;
        parameter.hold(Packed::Four(zeros)).map(|()| parameter)
    }

    /// A frozen matrix of zeros in bf16 that takes only the memory of [one in FP8](Self::pack_fp8).
    pub fn fp8_zeros(shape: [usize; 2], device: &Device) -> Result<Parameter> {
        let parameter = Parameter::new(&Tensor::zeros([0], DType::BF16, device))?;
        let zeros = EightBit::zeros(&shape, parameter.placement(), device)?;
        parameter.hold(Packed::Eight(zeros)).map(|()| parameter)
    }

    /// Records that it takes random values with the standard deviation `spread`. They are normal, or
    /// if it is packed about so: the device then draws their codes, and no wider copy ever exists.
    #[track_caller]
    pub fn draw(&self, spread: f64) {
        let packed = self.0.state().packed.clone();
        match packed {
            Some(packed) => packed.draw(spread),
            None => self
                .assign(&(Tensor::randn(self.shape(), &self.device()) * spread).to(self.dtype())),
        }
    }

    /// Freezes the parameter, and has it hold `values` in four bits in the place of its own.
    ///
    /// It keeps its type. Each use decodes it, and a [`Linear`](crate::nn::Linear) does so again in
    /// the backward pass instead of keeping the result. It is dense again once it is loaded,
    /// replaced, converted or moved.
    pub fn pack(&self, values: &FourBit) -> Result<()> {
        if values.shape != self.shape() {
            let (own, other) = (self.shape(), &values.shape);
            return Err(invalid(format!("a parameter of {own:?} cannot take values of {other:?}")));
        }
        let device = self.device();
        let old = self.0.state().packed.clone();
        self.hold(on_host(self.0.0.prefers_host, || {
            let old = old.as_deref().and_then(Packed::nibbles);
            Nibbles::upload(values, old, self.placement(), &device).map(Packed::Four)
        })?)
    }

    /// Freezes a matrix, and has it hold `values` rounded to FP8, under one scale, in the place of its own.
    ///
    /// Under [`autocast_fp8`](crate::autocast_fp8), products with a bf16 parameter read those bytes as
    /// they are. Every other use decodes them, as it would [four bits](Self::pack).
    pub fn pack_fp8(&self, values: &Tensor) -> Result<()> {
        let shape = self.shape();
        if values.shape() != shape || shape.len() != 2 || !values.dtype().is_float() {
            return Err(invalid(format!("a parameter of {shape:?} cannot take {values:?} in FP8")));
        }
        let bytes = values.shared_bytes()?;
        let old = self.0.state().packed.clone();
        if let Some(Packed::Eight(own)) = old.as_deref() {
            return own.load(&bytes, values.dtype());
        }
        let zeros = || EightBit::zeros(&shape, self.placement(), &self.device());
        let own = on_host(self.0.0.prefers_host, zeros)?;
        own.load(&bytes, values.dtype())?;
        self.hold(Packed::Eight(own))
    }

    fn hold(&self, packed: Packed) -> Result<()> {
        self.replace(&Tensor::zeros([0], self.dtype(), &self.device()))?;
        self.set_trainable(false);
        self.0.state().packed = Some(Arc::new(packed));
        Ok(())
    }

    /// Whether it is held [in FP8](Self::pack_fp8).
    pub fn is_fp8(&self) -> bool {
        matches!(self.0.state().packed.as_deref(), Some(Packed::Eight(_)))
    }

    /// Whether it is held in four bits or in FP8.
    pub fn is_packed(&self) -> bool {
        self.0.state().packed.is_some()
    }

    /// `x · selfᵀ` straight from four bits, where that is faster and no gradient is wanted.
    #[track_caller]
    pub(crate) fn packed_product(&self, x: &Tensor) -> Option<Tensor> {
        if Scope::current().tracks_gradients {
            return None;
        }
        self.packed_for(x)?.nibbles()?.product(x)
    }

    /// The same with a matrix for each group.
    #[track_caller]
    pub(crate) fn packed_grouped_product(&self, x: &Tensor, groups: &Groups) -> Option<Tensor> {
        self.packed_for(x)?.nibbles()?.grouped_product(x, groups)
    }

    /// A product rounds packed values to their first type and to that of `x`, and to none between.
    fn packed_for(&self, x: &Tensor) -> Option<Arc<Packed>> {
        let rounds_alike = self.dtype() == x.dtype()
            || (self.dtype() == DType::F32 && Scope::current().autocast == x.dtype());
        if rounds_alike { self.0.state().packed.clone() } else { None }
    }

    /// The current value. While the parameter is trainable, gradients flow back to it from here.
    #[track_caller]
    pub fn tensor(&self) -> Tensor {
        // Recomputing stops at a parameter's use, and must go on through a decode.
        if self.is_packed() {
            return self.0.tensor();
        }
        let substitute = SUBSTITUTES.with_borrow(|all| all.as_ref()?.get(&self.id()).cloned());
        if let Some(substitute) = substitute {
            return substitute.tensor();
        }
        let tracked = self.is_trainable() && Scope::current().tracks_gradients;
        let tracking = if tracked { Tracking::Tracked } else { Tracking::Untracked };
        self.0.tensor().alias(Kind::Parameter(WeakParameter(Arc::downgrade(&self.0.0))), tracking)
    }

    /// Whether it gets gradients.
    pub fn is_trainable(&self) -> bool {
        self.0.0.trainable.load(Ordering::Relaxed)
    }

    /// Freezes or thaws it for the operations recorded from now on.
    ///
    /// # Panics
    /// If it is thawed while it [is packed](Self::is_packed).
    #[track_caller]
    pub fn set_trainable(&self, trainable: bool) {
        assert!(
            !(trainable && self.is_packed()),
            "a parameter in four bits or FP8 cannot be trained"
        );
        self.0.0.trainable.store(trainable, Ordering::Relaxed);
    }
}

impl Deref for Parameter {
    type Target = Variable;

    fn deref(&self) -> &Variable {
        &self.0
    }
}

/// The parameters to read in the place of those with these ids.
pub(crate) type Substitutes = Arc<HashMap<VariableId, Parameter>>;

thread_local! {
    static SUBSTITUTES: RefCell<Option<Substitutes>> = const { RefCell::new(None) };
}

/// Runs `record` with `substitutes` in force on this thread.
pub(crate) fn substituting<T>(substitutes: &Substitutes, record: impl FnOnce() -> T) -> T {
    struct Restore(Option<Substitutes>);
    impl Drop for Restore {
        fn drop(&mut self) {
            SUBSTITUTES.set(self.0.take());
        }
    }
    let _restore = Restore(SUBSTITUTES.replace(Some(substitutes.clone())));
    record()
}

/// Weak, because a parameter's next value is computed from its uses.
#[derive(Clone)]
pub(crate) struct WeakParameter(Weak<Shared>);

impl WeakParameter {
    pub fn upgrade(&self) -> Option<Parameter> {
        self.0.upgrade().map(|shared| Parameter(Variable(shared)))
    }
}
