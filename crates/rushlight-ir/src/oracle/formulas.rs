//! The definitions of the composites.

use std::f64::consts::{PI, SQRT_2};

use super::array::{Array, positions, strides};
use super::checked;
use crate::backend::IndexFault;
use crate::graph::{Composite, IGNORED_LABEL, Node};

pub(super) fn evaluate(
    composite: Composite,
    node: &Node,
    args: &[&Array],
    fault: &mut Option<IndexFault>,
) -> Array {
    let shape = &node.shape[..];
    match composite {
        Composite::Norm { centered } => norm(centered, args),
        Composite::Softmax(axis) => {
            along(args[0], axis, |x| log_softmax(x).map(f64::exp).collect())
        }
        Composite::LogSoftmax(axis) => along(args[0], axis, |x| log_softmax(x).collect()),
        Composite::CrossEntropy => {
            let classes = args[0].shape[1];
            let rows = args[0].floats().chunks(classes).zip(args[1].ints());
            let losses = rows.map(|(logits, &label)| match label {
                IGNORED_LABEL => 0.0,
                _ => log_sum_exp(logits) - logits[checked(label, classes, fault)],
            });
            Array::new(shape, losses)
        }
        Composite::BatchNorm => map(shape, args, |[x, weight, bias, mean, inverse]| {
            (x - mean) * inverse * weight + bias
        }),
        Composite::Sigmoid => map(shape, args, |[x]| 1.0 / (1.0 + (-x).exp())),
        Composite::Gelu { tanh: false } => {
            map(shape, args, |[x]| x / 2.0 * libm::erfc(-x / SQRT_2))
        }
        Composite::Gelu { tanh: true } => map(shape, args, |[x]| {
            x / 2.0 * (1.0 + ((2.0 / PI).sqrt() * (x + 0.044715 * x.powi(3))).tanh())
        }),
        Composite::FromFp8 => {
            Array::new(shape, args[1].ints().iter().map(|&code| args[0].floats()[code as usize]))
        }
        Composite::Lerp => map(shape, args, |[from, to, weight]| from + weight * (to - from)),
        Composite::AdamUpdate => map(shape, args, |[p, m, v, decay, step, correction, epsilon]| {
            p * decay - step * m / (v.sqrt() * correction + epsilon)
        }),
    }
}

fn map<const N: usize>(shape: &[usize], args: &[&Array], formula: fn([f64; N]) -> f64) -> Array {
    let args: [Array; N] = std::array::from_fn(|arg| args[arg].broadcast(shape));
    let element = |at: usize| formula(args.each_ref().map(|arg| arg.floats()[at]));
    Array::new(shape, (0..args[0].len()).map(element))
}

/// Replaces each line of `x` that runs along `axis`.
fn along(x: &Array, axis: usize, formula: impl Fn(&[f64]) -> Vec<f64>) -> Array {
    let (strides, mut starts) = (strides(&x.shape), x.shape.clone());
    starts[axis] = 1;
    let mut results = vec![0.0; x.len()];
    for start in positions(&starts, &strides) {
        let line = (0..x.shape[axis]).map(|at| start + at * strides[axis]);
        let values: Vec<f64> = line.clone().map(|at| x.floats()[at]).collect();
        line.zip(formula(&values)).for_each(|(at, result)| results[at] = result);
    }
    Array::new(&x.shape, results)
}

pub(super) fn log_sum_exp(values: &[f64]) -> f64 {
    let greatest = values.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    greatest + values.iter().map(|value| (value - greatest).exp()).sum::<f64>().ln()
}

fn log_softmax(values: &[f64]) -> impl Iterator<Item = f64> {
    let total = log_sum_exp(values);
    values.iter().map(move |value| value - total)
}

fn norm(centered: bool, args: &[&Array]) -> Array {
    let epsilon = args[1].floats()[0];
    along(args[0], args[0].shape.len() - 1, |row| {
        let width = row.len() as f64;
        let mean = if centered { row.iter().sum::<f64>() / width } else { 0.0 };
        let variance = row.iter().map(|x| (x - mean).powi(2)).sum::<f64>() / width;
        let element = |(column, x): (usize, &f64)| {
            let weight = args.get(2).map_or(1.0, |weight| weight.floats()[column]);
            let bias = args.get(3).map_or(0.0, |bias| bias.floats()[column]);
            (x - mean) / (variance + epsilon).sqrt() * weight + bias
        };
        row.iter().enumerate().map(element).collect()
    })
}
