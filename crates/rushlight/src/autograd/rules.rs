//! The gradient of every op, written with tensor ops.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use rushlight_ir::graph::{Composite, GELU_CUBIC, GELU_SCALE, Op};
use rushlight_ir::layout::Shape;
use rushlight_ir::ops::{BinaryOp, ReduceOp, UnaryOp};

use super::sum::sum_to;
use super::{attention, delta, groups, images};
use crate::{DType, Tensor};

type Results = Vec<Option<Tensor>>;

/// The gradient of each argument of `op`, whose result `y` has the gradient `g`, or `None` if
/// there is no rule. The caller undoes broadcasting and casts to each argument's type. An argument
/// that needs no gradient may go without.
pub(super) fn gradients(op: &Op, args: &[Tensor], y: &Tensor, g: &Tensor) -> Option<Results> {
    let x = &args[0];
    let only = |gradient| vec![Some(gradient)];
    Some(match op {
        Op::Unary(op) => only(unary(*op, &wide(x), &wide(y), &wide(g))?),
        Op::Binary(op) => binary(*op, x, &args[1], y, g)?,
        Op::Select => {
            let zero = g.constant(0.0);
            let if_true = args[1].requires_grad().then(|| x.select(g, &zero));
            vec![None, if_true, args[2].requires_grad().then(|| x.select(&zero, g))]
        }
        Op::Cast | Op::Broadcast | Op::Part(0) => only(g.clone()),
        Op::Reduce(ReduceOp::Sum) => only(g.expand(x.shape())),
        Op::Reduce(op @ (ReduceOp::Max | ReduceOp::Min)) => {
            // Not `y`: an earlier plan may have computed it from an `x` with other last bits.
            let chosen = x.attains(&x.reduce(*op, y.own_shape()));
            let ties = sum_to(&chosen.to(DType::F32), y.shape());
            only(chosen.select(wide(g) / &ties, ties.constant(0.0)))
        }
        Op::Reshape => only(g.reshape(x.shape())),
        Op::Permute(order) => {
            let mut inverse = order.clone();
            order.iter().enumerate().for_each(|(to, &from)| inverse[from] = to);
            only(g.permute(inverse))
        }
        Op::Concat(axis) => {
            let sizes: Shape = args.iter().map(|arg| arg.size(*axis)).collect();
            g.split(&sizes, *axis).into_iter().map(Some).collect()
        }
        Op::Gather(axis) => only(x.sums_at(*axis, &args[1], g)),
        Op::IndexAdd => vec![Some(g.clone()), None, Some(g.pick(0, &args[1].unsqueeze(1)))],
        Op::PutRows => {
            let (indices, zero) = (args[1].unsqueeze(1), g.constant(0.0));
            let first = indices.constant(0.0);
            let picked = g.pick(0, &indices.maximum(&first).checked_below(g.size(0)));
            let of_base = g.put_rows(&args[1], &zero.expand(args[2].shape()));
            vec![Some(of_base), None, Some(indices.ge(first).select(picked, zero))]
        }
        Op::Matmul => both([x, &args[1]], || g.matmul(&args[1].t()), || x.t().matmul(g)),
        Op::Convolution(result, window) => images::convolution(*result, window, args, g),
        Op::Pool(kind, window) => only(images::pool(*kind, window, args, y, g)),
        Op::Attention(options) => attention::gradients(*options, args, y, g),
        Op::GroupedProduct(op) => groups::product_gradients(**op, args, g),
        Op::GroupedOuter(op) => groups::outer_gradients(**op, args, g),
        Op::DeltaRule(op) => delta::gradients(**op, args, g),
        Op::Composite(composite) => formula(*composite, args, y, &wide(g))?,
        // The backward pass collects the gradients of slices itself.
        Op::Slice { .. } => return None,
        Op::Part(_) | Op::AttentionGrad(_) | Op::DeltaRuleGrad(_) => return None,
        Op::PagedAttention(_) | Op::PackedProduct(_) | Op::DeltaSteps(_) | Op::Collective(_) => {
            return None;
        }
        Op::Input(_) | Op::Scalar(_) | Op::Const(_) | Op::Iota => return None,
        Op::Random | Op::CheckIndex(_) | Op::ArgSort { .. } | Op::Custom(_) => return None,
    })
}

/// The gradients of two arguments, each recorded only if it is needed.
fn both(
    [a, b]: [&Tensor; 2],
    of_a: impl FnOnce() -> Tensor,
    of_b: impl FnOnce() -> Tensor,
) -> Results {
    vec![a.requires_grad().then(of_a), b.requires_grad().then(of_b)]
}

fn wide(tensor: &Tensor) -> Tensor {
    tensor.to(DType::F32)
}

fn unary(op: UnaryOp, x: &Tensor, y: &Tensor, g: &Tensor) -> Option<Tensor> {
    let c = |value| g.constant(value);
    Some(match op {
        UnaryOp::Neg => -g,
        UnaryOp::Abs => x.gt(c(0.0)).select(g, x.lt(c(0.0)).select(-g, c(0.0))),
        UnaryOp::Exp => g * y,
        UnaryOp::Log => g / x,
        UnaryOp::Sqrt => g / (y + y),
        UnaryOp::Tanh => g * (c(1.0) - y.square()),
        UnaryOp::Erf => g * (-x.square()).exp() * c(FRAC_2_SQRT_PI),
        UnaryOp::Sin => g * x.cos(),
        UnaryOp::Cos => -(g * x.sin()),
        UnaryOp::Floor => c(0.0).expand(x.shape()),
        UnaryOp::Not => return None,
    })
}

