//! The recorded graph: what a step computes, with no values and no addresses in it.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::panic::Location;
use std::sync::Arc;

use smallvec::SmallVec;

use crate::convolution::{Pooling, Role, Window};
use crate::custom::CustomKernel;
use crate::layout::Shape;
use crate::library::{
    AttentionOptions, Collective, DeltaRule, DeltaRuleGrad, DeltaSteps, GroupedOuter,
    GroupedProduct, PackedProduct, PagedAttention,
};
use crate::ops::{BinaryOp, ReduceOp, UnaryOp};
use crate::{DType, Literal};

/// A node's position in [`Graph::nodes`].
pub type NodeId = usize;

/// A step. Equal graphs share one plan.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Graph {
    /// In the order of recording, so arguments come before their uses.
    pub nodes: Vec<Node>,
    /// The buffers that the step is given.
    pub inputs: Vec<Input>,
    /// How many scalar slots the step is given.
    pub scalars: usize,
    /// The nodes that go into fresh buffers: of any op, and possibly one node twice.
    pub outputs: Vec<NodeId>,
    /// The variables that change. All reads see the values from before the step.
    pub writes: Vec<Write>,
    /// How its plan is to save memory.
    pub economy: Economy,
}

impl Graph {
    /// The nodes that outlive the step: its outputs, and then the variables' new values.
    pub(crate) fn results(&self) -> impl Iterator<Item = NodeId> {
        self.outputs.iter().copied().chain(self.writes.iter().map(|write| write.value))
    }

    /// Replaces each of [`Graph::results`], in their order.
    pub(crate) fn rename_results(&mut self, mut rename: impl FnMut(NodeId) -> NodeId) {
        let written = self.writes.iter_mut().map(|write| &mut write.value);
        for result in self.outputs.iter_mut().chain(written) {
            *result = rename(*result);
        }
    }
}

/// How plans save a device's memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Economy {
    /// The memory that they are sized for, if that is not all of the device's.
    pub memory_bytes: Option<usize>,
    /// Whether what recomputed regions start from waits on the host for the backward pass.
    pub offloads_activations: bool,
}

/// A dense buffer that a step is given.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Input {
    /// Its size.
    pub bytes: usize,
    /// Variables keep their address from run to run; other inputs seldom do.
    pub is_variable: bool,
    /// Whether it comes from [`Backend::allocate_on_host`](crate::Backend::allocate_on_host).
    pub on_host: bool,
}

/// The new value of a variable.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Write {
    pub input: usize,
    pub value: NodeId,
}

/// One operation. A node with several results has the shape and type of the first.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Node {
    pub op: Op,
    pub args: SmallVec<[NodeId; 3]>,
    pub shape: Shape,
    pub dtype: DType,
    pub source: Source,
}

impl Node {
    /// The number of elements.
    pub fn numel(&self) -> usize {
        self.shape.iter().product()
    }

    /// The size of its elements together.
    pub(crate) fn bytes(&self) -> usize {
        self.numel() * self.dtype.size()
    }
}

/// The line that recorded a node. Only the flags are compared, which keeps the rest out of plan keys.
#[derive(Clone, Copy, Debug)]
pub struct Source {
    /// The caller's line.
    pub location: &'static Location<'static>,
    /// Whether the node belongs to the gradient of that line.
    pub backward: bool,
    /// Whether the node repeats a forward node, so that the result of that need not be kept.
    pub recomputed: bool,
    /// Whether it does so for a region of the user's, such as a block, and not within one layer.
    pub in_block: bool,
    /// Whether a matmul may round its factors to 8 bits, as may those of its gradient.
    pub fp8: bool,
    /// Counts nodes as they are recorded, and wraps. A gradient's nodes have their forward node's.
    pub serial: u32,
    /// Inside the compiler, the position in its graph of the node that this one stems from.
    pub node: u32,
}

impl Source {
    /// The caller's line, in the forward direction.
    #[track_caller]
    pub fn caller() -> Source {
        let location = Location::caller();
        Source {
            location,
            backward: false,
            recomputed: false,
            in_block: false,
            fp8: false,
            serial: 0,
            node: 0,
        }
    }
}

impl PartialEq for Source {
    fn eq(&self, other: &Source) -> bool {
        let flags = |it: &Source| [it.backward, it.recomputed, it.in_block, it.fp8];
        flags(self) == flags(other)
    }
}

impl Eq for Source {}

impl Hash for Source {
    fn hash<H: Hasher>(&self, _: &mut H) {}
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let prefix = if self.backward { "the gradient of " } else { "" };
        write!(f, "{prefix}{}:{}", self.location.file(), self.location.line())
    }
}

