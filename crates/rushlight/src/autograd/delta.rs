//! The gradient of the gated delta rule, where it is one op.

use rushlight_ir::graph::Op;
use rushlight_ir::library::{DeltaRule, DeltaRuleGrad};

use crate::{DType, Tensor};

/// The gradients of the op's `args`, whose output has the gradient `g`.
pub(super) fn gradients(op: DeltaRule, args: &[Tensor], g: &Tensor) -> Vec<Option<Tensor>> {
    let DeltaRule { tokens, key_heads, heads, key_size, .. } = op;
    let all = Vec::from_iter(args.iter().chain([g]));
    let results = Tensor::record_only(
        Op::DeltaRuleGrad(Box::new(DeltaRuleGrad(op))),
        &all,
        g.own_shape(),
        g.dtype(),
    );
    let of_argument = |(part, arg): (usize, &Tensor)| match part {
        0 | 1 if heads > key_heads => {
            let each =
                results.part(part, &[tokens, key_heads, heads / key_heads, key_size], g.dtype());
            each.to(DType::F32).sum_dim(2, false)
        }
        _ => results.part(part, arg.shape(), arg.dtype()),
    };
    args[..5].iter().enumerate().map(of_argument).map(Some).collect()
}
