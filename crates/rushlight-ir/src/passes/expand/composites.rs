//! The formula of each composite, in f32.
//!
//! Where a gradient rule recomputes part of a formula, the two are written alike, so that a kernel
//! that holds both computes it once.

use std::f64::consts::FRAC_1_SQRT_2;

use super::builder::Builder;
use crate::DType;
use crate::graph::{Composite, GELU_CUBIC, GELU_SCALE, IGNORED_LABEL, NodeId, Op};
use crate::ops::BinaryOp::{Add, Div, Eq, Mul, Ne};
use crate::ops::{ReduceOp, UnaryOp};

pub(super) fn expand(b: &mut Builder, composite: Composite, args: &[NodeId]) -> NodeId {
    let widen = |&arg: &NodeId| if b.dtype(arg).is_float() { b.wide(arg) } else { arg };
    let args: Vec<NodeId> = args.iter().map(widen).collect();
    let x = args[0];
    match composite {
        Composite::Norm { centered } => norm(b, centered, &args),
        Composite::BatchNorm => {
            let deviation = b.sub(x, args[3]);
            let scaled = b.mul(deviation, args[5]);
            b.add(scaled, args[2])
        }
        Composite::Softmax(axis) => {
            let terms = SoftmaxTerms::of(b, x, axis);
            b.div(terms.exponentials, terms.sum)
        }
        Composite::LogSoftmax(axis) => {
            let terms = SoftmaxTerms::of(b, x, axis);
            let log = b.unary(UnaryOp::Log, terms.sum);
            b.sub(terms.shifted, log)
        }
        Composite::CrossEntropy => cross_entropy(b, x, args[1]),
        Composite::Sigmoid => {
            let negated = b.unary(UnaryOp::Neg, x);
            let exponential = b.unary(UnaryOp::Exp, negated);
            let denominator = b.with_constant(Add, exponential, 1.0);
            reciprocal(b, denominator)
        }
        Composite::Gelu { tanh } => gelu(b, x, tanh),
        Composite::Lerp => {
            let difference = b.sub(args[1], x);
            let step = b.mul(args[2], difference);
            b.add(x, step)
        }
        Composite::AdamUpdate => adam_update(b, &args),
        Composite::FromFp8 => {
            let shape = b.shape(args[1]);
            let flat = [shape.iter().product()];
            let codes = b.reshape(args[1], &flat);
            let places = b.cast(codes, DType::I64);
            let entries = b.node(Op::Gather(0), &[x, places], &flat, DType::F32);
            b.reshape(entries, &shape)
        }
    }
}

struct SoftmaxTerms {
    max: NodeId,
    shifted: NodeId,
    exponentials: NodeId,
    sum: NodeId,
}

impl SoftmaxTerms {
    fn of(b: &mut Builder, x: NodeId, axis: usize) -> SoftmaxTerms {
        let max = b.reduce(ReduceOp::Max, x, axis);
        let shifted = b.sub(x, max);
        let exponentials = b.unary(UnaryOp::Exp, shifted);
        SoftmaxTerms {
            max,
            shifted,
            exponentials,
            sum: b.reduce(ReduceOp::Sum, exponentials, axis),
        }
    }
}

fn reciprocal(b: &mut Builder, x: NodeId) -> NodeId {
    let one = b.constant(1.0, DType::F32);
    b.div(one, x)
}

/// The variance takes a second pass, since the mean of squares cancels when the mean is large.
fn norm(b: &mut Builder, centered: bool, args: &[NodeId]) -> NodeId {
    let mut x = args[0];
    let shape = b.shape(x);
    let last = shape.len() - 1;
    let mean_of = |b: &mut Builder, values| {
        let sum = b.reduce(ReduceOp::Sum, values, last);
        b.with_constant(Div, sum, shape[last] as f64)
    };
    if centered {
        let mean = mean_of(b, x);
        x = b.sub(x, mean);
    }
    let squares = b.mul(x, x);
    let variance = mean_of(b, squares);
    let padded = b.add(variance, args[1]);
    let deviation = b.unary(UnaryOp::Sqrt, padded);
    let inverse = reciprocal(b, deviation);
    let mut normed = b.mul(x, inverse);
    if let Some(&weight) = args.get(2) {
        normed = b.mul(normed, weight);
    }
    if let Some(&bias) = args.get(3) {
        normed = b.add(normed, bias);
    }
    normed
}

/// The label's logit is found by comparison, not gathered, so that the gradient can overwrite the logits.
fn cross_entropy(b: &mut Builder, logits: NodeId, labels: NodeId) -> NodeId {
    let classes = b.shape(logits)[1];
    let scored = b.with_constant(Ne, labels, IGNORED_LABEL as f64);
    let labels = b.keep(scored, labels, 0.0);
    let labels = b.node(Op::CheckIndex(classes), &[labels], &b.shape(labels), DType::I64);
    let labels = b.cast(labels, DType::I32);
    let columns = b.node(Op::Iota, &[], &[classes], DType::I32);
    let is_label = b.binary(Eq, columns, labels);
    let alone = b.keep(is_label, logits, 0.0);
    let picked = b.reduce(ReduceOp::Sum, alone, 1);

    let terms = SoftmaxTerms::of(b, logits, 1);
    let gap = b.sub(terms.max, picked);
    let log = b.unary(UnaryOp::Log, terms.sum);
    let loss = b.add(gap, log);
    b.keep(scored, loss, 0.0)
}

fn gelu(b: &mut Builder, x: NodeId, tanh: bool) -> NodeId {
    let sign = if tanh {
        let square = b.mul(x, x);
        let cubic = b.with_constant(Mul, square, GELU_SCALE * GELU_CUBIC);
        let slope = b.with_constant(Add, cubic, GELU_SCALE);
        let inner = b.mul(x, slope);
        b.unary(UnaryOp::Tanh, inner)
    } else {
        let inner = b.with_constant(Mul, x, FRAC_1_SQRT_2);
        b.unary(UnaryOp::Erf, inner)
    };
    let gate = b.with_constant(Add, sign, 1.0);
    let half = b.with_constant(Mul, x, 0.5);
    b.mul(half, gate)
}

fn adam_update(b: &mut Builder, args: &[NodeId]) -> NodeId {
    let &[parameter, mean, square, decay, step, correction, epsilon] = args else {
        unreachable!("Adam's update has seven arguments");
    };
    let root = b.unary(UnaryOp::Sqrt, square);
    let corrected = b.mul(root, correction);
    let denominator = b.add(corrected, epsilon);
    let numerator = b.mul(step, mean);
    let change = b.div(numerator, denominator);
    let decayed = b.mul(parameter, decay);
    b.sub(decayed, change)
}
