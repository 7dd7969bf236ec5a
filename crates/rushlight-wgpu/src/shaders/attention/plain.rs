//! Attention's kernels in plain arithmetic, for any type and device: see `attention.wgsl`.

use rushlight_ir::library::{AttentionProblem, Call, Role};
use rushlight_ir::plan::Place;

use super::pass::{Pass, Side};
use crate::shaders::job::Job;
use crate::shaders::template::Template;

/// The positions of a workgroup, and the dimensions of a head that it stages at once.
const TILE: usize = 32;
const QUAD: usize = 4;

pub(super) fn forward(problem: AttentionProblem, call: &Call) -> Job {
    let mut pass = over_scores(problem, call, Side::Queries);
    pass.heads("output", call, Role::Output, QUAD);
    pass.totals(call);
    job(pass, problem, "attention", include_str!("../wgsl/attention_forward.wgsl"), 2)
}

pub(super) fn terms(problem: AttentionProblem, call: &Call, terms: Place) -> Job {
    let mut pass = Pass::new(problem, call, Side::Queries);
    pass.heads("output", call, Role::Output, QUAD);
    pass.heads("d_output", call, Role::OutputGrad, QUAD);
    pass.per_query("log_sum_exp", call.place(Role::LogSumExp), 1, false);
    pass.per_query("terms", terms, 2, true);
    job(pass, problem, "attention's terms", include_str!("../wgsl/attention_terms.wgsl"), 0)
}

pub(super) fn gradient(problem: AttentionProblem, call: &Call, side: Side, terms: Place) -> Job {
    let mut pass = over_scores(problem, call, side);
    pass.heads("d_output", call, Role::OutputGrad, QUAD);
    pass.per_query("terms", terms, 2, false);
    if side == Side::Queries {
        pass.heads("dq", call, Role::QueriesGrad, QUAD);
        let main = include_str!("../wgsl/attention_queries.wgsl");
        return job(pass, problem, "attention's query gradient", main, 3);
    }
    pass.heads("dk", call, Role::KeysGrad, QUAD);
    pass.heads("dv", call, Role::ValuesGrad, QUAD);
    job(pass, problem, "attention's key gradient", include_str!("../wgsl/attention_keys.wgsl"), 4)
}

/// A kernel that reads the queries, keys and values.
fn over_scores(problem: AttentionProblem, call: &Call, side: Side) -> Pass {
    let mut pass = Pass::new(problem, call, side);
    for (name, role) in [("q", Role::Queries), ("k", Role::Keys), ("v", Role::Values)] {
        pass.heads(name, call, role, QUAD);
    }
    pass.ranges(call);
    pass
}

/// `products` is the number of matrix products that the kernel makes of each pair of tiles.
fn job(
    pass: Pass,
    problem: AttentionProblem,
    name: &str,
    main: &'static str,
    products: usize,
) -> Job {
    let (chunks, spans) = (problem.head_size.div_ceil(TILE), pass.spans(TILE));
    let template = Template::default().set("CHUNKS", chunks);
    let code = pass.code(template, [include_str!("../wgsl/attention.wgsl"), main]);
    // Staging takes about as long as multiplying.
    let work = ((spans * products + 1) * chunks) as u64 * 4 * TILE.pow(3) as u64;
    let rounds = (spans + 1) * (chunks * products + 1) * (TILE / 4 + 2);
    pass.job(name, code, TILE, work, rounds)
}
