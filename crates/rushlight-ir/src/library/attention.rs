//! Attention and its gradient.

use std::fmt;

use super::{Form, HeadOrder, LibraryOp, Operand, Role, product};
use crate::DType;

/// The settings of attention that select a kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct AttentionOptions {
    /// Query `i` sees the keys `0..=i` only.
    pub causal: bool,
    /// Whether there is a [`Role::Mask`].
    pub masked: bool,
    /// Whether there are [`Role::Ranges`]. It is then not `causal`, since they can say that too.
    pub ranged: bool,
    /// Whether there is a [`Role::Cap`].
    pub capped: bool,
    /// Whether there are [`Role::Sinks`].
    pub has_sinks: bool,
    /// The bits of the `f32` dropout rate, which vendor kernels have built in.
    pub dropout_bits: u32,
}

impl AttentionOptions {
    /// The dropout rate, in `[0, 1)`.
    pub fn dropout(self) -> f32 {
        f32::from_bits(self.dropout_bits)
    }

    /// The roles of the node's arguments, in their order.
    ///
    /// | Role | What it is |
    /// |---|---|
    /// | `Queries` | `[batch, heads, queries, head size]` |
    /// | `Keys`, `Values` | `[batch, key heads, keys, head size]` |
    /// | `Scale` | An `f32` in a scalar slot. |
    /// | `DropoutKey` | An `i64` in a scalar slot. A weight is kept where [`crate::random::uniform`] of its index in `[batch, heads, queries, keys]` is at least the rate. A vendor's kernel may draw its own mask from the key. |
    /// | `Mask` | Booleans that broadcast to the scores: true where a key is seen. |
    /// | `Ranges` | `i32` `[batch, 1, queries, 2]`, in `0..=keys`: each query sees the keys from the first number up to the second, or none. Neither decreases from query to query; if one does, a kernel may give wrong numbers but stays in its memory. |
    /// | `Cap` | A positive `f32` in a scalar slot. Each scaled score `s` becomes `cap * tanh(s / cap)`. |
    /// | `Sinks` | `f32` `[heads, 1, 1]`: one more score in each softmax, whose value is zero. The log-sum-exp includes it, so the gradient's kernels need not know of it. |
    ///
    /// A query that sees no key gives zeros, and without a sink its log-sum-exp may be anything.
    pub fn arguments(self) -> Vec<Role> {
        let optional = [
            (Role::DropoutKey, self.dropout_bits != 0),
            (Role::Mask, self.masked),
            (Role::Ranges, self.ranged),
            (Role::Cap, self.capped),
            (Role::Sinks, self.has_sinks),
        ];
        let mut roles = vec![Role::Queries, Role::Keys, Role::Values, Role::Scale];
        roles.extend(optional.iter().filter(|(_, is_given)| *is_given).map(|(role, _)| role));
        roles
    }

    /// The roles of the arguments of the gradient's node, which start with the forward node's.
    pub fn gradient_arguments(self) -> Vec<Role> {
        [self.arguments(), vec![Role::Output, Role::LogSumExp, Role::OutputGrad]].concat()
    }

    /// The one of `args`, those of either node, that has this role, if any has.
    pub fn optional<T>(self, role: Role, args: &[T]) -> Option<&T> {
        args.get(self.gradient_arguments().iter().position(|&own| own == role)?)
    }

    /// The one of `args` that has this role.
    #[track_caller]
    pub fn argument<T>(self, role: Role, args: &[T]) -> &T {
        self.optional(role, args).expect("the attention has an argument of this role")
    }
}

/// The sizes and settings of `output = dropout(softmax(scale * q kᵀ)) v`, without an explicit
/// mask. No size is 0.
///
/// [`AttentionOptions::arguments`] says what each argument means.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct AttentionProblem {
    pub batch: usize,
    pub heads: usize,
    /// Divides `heads`. Query head `h` uses key and value head `h / (heads / kv_heads)`.
    pub kv_heads: usize,
    pub queries: usize,
    pub keys: usize,
    pub head_size: usize,
    pub dtype: DType,
    /// Query `i` sees the keys `0..=i` only.
    pub causal: bool,
    /// Whether there are [`Role::Ranges`]. It is then not `causal`, since they can say that too.
    pub ranged: bool,
    /// Whether there is a [`Role::Cap`].
    pub capped: bool,
    /// Whether there are [`Role::Sinks`].
    pub has_sinks: bool,
    /// The bits of the `f32` dropout rate, in `[0, 1)`.
    pub dropout_bits: u32,
}

