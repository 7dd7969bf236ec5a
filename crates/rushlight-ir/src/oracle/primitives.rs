//! The definitions of the primitives and of the matrix product.

use std::iter::{repeat_n, zip};

use super::array::{Array, Elements, broadcast_positions, positions, strides};
use super::checked;
use crate::backend::IndexFault;
use crate::graph::{Node, Op};
use crate::ops::{BinaryOp, ReduceOp, UnaryOp};
use crate::{Class, DType, Literal, random};

pub(super) fn evaluate(node: &Node, args: &[&Array], fault: &mut Option<IndexFault>) -> Array {
    let (shape, count) = (&node.shape[..], node.numel());
    let full = |arg: usize| args[arg].broadcast(shape);
    match node.op {
        Op::Const(Literal::Float(bits)) => {
            Array::new(shape, repeat_n(f64::from(f32::from_bits(bits)), count))
        }
        Op::Const(Literal::Int(value)) => Array::new(shape, repeat_n(value, count)),
        Op::Iota => cast(&Array::new(shape, 0..count as i64), node.dtype),
        Op::Unary(op) => unary(op, &full(0)),
        Op::Binary(op) => binary(op, &full(0), &full(1)),
        Op::Select => {
            let condition = full(0);
            let side = |(at, &holds): (usize, &i64)| if holds != 0 { at } else { count + at };
            end_to_end(&[&full(1), &full(2)])
                .take(shape, condition.ints().iter().enumerate().map(side))
        }
        Op::Cast => cast(&full(0), node.dtype),
        Op::Random => {
            let (keys, run) = (args[0].ints(), count / args[0].len().max(1));
            let draw = |at: usize| random::uniform(keys[at / run] as u64, (at % run) as u64);
            Array::new(shape, (0..count).map(|at| f64::from(draw(at))))
        }
        Op::CheckIndex(limit) => {
            Array::new(shape, args[0].ints().iter().map(|&at| checked(at, limit, fault) as i64))
        }
        Op::Reduce(op) => reduce(op, args[0], shape),
        Op::Reshape => args[0].take(shape, 0..args[0].len()),
        Op::Permute(ref order) => {
            let strides = strides(&args[0].shape);
            let strides: Vec<usize> = order.iter().map(|&from| strides[from]).collect();
            args[0].take(shape, positions(shape, &strides))
        }
        Op::Broadcast => full(0),
        Op::Slice { axis, start } => {
            let strides = strides(&args[0].shape);
            args[0]
                .take(shape, positions(shape, &strides).iter().map(|at| at + start * strides[axis]))
        }
        Op::Concat(axis) => concat(args, axis, shape),
        Op::Gather(axis) => {
            let mut strides = strides(&args[0].shape);
            let stride = std::mem::take(&mut strides[axis]);
            let indices = full(1);
            let picked = zip(positions(shape, &strides), indices.ints()).map(|(base, &index)| {
                assert!((index as usize) < args[0].shape[axis], "gather met the index {index}");
                base + index as usize * stride
            });
            args[0].take(shape, picked)
        }
        Op::IndexAdd => {
            let (mut sums, width) = (args[0].floats().to_vec(), shape[1]);
            for (at, value) in args[2].floats().iter().enumerate() {
                sums[args[1].ints()[at / width] as usize * width + at % width] += value;
            }
            Array::new(shape, sums)
        }
        Op::PutRows => {
            let (mut sources, width) = (Vec::from_iter(0..count), shape[1]);
            for (position, &index) in args[1].ints().iter().enumerate() {
                if index >= 0 && checked(index, shape[0], fault) as i64 == index {
                    let row = &mut sources[index as usize * width..][..width];
                    zip(row, count + position * width..).for_each(|(source, at)| *source = at);
                }
            }
            end_to_end(&[args[0], args[2]]).take(shape, sources)
        }
        Op::ArgSort { descending } => argsort(args[0], descending, shape),
        Op::Custom(_) => unreachable!("a kernel's fallback is recorded for the oracle"),
        Op::Matmul => matmul(args[0], args[1], shape),
        Op::Input(_) | Op::Scalar(_) | Op::Part(_) => unreachable!("the evaluator reads these"),
        Op::Convolution(..) | Op::Pool(..) => unreachable!("these slide a window"),
        Op::Composite(_)
        | Op::Attention(_)
        | Op::AttentionGrad(_)
        | Op::PagedAttention(_)
        | Op::PackedProduct(_)
        | Op::GroupedProduct(_)
        | Op::GroupedOuter(_)
        | Op::DeltaRule(_)
        | Op::DeltaRuleGrad(_)
        | Op::DeltaSteps(_)
        | Op::Collective(_) => {
            unreachable!("these are not primitives")
        }
    }
}

