//! The gated delta rule from kept states, a token at a time. A task takes one head.

use std::iter::zip;

use rushlight_ir::Result;
use rushlight_ir::library::{Call, DeltaRule, DeltaSteps, Role};

use crate::launch::{Launch, Run};
use crate::matmul::View;
use crate::workers::{Job, Workers, carve, carved};

pub fn prepare_steps(op: DeltaSteps, call: Call, workers: &Workers) -> Result<Launch> {
    let DeltaRule { tokens, heads, .. } = op.rule;
    let job = Job { tasks: heads, cycles: (tokens + op.pieces) * heads * op.state_size() };
    workers.reserve(job, carved(scratch_parts(&op.rule)))?;
    Ok(Launch::of_tasks(job, move |run, head, scratch| take_steps(&op, &call, run, head, scratch)))
}

/// The floats for a token's query, key, value and output.
fn scratch_parts(rule: &DeltaRule) -> [usize; 4] {
    [rule.key_size, rule.key_size, rule.value_size, rule.value_size]
}

fn take_steps(op: &DeltaSteps, call: &Call, run: &Run<'_>, head: usize, scratch: &mut [f32]) {
    let DeltaRule { tokens, key_heads, heads, key_size, value_size, dtype } = op.rule;
    let (isa, address, size) =
        (run.workers.isa, |role| run.address(call.place(role)), op.state_size());
    let vectors = |role, pitch| View::rows(address(role), dtype, pitch);
    let ([query, key, value, output], _) = carve(scratch, scratch_parts(&op.rule));
    // SAFETY: the plan's promise, and no other task has this head of the results.
    unsafe {
        let [ends, slots]: [&[i32]; 2] =
            [Role::Ends, Role::Indices].map(|it| address(it).slice(op.pieces));
        let [decays, strengths]: [&[f32]; 2] =
            [Role::Decays, Role::Strengths].map(|it| address(it).slice(tokens * heads));
        let cache: &[f32] = address(Role::Cache).slice(op.slots * heads * size);
        let write = |token: usize, output: &[f32]| {
            vectors(Role::Output, value_size)
                .at(token * heads + head, 0)
                .write(isa, output, value_size)
        };
        let mut start = 0;
        for (piece, (&end, &slot)) in zip(ends, slots).enumerate() {
            // States are `[pieces or slots, heads, size]`. This one is updated where it ends up.
            let state_offset = (piece * heads + head) * size * size_of::<f32>();
            let state: &mut [f32] = address(Role::Target).plus(state_offset).slice_mut(size);
            match usize::try_from(slot) {
                Ok(slot) => state.copy_from_slice(&cache[(slot * heads + head) * size..][..size]),
                Err(_) => state.fill(0.0),
            }
            let end = (end as usize).clamp(start, tokens);
            for token in start..end {
                // Vectors are numbered over `[tokens, heads]`, and neighbouring heads share a key.
                let (own, shared) =
                    (token * heads + head, token * key_heads + head / (heads / key_heads));
                vectors(Role::Queries, key_size).read_into(isa, shared, query);
                vectors(Role::Keys, key_size).read_into(isa, shared, key);
                vectors(Role::Values, value_size).read_into(isa, own, value);
                advance(
                    state,
                    [query, key],
                    value,
                    [decays[own].exp(), strengths[own].exp()],
                    output,
                );
                write(token, output);
            }
            start = end;
        }
        output.fill(0.0);
        (start..tokens).for_each(|token| write(token, output));
    }
}

/// `error` comes in as the value.
fn advance(
    state: &mut [f32],
    [query, key]: [&[f32]; 2],
    error: &mut [f32],
    [decay, strength]: [f32; 2],
    output: &mut [f32],
) {
    for (line, key) in zip(state.chunks_exact(error.len()), key) {
        zip(&mut *error, line).for_each(|(error, known)| *error -= decay * key * known);
    }
    output.fill(0.0);
    for (line, (query, key)) in zip(state.chunks_exact_mut(error.len()), zip(query, key)) {
        for ((known, error), output) in zip(zip(line, &*error), &mut *output) {
            *known = decay * *known + strength * key * error;
            *output += query * *known;
        }
    }
}
