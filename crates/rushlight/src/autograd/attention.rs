//! Attention's gradient: as one op, or in plain ops, which can be differentiated again.

use rushlight_ir::graph::Op;
use rushlight_ir::library::{AttentionOptions, Role};

use crate::scope::Scope;
use crate::{DType, Tensor};

/// Those of the queries, keys and values, and of any sinks.
struct ByRole {
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Option<Tensor>,
}

/// The gradient of each argument of the attention `results`, whose output has the gradient `g`.
pub(super) fn gradients(
    options: AttentionOptions,
    args: &[Tensor],
    results: &Tensor,
    g: &Tensor,
) -> Vec<Option<Tensor>> {
    // A vendor's kernel draws a dropout mask of its own, which plain ops could not repeat.
    let found = if Scope::current().tracks_gradients && options.dropout() == 0.0 {
        differentiable(options, args, g)
    } else {
        fused(options, args, results, g)
    };
    let of_role = |role| match role {
        Role::Queries => Some(found.q.clone()),
        Role::Keys => Some(found.k.clone()),
        Role::Values => Some(found.v.clone()),
        Role::Sinks => found.sinks.clone(),
        _ => None,
    };
    options.arguments().into_iter().map(of_role).collect()
}

fn fused(options: AttentionOptions, args: &[Tensor], results: &Tensor, g: &Tensor) -> ByRole {
    let dtype = results.dtype();
    let output = results.part(0, results.shape(), dtype);
    let per_query = options.argument(Role::Queries, args).shape_with(3, 1);
    let log_sum_exp = results.part(1, &per_query, DType::F32);
    let argument = |role| match role {
        Role::Output => &output,
        Role::LogSumExp => &log_sum_exp,
        Role::OutputGrad => g,
        _ => options.argument(role, args),
    };
    let all = Vec::from_iter(options.gradient_arguments().into_iter().map(argument));
    let gradients = Tensor::record_only(Op::AttentionGrad(options), &all, g.own_shape(), dtype);
    let [q, k, v] = [(0, Role::Queries), (1, Role::Keys), (2, Role::Values)].map(|(part, role)| {
        let mut shape = options.argument(role, args).own_shape();
        shape.swap(1, 2);
        gradients.part(part, &shape, dtype).transpose(1, 2)
    });
    // A sink is a key whose value is zero, so its weight's gradient is zero too.
    let sinks = options.optional(Role::Sinks, args).map(|sinks| {
        let mean = (output.to(DType::F32) * g.to(DType::F32)).sum_dim(3, true).transpose(1, 2);
        let is_off = sinks.eq(sinks.constant(f64::NEG_INFINITY));
        is_off.select(sinks.constant(0.0), -(sinks - &log_sum_exp).exp() * mean)
    });
    ByRole { q, k, v, sinks }
}

/// For an attention without dropout. It holds all the scores.
fn differentiable(options: AttentionOptions, args: &[Tensor], g: &Tensor) -> ByRole {
    let [q, k, v, scale] = [Role::Queries, Role::Keys, Role::Values, Role::Scale]
        .map(|role| options.argument(role, args));
    let (kv_heads, group, key_count) = (k.size(1), q.size(1) / k.size(1), k.size(2));
    let [q, g] = [q.to(DType::F32), g.transpose(1, 2).to(DType::F32)];
    let [k, v] = [k, v].map(|by_key| by_key.to(DType::F32).repeat_interleave(group, 1));

    let (mut scores, mut steepness) = (q.matmul(&k.t()) * scale, scale.clone());
    if let Some(cap) = options.optional(Role::Cap, args) {
        let squashed = (&scores / cap).tanh();
        (scores, steepness) = (&squashed * cap, (q.constant(1.0) - squashed.square()) * scale);
    }
    let is_seen = seen_keys(options, args, &scores);
    // Not an infinity, which would give NaN for a query that sees no key.
    scores = is_seen.select(&scores, q.constant(f32::MIN.into()));
    let sinks = options.optional(Role::Sinks, args);
    if let Some(sinks) = sinks {
        scores = Tensor::cat(&[&scores, &sinks.expand(scores.shape_with(3, 1))], 3);
    }
    let shares = scores.softmax(3);
    let weights = is_seen.select(shares.fixed_slice(3, 0, key_count), q.constant(0.0));

    let by_weights = g.matmul(&v.t());
    let mean = (&by_weights * &weights).sum_dim(3, true);
    let by_products = &weights * (&by_weights - &mean) * steepness;
    let shared = |each: Tensor| each.unflatten(1, [kv_heads, group]).sum_dim(2, false);
    ByRole {
        q: by_products.matmul(&k),
        k: shared(by_products.t().matmul(&q)),
        v: shared(weights.t().matmul(&g)),
        sinks: sinks.map(|_| -shares.fixed_slice(3, key_count, 1) * mean),
    }
}

/// Booleans that broadcast to `scores`.
fn seen_keys(options: AttentionOptions, args: &[Tensor], scores: &Tensor) -> Tensor {
    let keys = scores.positions_along(3);
    let mut is_seen = Tensor::ones([], DType::Bool, scores.device());
    if options.causal {
        is_seen = is_seen & keys.le(scores.positions_along(2));
    }
    if let Some(mask) = options.optional(Role::Mask, args) {
        is_seen = is_seen & mask;
    }
    if let Some(ranges) = options.optional(Role::Ranges, args) {
        let [starts, ends] = [0, 1].map(|bound| ranges.fixed_slice(3, bound, 1).to(DType::I64));
        is_seen = is_seen & keys.ge(starts) & keys.lt(ends);
    }
    is_seen
}
