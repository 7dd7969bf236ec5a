//! The gated delta rule from kept states.

use rushlight_ir::DType;
use rushlight_ir::library::{Call, DeltaRule, DeltaSteps, Role};

use super::job::{Args, Job, Operand, WORK_OF_ACCESS, axis};
use super::template::Template;

const THREADS: usize = 64;

/// One shader for both would bind ten buffers, and some devices have eight.
pub(super) fn jobs(op: &DeltaSteps, call: &Call) -> Vec<Job> {
    vec![first_states(op, call), steps(op, call)]
}

fn states(op: &DeltaSteps, call: &Call) -> Operand {
    let of_piece = op.rule.heads * op.state_size();
    Operand::new("states", call.place(Role::Target), DType::F32)
        .walking(2, 1, &[axis(op.pieces, of_piece)])
        .spanning(&[axis(of_piece, 1)])
        .written()
}

fn first_states(op: &DeltaSteps, call: &Call) -> Job {
    let of_piece = op.rule.heads * op.state_size();
    let mut args = Args::default();
    args.sizes([("of_piece", of_piece)]);
    Job {
        name: "the delta rule's first states".into(),
        code: Template::default()
            .set("THREADS", THREADS)
            .expand(include_str!("wgsl/delta_states.wgsl")),
        args,
        operands: vec![
            Operand::dense("slots", call.place(Role::Indices), DType::I32, op.pieces),
            Operand::dense("cache", call.place(Role::Cache), DType::F32, op.slots * of_piece),
            states(op, call),
        ],
        checks_indices: false,
        groups: [of_piece.div_ceil(THREADS), 1, op.pieces],
        work: 2 * THREADS as u64 * WORK_OF_ACCESS,
        rounds: 1,
    }
}

fn steps(op: &DeltaSteps, call: &Call) -> Job {
    let DeltaSteps { rule, pieces, .. } = *op;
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
    let operands = vec![
        of_tokens("queries", Role::Queries, dtype, key_heads * key_size),
        of_tokens("keys", Role::Keys, dtype, key_heads * key_size),
        of_tokens("values", Role::Values, dtype, heads * value_size),
        of_tokens("decays", Role::Decays, DType::F32, heads),
        of_tokens("strengths", Role::Strengths, DType::F32, heads),
        Operand::dense("ends", call.place(Role::Ends), DType::I32, pieces),
        of_tokens("output", Role::Output, dtype, heads * value_size).written(),
        states(op, call),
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
