//! The gated delta rule from kept states.

use rushlight_ir::DType;
use rushlight_ir::library::{Call, DeltaRule, DeltaSteps, Role};

use super::job::{Args, Job, Operand, WORK_OF_ACCESS, axis};
use super::template::Template;

const THREADS: usize = 64;

pub(super) fn steps(op: &DeltaSteps, call: &Call) -> Job {
    let DeltaSteps { rule, pieces, slots } = *op;
    let DeltaRule { tokens, key_heads, heads, key_size, value_size, dtype } = rule;
    let mut args = Args::default();
    args.sizes([
        ("tokens", tokens),
        ("pieces", pieces),
        ("heads", heads),
        ("key_heads", key_heads),
        ("value_size", value_size),
    ]);
    let of_tokens = |name, role, dtype, width: usize| {
        Operand::dense(name, call.place(role), dtype, tokens * width)
    };
    let of_piece = heads * op.state_size();
    let operands = vec![
        of_tokens("queries", Role::Queries, dtype, key_heads * key_size),
        of_tokens("keys", Role::Keys, dtype, key_heads * key_size),
        of_tokens("values", Role::Values, dtype, heads * value_size),
        of_tokens("decays", Role::Decays, DType::F32, heads),
        of_tokens("strengths", Role::Strengths, DType::F32, heads),
        Operand::dense("ends", call.place(Role::Ends), DType::I32, pieces),
        Operand::dense("slots", call.place(Role::Indices), DType::I32, pieces),
        Operand::dense("cache", call.place(Role::Cache), DType::F32, slots * of_piece),
        of_tokens("output", Role::Output, dtype, heads * value_size).written(),
        Operand::new("states", call.place(Role::Target), DType::F32)
            .walking(2, 1, &[axis(pieces, of_piece)])
            .spanning(&[axis(of_piece, 1)])
            .written(),
    ];
    Job {
        name: "the delta rule".into(),
        code: Template::default()
            .set("THREADS", THREADS)
            .set("KEY_SIZE", key_size)
            .expand(include_str!("wgsl/delta_steps.wgsl")),
        args,
        operands,
        checks_indices: false,
        groups: [value_size.div_ceil(THREADS), heads, pieces],
        work: ((tokens.div_ceil(pieces) + 1) * THREADS * key_size) as u64 * WORK_OF_ACCESS,
        rounds: tokens + 2,
    }
}