fn unary(op: UnaryOp, x: &Array) -> Array {
    if let Elements::Int(values) = &x.elements {
        let function: fn(i64) -> i64 = match op {
            UnaryOp::Neg => i64::wrapping_neg,
            UnaryOp::Abs => i64::wrapping_abs,
            UnaryOp::Not => |x| 1 - x,
            _ => panic!("{op:?} takes floats"),
        };
        return Array::new(&x.shape, values.iter().copied().map(function));
    }
    let function: fn(f64) -> f64 = match op {
        UnaryOp::Neg => |x| -x,
        UnaryOp::Abs => f64::abs,
        UnaryOp::Exp => f64::exp,
        UnaryOp::Log => f64::ln,
        UnaryOp::Sqrt => f64::sqrt,
        UnaryOp::Tanh => f64::tanh,
        UnaryOp::Erf => libm::erf,
        UnaryOp::Sin => f64::sin,
        UnaryOp::Cos => f64::cos,
        UnaryOp::Floor => f64::floor,
        UnaryOp::Not => panic!("Not takes booleans"),
    };
    Array::new(&x.shape, x.floats().iter().copied().map(function))
}

fn binary(op: BinaryOp, a: &Array, b: &Array) -> Array {
    let shape = &a.shape;
    match (a.is_float(), op.compares()) {
        (true, true) => {
            Array::new(shape, zip(a.floats(), b.floats()).map(|(a, b)| compare(op, a, b)))
        }
        (false, true) => Array::new(shape, zip(a.ints(), b.ints()).map(|(a, b)| compare(op, a, b))),
        (true, false) => {
            Array::new(shape, zip(a.floats(), b.floats()).map(|(&a, &b)| float(op, a, b)))
        }
        (false, false) => {
            Array::new(shape, zip(a.ints(), b.ints()).map(|(&a, &b)| integer(op, a, b)))
        }
    }
}

fn compare<T: PartialOrd>(op: BinaryOp, a: T, b: T) -> i64 {
    i64::from(match op {
        BinaryOp::Eq => a == b,
        BinaryOp::Ne => a != b,
        BinaryOp::Lt => a < b,
        BinaryOp::Le => a <= b,
        _ => unreachable!("{op:?} compares nothing"),
    })
}

fn float(op: BinaryOp, a: f64, b: f64) -> f64 {
    match op {
        BinaryOp::Add => a + b,
        BinaryOp::Sub => a - b,
        BinaryOp::Mul => a * b,
        BinaryOp::Div => a / b,
        BinaryOp::Pow => a.powf(b),
        BinaryOp::Max | BinaryOp::Min if a.is_nan() || b.is_nan() => f64::NAN,
        BinaryOp::Max => a.max(b),
        BinaryOp::Min => a.min(b),
        _ => panic!("{op:?} takes no floats"),
    }
}

fn integer(op: BinaryOp, a: i64, b: i64) -> i64 {
    match op {
        BinaryOp::Add => a.wrapping_add(b),
        BinaryOp::Sub => a.wrapping_sub(b),
        BinaryOp::Mul => a.wrapping_mul(b),
        BinaryOp::Max => a.max(b),
        BinaryOp::Min => a.min(b),
        BinaryOp::And => a & b,
        BinaryOp::Or => a | b,
        _ => panic!("{op:?} takes floats"),
    }
}