/// What a node does. Element-wise ops broadcast their arguments, whose types may differ within one
/// class, to the node's shape, compute in that class and round to the node's type.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Op {
    /// The buffer at this position of [`Graph::inputs`].
    Input(usize),
    /// The one element in this scalar slot: an `f32` or an `i64`.
    Scalar(usize),
    /// Every element is a number that belongs to a formula, never one that a user chose.
    Const(Literal),
    /// Every element is its own row-major index.
    Iota,
    /// Element-wise.
    Unary(UnaryOp),
    /// Element-wise.
    Binary(BinaryOp),
    /// `(condition, if true, if false)`, element-wise.
    Select,
    /// Conversion to the node's type, as [`crate::kernel::Instr::Convert`] defines it.
    Cast,
    /// `(keys)`: the elements fall into equal runs, one for each key, and each is
    /// [`crate::random::uniform`] of its index within its run.
    Random,
    /// The argument, whose elements must lie in `0..limit`.
    CheckIndex(usize),
    /// Reduces each dimension that is 1 in the node's shape; the rank stays.
    Reduce(ReduceOp),
    /// The same elements in the node's shape.
    Reshape,
    /// Dimension `i` of the result is dimension `order[i]` of the argument.
    Permute(Shape),
    /// The argument, repeated to the node's shape.
    Broadcast,
    /// A run along one dimension, at an offset that follows from shapes alone.
    #[allow(missing_docs)]
    Slice { axis: usize, start: usize },
    /// The arguments, joined along this dimension.
    Concat(usize),
    /// `(source, indices)`: picks along this dimension. The indices broadcast to the node's shape
    /// and are known to be in range; the source has the node's shape in every other dimension.
    Gather(usize),
    /// `(base [rows, width], indices [count], values [count, width])`: adds each row of values to
    /// the row of base that its index names. The indices are `i64` and known to be in range.
    IndexAdd,
    /// `(base [rows, width], indices [count], values [count, width])`: see [`crate::library::PutRows`].
    PutRows,
    /// `(f32 or i64 keys)`: the `i64` positions that sort each row, as many as the node's rows hold.
    /// Equal keys keep their order, the zeros are equal, and NaN is the greatest key.
    #[allow(missing_docs)]
    ArgSort { descending: bool },
    /// A user's kernel, whose outputs are its parts.
    Custom(Arc<CustomKernel>),
    /// One result of a node that has several.
    Part(usize),
    /// A formula that is one node until it is compiled.
    Composite(Composite),
    /// `([.., m, k], [.., k, n])` with equal leading dimensions, summed in f32.
    Matmul,
    /// The pass of a convolution that computes the tensor of this role from the other two.
    Convolution(Role, Box<Window>),
    /// Over `[batch, height, width, channels]`, with the stops that the shapes have.
    Pool(Pooling, Box<Window>),
    /// [`AttentionOptions::arguments`] give the output as `[b, sq, h, d]`, and the natural
    /// log-sum-exp of the scores as f32 `[b, h, sq, 1]`.
    Attention(AttentionOptions),
    /// [`AttentionOptions::gradient_arguments`] give the gradients of q, k and v, each with
    /// positions before heads.
    AttentionGrad(AttentionOptions),
    /// Its arguments are [`PagedAttention::arguments`].
    PagedAttention(Box<PagedAttention>),
    /// Its arguments are the operands that it reads.
    PackedProduct(Box<PackedProduct>),
    /// Likewise.
    GroupedProduct(Box<GroupedProduct>),
    /// Likewise.
    GroupedOuter(Box<GroupedOuter>),
    /// Likewise.
    DeltaRule(Box<DeltaRule>),
    /// Likewise.
    DeltaRuleGrad(Box<DeltaRuleGrad>),
    /// Likewise.
    DeltaSteps(Box<DeltaSteps>),
    /// `(input, the collective before it?)`. The input is first cast to the node's type, and the node
    /// is as many of the output's first elements as its shape holds.
    Collective(Collective),
}

impl Op {
    /// Whether it can meet an index that is out of range.
    pub fn checks_indices(&self) -> bool {
        use Op::*;
        matches!(
            self,
            CheckIndex(_) | PutRows | PagedAttention(_) | Composite(self::Composite::CrossEntropy)
        )
    }
}

/// Formulas that expand into primitives. They compute in f32 and round once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Composite {
    /// `(x, epsilon, weight?, bias?)` over the last dimension: layer norm if `centered`, else RMS norm.
    #[allow(missing_docs)]
    Norm { centered: bool },
    /// `(x, weight, bias, mean, inverse, scale)` gives `(x - mean) * scale + bias`. The mean and
    /// the inverse deviation are those of `x`, and `scale` is `inverse * weight`.
    BatchNorm,
    /// Over this dimension.
    Softmax(usize),
    /// Over this dimension.
    LogSoftmax(usize),
    /// `(logits [rows, classes], labels [rows, 1])` gives each row's loss as f32 `[rows, 1]`,
    /// which is 0 where the label is [`IGNORED_LABEL`].
    CrossEntropy,
    /// `1 / (1 + exp(-x))`.
    Sigmoid,
    /// The exact form, or the one through `tanh`.
    #[allow(missing_docs)]
    Gelu { tanh: bool },
    /// `(from, to, weight)` gives `from + weight * (to - from)`.
    Lerp,
    /// `(p, m, v, decay, step, correction, epsilon)` gives
    /// `p * decay - step * m / (sqrt(v) * correction + epsilon)`.
    AdamUpdate,
    /// `(table [256], codes)` gives each `u8` code's entry. The codes are [`Fp8::E4M3`], and the table
    /// holds their values times one scale, so a product that takes 8-bit factors reads the codes.
    ///
    /// [`Fp8::E4M3`]: crate::plan::Fp8::E4M3
    FromFp8,
}

/// The square root of 2/π: GELU's `tanh` form is `x/2 * (1 + tanh(SCALE * (x + CUBIC * x³)))`.
pub const GELU_SCALE: f64 = std::f64::consts::FRAC_2_SQRT_PI * std::f64::consts::FRAC_1_SQRT_2;

/// See [`GELU_SCALE`].
pub const GELU_CUBIC: f64 = 0.044715;

/// The label of a row that cross-entropy leaves out.
pub const IGNORED_LABEL: i64 = -100;