impl AttentionProblem {
    /// The one whose queries and keys have the shapes `q` and `k`.
    pub(crate) fn of(q: &[usize], k: &[usize], dtype: DType, options: AttentionOptions) -> Self {
        let AttentionOptions { causal, masked: _, ranged, capped, has_sinks, dropout_bits } =
            options;
        AttentionProblem {
            batch: q[0],
            heads: q[1],
            kv_heads: k[1],
            queries: q[2],
            keys: k[2],
            head_size: q[3],
            dtype,
            causal,
            ranged,
            capped,
            has_sinks,
            dropout_bits,
        }
    }

    fn options(&self) -> AttentionOptions {
        let AttentionProblem { causal, ranged, capped, has_sinks, dropout_bits, .. } = *self;
        AttentionOptions { causal, masked: false, ranged, capped, has_sinks, dropout_bits }
    }

    /// The dropout rate.
    pub fn dropout(&self) -> f32 {
        self.options().dropout()
    }

    fn operand(&self, role: Role) -> Operand {
        let AttentionProblem { batch, heads, kv_heads, queries, keys, head_size, dtype, .. } =
            *self;
        let by_query = [batch, heads, queries, head_size];
        let by_key = [batch, kv_heads, keys, head_size];
        let argument = Form::Heads(HeadOrder::HeadsFirst);
        let result = Form::Heads(HeadOrder::PositionsFirst);
        let (shape, dtype, form): (&[usize], _, _) = match role {
            Role::Queries => (&by_query, dtype, argument),
            Role::Keys | Role::Values => (&by_key, dtype, argument),
            // cuDNN needs these two in one layout.
            Role::Output | Role::OutputGrad => (&by_query, dtype, Form::DenseHeads),
            Role::QueriesGrad => (&by_query, dtype, result),
            Role::KeysGrad | Role::ValuesGrad => (&by_key, dtype, result),
            Role::Scale | Role::Cap => (&[], DType::F32, Form::Aligned),
            Role::DropoutKey => (&[], DType::I64, Form::Aligned),
            Role::Ranges => (&[batch, queries, 2], DType::I32, Form::Aligned),
            Role::Sinks => (&[heads], DType::F32, Form::Dense),
            Role::LogSumExp => (&[batch, heads, queries], DType::F32, Form::Aligned),
            _ => unreachable!("a fused attention has no {role:?}"),
        };
        Operand::read(role, shape, dtype, form)
    }

    fn operands(&self, arguments: Vec<Role>, results: &[Role]) -> Vec<Operand> {
        let results = results.iter().map(|&role| self.operand(role).written());
        arguments.into_iter().map(|role| self.operand(role)).chain(results).collect()
    }

    /// That of this many products of the size of `q kᵀ`, or of its visible half if causal. A plan
    /// does not know what ranges leave visible, so with those nothing is counted.
    fn flops(&self, products: usize) -> u64 {
        if self.ranged {
            return 0;
        }
        let keys = if self.causal { self.keys.div_ceil(2) } else { self.keys };
        product(&[2, products, self.batch, self.heads, self.queries, keys, self.head_size])
    }
}

pub(super) struct Forward(pub AttentionProblem);

impl LibraryOp for Forward {
    fn operands(&self) -> Vec<Operand> {
        self.0.operands(self.0.options().arguments(), &[Role::Output, Role::LogSumExp])
    }

    fn flops(&self) -> u64 {
        self.0.flops(2)
    }

    fn has_parts(&self) -> bool {
        true
    }
}

pub(super) struct Gradient(pub AttentionProblem);

impl LibraryOp for Gradient {
    fn operands(&self) -> Vec<Operand> {
        let results = [Role::QueriesGrad, Role::KeysGrad, Role::ValuesGrad];
        self.0.operands(self.0.options().gradient_arguments(), &results)
    }

    fn flops(&self) -> u64 {
        self.0.flops(5)
    }

    fn has_parts(&self) -> bool {
        true
    }
}

impl fmt::Display for Forward {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "attention {}", self.0)
    }
}

impl fmt::Display for Gradient {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "attention gradient {}", self.0)
    }
}

impl fmt::Display for AttentionProblem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let AttentionProblem { dtype, batch, heads, kv_heads, queries, keys, head_size, .. } = self;
        write!(f, "{batch} of {dtype} {heads}/{kv_heads} heads of {head_size}, {queries}x{keys}")?;
        f.write_str(if self.causal { ", causal" } else { "" })?;
        f.write_str(if self.ranged { ", in ranges" } else { "" })?;
        f.write_str(if self.capped { ", capped" } else { "" })?;
        f.write_str(if self.has_sinks { ", with sinks" } else { "" })?;
        match self.dropout() {
            0.0 => Ok(()),
            rate => write!(f, ", dropout {rate}"),
        }
    }
}
