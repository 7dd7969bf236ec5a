//! The tensor handle, and the recording that all its operations share.

mod activations;
mod attention;
mod convolution;
mod create;
mod delta;
mod display;
mod division;
mod einsum;
mod elementwise;
mod formula;
mod functions;
mod groups;
mod index;
mod losses;
mod matmul;
#[cfg(feature = "ndarray")]
mod ndarray;
mod npy;
mod operand;
mod pooling;
mod random;
mod read;
mod rearrange;
mod reduce;
mod resize;
mod scan;
mod scatter;
mod slice;
mod sort;
mod statistics;
mod view;
pub(crate) mod window;

use std::fmt;
use std::sync::Arc;

use rushlight_ir::graph::{Op, Source};
use rushlight_ir::layout::{Shape, shape_of};
use smallvec::{SmallVec, smallvec};

pub use self::attention::AttentionOptions;
pub use self::convolution::ConvOptions;
pub use self::delta::DeltaRule;
pub use self::functions::IGNORED_LABEL;
pub use self::groups::Groups;
pub use self::losses::{CrossEntropyOptions, Reduction};
pub use self::operand::{Dim, Dims, Operand};
pub use self::pooling::PoolOptions;
pub use self::read::Readback;
pub use self::rearrange::Padding;
pub use self::resize::Interpolation;
pub use self::slice::{Span, Spans};
pub use self::window::PerAxis;
use crate::engine::node::{Data, Kind, Node, Recipe, State, Stored, Tracking};
use crate::scope::Scope;
use crate::{DType, Device};

/// The longest chain of unevaluated nodes outside a step. A loop that never reads is cut here.
const DEPTH_LIMIT: usize = 2048;

/// The same inside a step, where it is far above any model's depth.
const DEPTH_LIMIT_IN_STEP: usize = 65_536;

/// More elements than any device holds, yet few enough that sums of sizes cannot overflow.
const MAX_ELEMENTS: usize = usize::MAX >> (usize::BITS / 2 - 14);

/// An immutable array on a device. Cloning it copies a handle, not the data.
///
/// Operations only record: the work is done when a [`Device::step`] ends or a result is read.
/// Names and meanings follow PyTorch, broadcasting included. An operation panics, naming the
/// caller's line, if its shapes, types or devices do not fit.
///
/// ```
/// # use rushlight::prelude::*;
/// # let device = Device::cpu()?;
/// let x = Tensor::from_vec(vec![1.0f32, 2.0, 3.0, 4.0], [2, 2], &device);
/// let y = (x.matmul(&x.t()) + 1.0).sum_dim(-1, false);
/// assert_eq!(y.to_vec::<f32>()?, [18.0, 38.0]);
/// # Ok::<(), rushlight::Error>(())
/// ```
#[derive(Clone)]
pub struct Tensor(pub(crate) Arc<Node>);

impl Tensor {
    /// The sizes of its dimensions.
    pub fn shape(&self) -> &[usize] {
        &self.0.shape
    }

    /// The size of one dimension.
    #[track_caller]
    pub fn size(&self, dim: impl Dim) -> usize {
        self.shape()[self.axis(dim)]
    }

    /// The number of dimensions.
    pub fn rank(&self) -> usize {
        self.shape().len()
    }

