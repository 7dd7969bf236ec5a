//! Attention through the whole matrix of scores, for the cases that a target has no kernel for.

use super::builder::Builder;
use crate::graph::{Node, NodeId, Op};
use crate::library::{AttentionOptions, AttentionProblem, Role};
use crate::ops::{BinaryOp, ReduceOp, UnaryOp};
use crate::{DType, Target};

pub(super) fn why_expanded(
    nodes: &[Node],
    args: &[NodeId],
    options: AttentionOptions,
    target: &dyn Target,
) -> Option<String> {
    let [q, k] = [Role::Queries, Role::Keys].map(|role| &nodes[*options.argument(role, args)]);
    let problem = AttentionProblem::of(&q.shape, &k.shape, q.dtype, options);
    let head_bytes = problem.head_size * q.dtype.size();
    let cause = if options.masked {
        "it has a mask".to_owned()
    } else if q.numel() == 0 || k.numel() == 0 {
        "it is empty".to_owned()
    } else if !head_bytes.is_multiple_of(target.limits().attention_alignment) {
        format!("the device has no kernel for heads of {}", problem.head_size)
    } else {
        target.decline_attention(&problem)?
    };
    Some(format!("attention computes the whole matrix of scores: {cause}"))
}

/// The output and the log-sum-exp. A query that sees no key gives zeros.
pub(super) fn forward(b: &mut Builder, args: &[NodeId], options: AttentionOptions) -> Vec<NodeId> {
    let operands = Operands::new(b, args, options);
    let (scores, _) = operands.scores(b);
    let mut max = b.reduce(ReduceOp::Max, scores, 3);
    if let Some(sinks) = operands.sinks {
        max = b.binary(BinaryOp::Max, max, sinks);
    }
    let sees_a_key = b.with_constant(BinaryOp::Ne, max, f64::NEG_INFINITY);
    let max = b.keep(sees_a_key, max, 0.0);
    let shifted = b.sub(scores, max);
    let exponentials = b.unary(UnaryOp::Exp, shifted);
    let mut sum = b.reduce(ReduceOp::Sum, exponentials, 3);
    if let Some(sinks) = operands.sinks {
        let shifted = b.sub(sinks, max);
        let share = b.unary(UnaryOp::Exp, shifted);
        sum = b.add(sum, share);
    }
    let sum = b.keep(sees_a_key, sum, 1.0);
    let weights = b.div(exponentials, sum);
    let weights = operands.dropped(b, weights);
    let output = operands.mix_keys(b, weights, operands.v);
    let log = b.unary(UnaryOp::Log, sum);
    vec![output, b.add(max, log)]
}

/// The gradients of the queries, keys and values.
pub(super) fn backward(b: &mut Builder, args: &[NodeId], options: AttentionOptions) -> Vec<NodeId> {
    let [output, log_sum_exp, d_output] =
        [Role::Output, Role::LogSumExp, Role::OutputGrad].map(|role| *options.argument(role, args));
    let operands = Operands::new(b, args, options);
    let (output, d_output) = (b.transpose(output, 1, 2), b.transpose(d_output, 1, 2));
    let (scores, squashed) = operands.scores(b);
    let shifted = b.sub(scores, log_sum_exp);
    let weights = b.unary(UnaryOp::Exp, shifted);
    let dropped = operands.dropped(b, weights);
    let dv = operands.mix_queries(b, dropped, d_output);

    let (wide_output, wide_gradient) = (b.wide(output), b.wide(d_output));
    let products = b.mul(wide_output, wide_gradient);
    let mean = b.reduce(ReduceOp::Sum, products, 3);
    let d_weights = operands.pair_up(b, d_output, operands.v);
    let d_weights = operands.dropped(b, d_weights);
    let centered = b.sub(d_weights, mean);
    let mut d_scores = b.mul(weights, centered);
    if let Some(squashed) = squashed {
        let (one, square) = (b.constant(1.0, DType::F32), b.mul(squashed, squashed));
        let slope = b.sub(one, square);
        d_scores = b.mul(d_scores, slope);
    }
    let d_scores = b.mul(d_scores, operands.scale);
    let d_scores = b.cast(d_scores, operands.dtype);
    let dq = operands.mix_keys(b, d_scores, operands.k);
    vec![dq, operands.mix_queries(b, d_scores, operands.q), dv]
}

struct Operands {
    q: NodeId,
    k: NodeId,
    v: NodeId,
    scale: NodeId,
    dropout_key: Option<NodeId>,
    mask: Option<NodeId>,
    ranges: Option<NodeId>,
    cap: Option<NodeId>,
    sinks: Option<NodeId>,
    options: AttentionOptions,
    dtype: DType,
    /// `[batch, heads, queries, keys]`.
    scores: [usize; 4],
    kv_heads: usize,
}