/// Changes the class. Rounding to `dtype` itself follows, as it does every op.
fn cast(x: &Array, dtype: DType) -> Array {
    match (&x.elements, dtype.class()) {
        (Elements::Float(_), Class::F32) => x.clone(),
        (Elements::Float(values), class) => {
            let whole = |&value: &f64| match class {
                Class::Bool => i64::from(value != 0.0),
                Class::I32 => i64::from(value as i32),
                _ => value as i64,
            };
            Array::new(&x.shape, values.iter().map(whole))
        }
        (Elements::Int(values), Class::F32) => {
            Array::new(&x.shape, values.iter().map(|&value| f64::from(value as f32)))
        }
        (Elements::Int(_), _) => x.clone(),
    }
}

fn reduce(op: ReduceOp, x: &Array, shape: &[usize]) -> Array {
    let (op, first_float, first_integer) = match op {
        ReduceOp::Sum => (BinaryOp::Add, 0.0, 0),
        ReduceOp::Max => (BinaryOp::Max, f64::NEG_INFINITY, i64::MIN),
        ReduceOp::Min => (BinaryOp::Min, f64::INFINITY, i64::MAX),
    };
    let (targets, count) = (broadcast_positions(shape, &x.shape), shape.iter().product());
    if x.is_float() {
        let mut results = vec![first_float; count];
        zip(targets, x.floats()).for_each(|(at, &x)| results[at] = float(op, results[at], x));
        Array::new(shape, results)
    } else {
        let mut results = vec![first_integer; count];
        zip(targets, x.ints()).for_each(|(at, &x)| results[at] = integer(op, results[at], x));
        Array::new(shape, results)
    }
}

fn argsort(keys: &Array, descending: bool, shape: &[usize]) -> Array {
    let (cols, kept) = (keys.shape[shape.len() - 1], shape[shape.len() - 1]);
    let compare = |a: usize, b: usize| match &keys.elements {
        Elements::Int(keys) => keys[a].cmp(&keys[b]),
        Elements::Float(keys) => {
            keys[a].partial_cmp(&keys[b]).unwrap_or(keys[a].is_nan().cmp(&keys[b].is_nan()))
        }
    };
    let row = |start: usize| {
        let mut order: Vec<usize> = (start..start + cols).collect();
        order.sort_by(|&a, &b| if descending { compare(b, a) } else { compare(a, b) });
        order.into_iter().take(kept).map(move |at| (at - start) as i64)
    };
    Array::new(shape, (0..keys.len()).step_by(cols.max(1)).flat_map(row))
}

/// The elements of all `parts` in one list.
fn end_to_end(parts: &[&Array]) -> Array {
    let shape = [parts.iter().map(|part| part.len()).sum()];
    if parts[0].is_float() {
        Array::new(&shape, parts.iter().flat_map(|part| part.floats()).copied())
    } else {
        Array::new(&shape, parts.iter().flat_map(|part| part.ints()).copied())
    }
}

fn concat(parts: &[&Array], axis: usize, shape: &[usize]) -> Array {
    let mut order = Vec::new();
    for outer in 0..shape[..axis].iter().product() {
        let mut start = 0;
        for part in parts {
            let run: usize = part.shape[axis..].iter().product();
            order.extend(start + outer * run..start + (outer + 1) * run);
            start += part.len();
        }
    }
    end_to_end(parts).take(shape, order)
}

fn matmul(a: &Array, b: &Array, shape: &[usize]) -> Array {
    let (&[.., m, k], &[.., n]) = (&a.shape[..], shape) else { panic!("Matmul takes matrices") };
    let (a, b) = (a.floats(), b.floats());
    let mut product = vec![0.0; shape.iter().product()];
    for (row, sums) in product.chunks_mut(n.max(1)).enumerate() {
        for inner in 0..k {
            let (factor, b_row) = (a[row * k + inner], &b[(row / m * k + inner) * n..][..n]);
            zip(&mut *sums, b_row).for_each(|(sum, b)| *sum += factor * b);
        }
    }
    Array::new(shape, product)
}
