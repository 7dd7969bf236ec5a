//! Attention's gradient in plain ops, which unlike the fused kernel can be differentiated again.

use rushlight_ir::library::{AttentionOptions, Role};

use crate::{DType, Tensor};

/// The gradients of q, k and v, for an attention without dropout. It holds all the scores.
pub(super) fn differentiable_gradients(
    options: AttentionOptions,
    args: &[Tensor],
    g: &Tensor,
) -> Vec<Option<Tensor>> {
    let [q, k, v, scale] = [Role::Queries, Role::Keys, Role::Values, Role::Scale]
        .map(|role| options.argument(role, args));
    let (kv_heads, group) = (k.size(1), q.size(1) / k.size(1));
    let [q, g] = [q.to(DType::F32), g.transpose(1, 2).to(DType::F32)];
    let [k, v] = [k, v].map(|by_key| by_key.to(DType::F32).repeat_interleave(group, 1));

    let scores = q.matmul(&k.t()) * scale;
    let keys = scores.positions_along(3);
    let mut is_seen = Tensor::ones([], DType::Bool, q.device());
    if options.causal {
        is_seen = is_seen & keys.le(scores.positions_along(2));
    }
    if let Some(mask) = options.optional(Role::Mask, args) {
        is_seen = is_seen & mask;
    }
    if let Some(lengths) = options.optional(Role::Lengths, args) {
        is_seen = is_seen & keys.lt(lengths.to(DType::I64));
    }
    // Not an infinity, which would give NaN for a query that sees no key.
    let weights = is_seen.select(&scores, q.constant(f32::MIN.into())).softmax(3);
    let weights = is_seen.select(weights, q.constant(0.0));

    let by_weights = g.matmul(&v.t());
    let by_scores = &weights * (&by_weights - (&by_weights * &weights).sum_dim(3, true)) * scale;
    let shared = |each: Tensor| Some(each.unflatten(1, [kv_heads, group]).sum_dim(2, false));
    vec![
        Some(by_scores.matmul(&k)),
        shared(by_scores.t().matmul(&q)),
        shared(weights.t().matmul(&g)),
    ]
}
