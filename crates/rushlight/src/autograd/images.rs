//! The gradients of convolution, pooling and batch norm.

use rushlight_ir::convolution::{Pooling, Role, Window, tap_type};

use super::sum::sum_to;
use crate::{DType, Tensor};

/// A convolution is linear in each of its three tensors, so a pass's gradients are the other passes.
pub(super) fn convolution(
    result: Role,
    window: &Window,
    args: &[Tensor],
    g: &Tensor,
) -> Vec<Option<Tensor>> {
    let tensors = result.arrange(g, [&args[0], &args[1]]);
    let of = |role: Role| {
        let (own, others) =
            (tensors[role as usize], role.others().map(|other| tensors[other as usize]));
        own.requires_grad().then(|| Tensor::convolution(role, window, others, own.shape()))
    };
    result.others().map(of).into()
}

pub(super) fn pool(
    kind: Pooling,
    window: &Window,
    args: &[Tensor],
    y: &Tensor,
    g: &Tensor,
) -> Tensor {
    let taps = if tap_type(window) == DType::U8.ir() { DType::U8 } else { DType::I32 };
    let (transposed, chosen) = match kind {
        Pooling::Max => (Pooling::Spread, Some(y.part(1, y.shape(), taps))),
        Pooling::Sum => (Pooling::Spread, args.get(1).cloned()),
        Pooling::Spread => (Pooling::Sum, args.get(1).cloned()),
    };
    let all: Vec<&Tensor> = [g].into_iter().chain(&chosen).collect();
    Tensor::pool(transposed, window, &all, args[0].shape(), args[0].dtype())
}

/// Two passes over the data. The statistics get no gradient of their own: that of `x` includes it.
pub(super) fn batch_norm(args: &[Tensor], g: &Tensor) -> Vec<Option<Tensor>> {
    let [x, _, _, mean, inverse, scale] = args else { unreachable!("it has six arguments") };
    // Each pass subtracts for itself, or the difference would be stored for the second.
    let deviation = || x.to(DType::F32) - mean;
    let d_bias = sum_to(g, mean.shape());
    let d_weight = sum_to(&(g * deviation()), mean.shape()) * inverse;
    let count = g.constant((x.numel() / mean.numel()) as f64);
    let (offset, slope) = (&d_bias / &count, &d_weight * inverse / &count);
    let dx = (g - offset - deviation() * slope) * scale;
    vec![Some(dx), Some(d_weight), Some(d_bias)]
}