fn binary(op: BinaryOp, a: &Tensor, b: &Tensor, y: &Tensor, g: &Tensor) -> Option<Results> {
    let args = [a, b];
    Some(match op {
        BinaryOp::Add => both(args, || g.clone(), || g.clone()),
        BinaryOp::Sub => both(args, || g.clone(), || -g),
        BinaryOp::Mul => both(args, || g * b, || g * a),
        BinaryOp::Div => both(args, || g / b, || -(wide(g) * y / b)),
        BinaryOp::Pow => {
            let (a, b, g) = (wide(a), wide(b), wide(g));
            let (zero, one) = (g.constant(0.0), g.constant(1.0));
            // The limits are 0 here, where the formulas give 0 times infinity.
            let by_base = || &g * b.eq(&zero).select(&zero, &b * a.pow(&b - one));
            let by_exponent = || &g * (a.eq(&zero) & b.ge(&zero)).select(&zero, wide(y) * a.log());
            both(args, by_base, by_exponent)
        }
        BinaryOp::Max | BinaryOp::Min => {
            let share = a.eq(b).select(g * g.constant(0.5), g);
            let unless_beaten = |own: &Tensor, other: &Tensor| {
                let loses = if op == BinaryOp::Max { own.lt(other) } else { other.lt(own) };
                loses.select(g.constant(0.0), &share)
            };
            both(args, || unless_beaten(a, b), || unless_beaten(b, a))
        }
        BinaryOp::Eq | BinaryOp::Ne | BinaryOp::Lt | BinaryOp::Le => return None,
        BinaryOp::And | BinaryOp::Or => return None,
    })
}

/// These recompute from the inputs rather than keep the forward pass's intermediates: the
/// arithmetic is cheaper than the memory traffic.
fn formula(composite: Composite, args: &[Tensor], y: &Tensor, g: &Tensor) -> Option<Results> {
    let x = wide(&args[0]);
    let c = |value| g.constant(value);
    let dx = match composite {
        Composite::Norm { centered } => return Some(norm(centered, &x, args, g)),
        Composite::BatchNorm => return Some(images::batch_norm(args, g)),
        Composite::Softmax(axis) => {
            let y = wide(y);
            &y * (g - (g * &y).sum_dim(axis, true))
        }
        Composite::LogSoftmax(axis) => g - wide(y).exp() * g.sum_dim(axis, true),
        Composite::CrossEntropy => {
            let scored = args[1].is_scored();
            // The loss checks its labels too, but nothing obliges anyone to evaluate it.
            let labels = x.checked_indices(1, &scored.select(&args[1], args[1].constant(0.0)));
            let g = scored.select(g, c(0.0));
            let exponentials = (&x - x.max_dim(1, true)).exp();
            let scaled = &exponentials * (&g / exponentials.sum_dim(1, true));
            let classes = Tensor::leaf(Op::Iota, &[x.size(1)], DType::I32, x.device());
            classes.eq(labels.to(DType::I32)).select(&scaled - g, &scaled)
        }
        Composite::Sigmoid => g * x.sigmoid() * (-&x).sigmoid(),
        Composite::Gelu { tanh: true } => {
            let square = x.square();
            let tanh = (&x * (&square * c(GELU_SCALE * GELU_CUBIC) + c(GELU_SCALE))).tanh();
            let slope = square * c(3.0 * GELU_SCALE * GELU_CUBIC) + c(GELU_SCALE);
            g * c(0.5) * (&x * (c(1.0) - tanh.square()) * slope + tanh + c(1.0))
        }
        Composite::Gelu { tanh: false } => {
            let below = ((&x * c(FRAC_1_SQRT_2)).erf() + c(1.0)) * c(0.5);
            g * (below + &x * (x.square() * c(-0.5)).exp() * c(GELU_SCALE / 2.0))
        }
        Composite::Lerp => {
            let to_end = g * &args[2];
            return Some(vec![Some(g - &to_end), Some(to_end), Some(g * (wide(&args[1]) - x))]);
        }
        Composite::AdamUpdate | Composite::FromFp8 => return None,
    };
    Some(vec![Some(dx)])
}

fn norm(centered: bool, x: &Tensor, args: &[Tensor], g: &Tensor) -> Results {
    let center = |t: &Tensor| if centered { t - t.mean_dim(-1, true) } else { t.clone() };
    let deviation = center(x);
    let inverse = (deviation.square().mean_dim(-1, true) + &args[1]).rsqrt();
    let normed = deviation * &inverse;
    let dx = args[0].requires_grad().then(|| {
        let weighted = args.get(2).map_or_else(|| g.clone(), |weight| g * weight);
        (center(&weighted) - &normed * (&weighted * &normed).mean_dim(-1, true)) * inverse
    });
    let by_weight = args.get(2).is_some_and(Tensor::requires_grad).then(|| g * normed);
    vec![dx, None, by_weight, Some(g.clone())]
}