    /// The number of elements.
    pub fn numel(&self) -> usize {
        self.shape().iter().product()
    }

    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.0.dtype
    }

    /// The device that it belongs to.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// The same values, cut off from the gradient.
    #[track_caller]
    pub fn detach(&self) -> Tensor {
        self.alias(Kind::Detach, Tracking::Untracked)
    }

    /// Records `op`, and flushes if the chain of unevaluated nodes has grown too long.
    #[track_caller]
    pub(crate) fn record(op: Op, args: &[&Tensor], shape: Shape, dtype: DType) -> Tensor {
        let state = State::of_op(op, args, dtype);
        let depth = state.depth;
        let tensor = Tensor::with_state(shape, dtype, args[0].device(), state);
        let scope = Scope::current();
        let limit = if scope.in_step { DEPTH_LIMIT_IN_STEP } else { DEPTH_LIMIT };
        // During a backward pass the whole tape is held, and all of it would be stored.
        if scope.gradient_of.is_none() && depth > limit {
            let mut engine = tensor.device().engine_for_flush();
            engine.deferred = tensor.device().evaluate(&mut engine, &[&tensor]).err();
            tensor.0.state().depth = 0;
        }
        tensor
    }

    /// Records `op`, and never flushes.
    #[track_caller]
    pub(crate) fn record_only(op: Op, args: &[&Tensor], shape: Shape, dtype: DType) -> Tensor {
        Tensor::with_state(shape, dtype, args[0].device(), State::of_op(op, args, dtype))
    }

    /// One result of an op that has several. The engine's `has_parts` must list that op.
    #[track_caller]
    pub(crate) fn part(&self, position: usize, shape: &[usize], dtype: DType) -> Tensor {
        Tensor::record(Op::Part(position), &[self], shape.into(), dtype)
    }

    #[track_caller]
    pub(crate) fn of_stored(
        stored: Stored,
        shape: &[usize],
        dtype: DType,
        device: &Device,
    ) -> Tensor {
        let state = State { data: Some(Data::Stored(stored)), ..State::default() };
        Tensor::with_state(shape.into(), dtype, device, state)
    }

    /// A node with this tensor's value.
    #[track_caller]
    pub(crate) fn alias(&self, kind: Kind, tracking: Tracking) -> Tensor {
        self.like(Recipe { kind, args: smallvec![self.clone()] }, tracking)
    }

    /// A node with this tensor's shape and type.
    #[track_caller]
    pub(crate) fn like(&self, recipe: Recipe, tracking: Tracking) -> Tensor {
        self.beside(recipe, tracking, self.shape(), self.dtype())
    }

    /// A node on this tensor's device.
    #[track_caller]
    pub(crate) fn beside(
        &self,
        recipe: Recipe,
        tracking: Tracking,
        shape: &[usize],
        dtype: DType,
    ) -> Tensor {
        let depth = recipe.args.iter().map(|arg| arg.0.state().depth + 1).max().unwrap_or(0);
        let state = State { data: None, recipe: Some(recipe), tracking, depth };
        Tensor::with_state(shape_of(shape), dtype, self.device(), state)
    }

    #[track_caller]
    #[inline(always)]
    fn with_state(shape: Shape, dtype: DType, device: &Device, state: State) -> Tensor {
        assert!(is_possible(&shape), "{shape:?} is too large a shape");
        let scope = Scope::current();
        let is_matmul = |recipe: &Recipe| matches!(recipe.kind, Kind::Op(Op::Matmul));
        let fp8 = scope.fp8 && state.recipe.as_ref().is_some_and(is_matmul);
        let source = scope.gradient_of.unwrap_or(Source { fp8, ..Source::caller() });
        Node::create(shape, dtype, device, source, state)
    }

    #[track_caller]
    pub(crate) fn check_same_device(&self, what: &str, other: &Tensor) {
        let (own, others) = (self.device(), other.device());
        if own != others {
            let same_id = own.info().id() == others.info().id();
            let hint = if same_id { ", opened twice; clone one Device" } else { "; use to_device" };
            panic!("{what} mixes devices: {self:?} and {other:?}{hint}");
        }
    }

    #[track_caller]
    pub(crate) fn check_float(&self, what: &str) {
        assert!(self.dtype().is_float(), "{what} needs a float type, not {self:?}");
    }

    #[track_caller]
    pub(crate) fn axis(&self, dim: impl Dim) -> usize {
        match dim.resolve(self.rank()) {
            Some(axis) => axis,
            None => panic!("{self:?} has no dimension {dim}"),
        }
    }

    pub(crate) fn own_shape(&self) -> Shape {
        shape_of(self.shape())
    }

    /// This tensor's shape with another size for one dimension.
    pub(crate) fn shape_with(&self, axis: usize, size: usize) -> Shape {
        let mut shape = self.own_shape();
        shape[axis] = size;
        shape
    }
}

impl State {
    #[track_caller]
    #[inline(always)]
    fn of_op(op: Op, args: &[&Tensor], dtype: DType) -> State {
        let (mut state, mut owned) = (State::default(), SmallVec::new());
        for &arg in args {
            args[0].check_same_device("this operation", arg);
            owned.push(arg.clone());
            let arg = arg.0.state();
            state.tracking = state.tracking.max(arg.tracking);
            state.depth = state.depth.max(arg.depth + 1);
        }
        if !dtype.is_float() || !Scope::current().tracks_gradients {
            state.tracking = Tracking::Untracked;
        }
        state.recipe = Some(Recipe { kind: Kind::Op(op), args: owned });
        state
    }
}

fn is_possible(shape: &[usize]) -> bool {
    let count = shape.iter().try_fold(1usize, |count, &size| count.checked_mul(size.max(1)));
    count.is_some_and(|count| count <= MAX_ELEMENTS)
}

/// Shows the type, shape and device, and evaluates nothing.
impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?} on {}", self.dtype(), self.shape(), self.device())
    }
}