impl Operands {
    fn new(b: &Builder, args: &[NodeId], options: AttentionOptions) -> Operands {
        let [q, k, v, scale] = [Role::Queries, Role::Keys, Role::Values, Role::Scale]
            .map(|role| *options.argument(role, args));
        let optional = |role| options.optional(role, args).copied();
        let (by_query, by_key) = (b.shape(q), b.shape(k));
        Operands {
            q,
            k,
            v,
            scale,
            dropout_key: optional(Role::DropoutKey),
            mask: optional(Role::Mask),
            ranges: optional(Role::Ranges),
            cap: optional(Role::Cap),
            sinks: optional(Role::Sinks),
            options,
            dtype: b.dtype(q),
            scores: [by_query[0], by_query[1], by_query[2], by_key[2]],
            kv_heads: by_key[1],
        }
    }

    /// Scaled, capped, and minus infinity where a key is not seen. Under a cap, also their `tanh`.
    fn scores(&self, b: &mut Builder) -> (NodeId, Option<NodeId>) {
        let products = self.pair_up(b, self.q, self.k);
        let mut scores = b.mul(products, self.scale);
        let mut squashed = None;
        if let Some(cap) = self.cap {
            let ratio = b.div(scores, cap);
            let tanh = b.unary(UnaryOp::Tanh, ratio);
            (scores, squashed) = (b.mul(tanh, cap), Some(tanh));
        }
        if self.options.causal {
            let query = b.node(Op::Iota, &[], &[self.scores[2], 1], DType::I32);
            let key = b.node(Op::Iota, &[], &[self.scores[3]], DType::I32);
            let seen = b.binary(BinaryOp::Le, key, query);
            scores = b.keep(seen, scores, f64::NEG_INFINITY);
        }
        if let Some(ranges) = self.ranges {
            let shape = [self.scores[0], 1, self.scores[2], 1];
            let [start, end] = [0, 1]
                .map(|start| b.node(Op::Slice { axis: 3, start }, &[ranges], &shape, DType::I32));
            let key = b.node(Op::Iota, &[], &[self.scores[3]], DType::I32);
            let (from, before) =
                (b.binary(BinaryOp::Le, start, key), b.binary(BinaryOp::Lt, key, end));
            let seen = b.binary(BinaryOp::And, from, before);
            scores = b.keep(seen, scores, f64::NEG_INFINITY);
        }
        if let Some(mask) = self.mask {
            scores = b.keep(mask, scores, f64::NEG_INFINITY);
        }
        (scores, squashed)
    }

    fn dropped(&self, b: &mut Builder, weights: NodeId) -> NodeId {
        let Some(key) = self.dropout_key else { return weights };
        let rate = f64::from(self.options.dropout());
        let threshold = b.constant(rate, DType::F32);
        let random = b.node(Op::Random, &[key], &self.scores, DType::F32);
        let kept = b.binary(BinaryOp::Le, threshold, random);
        let scaled = b.with_constant(BinaryOp::Mul, weights, 1.0 / (1.0 - rate));
        b.keep(kept, scaled, 0.0)
    }

    /// The rows of all query heads that share a key head, as one matrix in the operands' type.
    fn grouped(&self, b: &mut Builder, x: NodeId) -> NodeId {
        let [batch, heads, queries, _] = self.scores;
        let shape = [batch, self.kv_heads, heads / self.kv_heads * queries, b.shape(x)[3]];
        let x = b.cast(x, self.dtype);
        b.reshape(x, &shape)
    }

    /// The f32 dot product of each query's vector with each key's.
    fn pair_up(&self, b: &mut Builder, by_query: NodeId, by_key: NodeId) -> NodeId {
        let (rows, columns) = (self.grouped(b, by_query), b.transpose(by_key, 2, 3));
        let products = b.matmul(rows, columns, DType::F32);
        b.reshape(products, &self.scores)
    }

    /// For each query, the weighted sum of the keys' vectors, with positions before heads.
    fn mix_keys(&self, b: &mut Builder, weights: NodeId, by_key: NodeId) -> NodeId {
        let weights = self.grouped(b, weights);
        let mixed = b.matmul(weights, by_key, self.dtype);
        let mixed = b.reshape(mixed, &b.shape(self.q));
        b.transpose(mixed, 1, 2)
    }

    /// For each key, the weighted sum of the queries' vectors, with positions before heads.
    fn mix_queries(&self, b: &mut Builder, weights: NodeId, by_query: NodeId) -> NodeId {
        let (weights, vectors) = (self.grouped(b, weights), self.grouped(b, by_query));
        let weights = b.transpose(weights, 2, 3);
        let mixed = b.matmul(weights, vectors, self.dtype);
        b.transpose(mixed, 1, 2)
    }
}
