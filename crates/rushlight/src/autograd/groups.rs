//! The gradients of grouped products, which are grouped products again.

use rushlight_ir::graph::Op;
use rushlight_ir::library::{GroupedOuter, GroupedProduct};

use crate::Tensor;

/// For each group, the transpose of its rows of `left` times its rows of `right`.
#[track_caller]
fn outer(ends: &Tensor, left: &Tensor, right: &Tensor) -> Tensor {
    let (groups, height, width, dtype) = (ends.numel(), left.size(1), right.size(1), left.dtype());
    let op = GroupedOuter { rows: left.size(0), groups, height, width, dtype: dtype.ir() };
    Tensor::record(
        Op::GroupedOuter(Box::new(op)),
        &[ends, left, right],
        [groups, height, width][..].into(),
        dtype,
    )
}

/// The gradients of the `args` of a product, whose result has the gradient `g`.
pub(super) fn product_gradients(
    op: GroupedProduct,
    args: &[Tensor],
    g: &Tensor,
) -> Vec<Option<Tensor>> {
    let (ends, x) = (&args[0], &args[1]);
    let back =
        GroupedProduct { inputs: op.outputs, outputs: op.inputs, is_turned: !op.is_turned, ..op };
    let by_weight = || if op.is_turned { outer(ends, x, g) } else { outer(ends, g, x) };
    vec![
        None,
        x.requires_grad().then(|| Tensor::grouped_product(back, ends, g, &args[2..])),
        args[2].requires_grad().then(by_weight),
    ]
}

/// The same for outer products.
pub(super) fn outer_gradients(
    op: GroupedOuter,
    args: &[Tensor],
    g: &Tensor,
) -> Vec<Option<Tensor>> {
    let GroupedOuter { rows, groups, dtype, .. } = op;
    let of_factor = |own: &Tensor, other: &Tensor, is_turned| {
        let (inputs, outputs) = (other.size(1), own.size(1));
        let op = GroupedProduct {
            rows,
            groups,
            inputs,
            outputs,
            dtype,
            is_turned,
            four_bits: None,
            further_inputs: 0,
        };
        own.requires_grad()
            .then(|| Tensor::grouped_product(op, &args[0], other, std::slice::from_ref(g)))
    };
    vec![None, of_factor(&args[1], &args[2], false), of_factor(&args[2], &args[1], true)]
}
