//! The backward pass, which recomputes each block of weights from the log-sum-exp.
//!
//! A task has one head of keys and values with all its query heads, so it sums their gradients alone.
//! Packed rows share no keys, so there a task has only some of the rows.

use std::ops::Range;

use rushlight_ir::Result;
use rushlight_ir::library::{AttentionProblem, Call, Role};

use super::{BlockRow, Context, Head, KEYS, QUERIES, cycles, fill_unseen, product_scratch};
use crate::launch::Launch;
use crate::matmul::{Product, View};
use crate::reduce::dot;
use crate::workers::{Job, Workers, carve, carved};

/// About how many queries a task has, where rows are packed.
const STRETCH: usize = 128;

pub fn prepare_backward(
    problem: AttentionProblem,
    call: Call,
    workers: &Workers,
) -> Result<Launch> {
    let stretches = if problem.ranged { problem.queries.div_ceil(STRETCH) } else { 1 };
    let job =
        Job { tasks: problem.batch * problem.kv_heads * stretches, cycles: cycles(&problem, 5) };
    let key_parts = [problem.keys * problem.head_size; 2];
    let floats = carved(key_parts) + carved(block_parts(&problem));
    workers.reserve(job, floats + product_scratch(workers.isa, &problem))?;
    Ok(Launch::of_tasks(job, move |run, task, scratch| {
        let context = Context::new(run, problem, &call);
        let group = problem.heads / problem.kv_heads;
        // Tasks are numbered over `[batch, key heads, stretches]`. `first` is the first query head
        // that uses the task's key head.
        let (head, stretch) = (task / stretches, task % stretches);
        let first = Head { entry: head / problem.kv_heads, index: head % problem.kv_heads * group };
        // Neighbouring tasks work out the same cut between them, so each key has one owner.
        let [(first_query, first_key), (end_query, end_key)] =
            [stretch, stretch + 1].map(|number| match number {
                0 => (0, 0),
                _ if number == stretches => (problem.queries, problem.keys),
                _ => cut_from(&context, first, number * STRETCH),
            });
        let own = first_key * problem.head_size..end_key * problem.head_size;
        let (mut sums, scratch) = carve(scratch, key_parts);
        sums.iter_mut().for_each(|sums| sums[own.clone()].fill(0.0));
        for index in first.index..first.index + group {
            for start in (first_query..end_query).step_by(QUERIES) {
                let queries = start..end_query.min(start + QUERIES);
                differentiate(&context, Head { index, ..first }, queries, &mut sums, scratch);
            }
        }
        for (role, sums) in [Role::KeysGrad, Role::ValuesGrad].into_iter().zip(sums) {
            let keys = context.of_keys(role, first).at(first_key, 0);
            // SAFETY: the plan's promise, and no other task has these keys of this head.
            unsafe { keys.write(context.isa, &sums[own.clone()], problem.head_size) };
        }
    }))
}

/// The first query from `query` on that shares no key with those before it, and the first key that
/// only it and later ones see. Neither decreases as `query` grows, even if the bounds do.
fn cut_from(context: &Context<'_>, head: Head, query: usize) -> (usize, usize) {
    let mut reached = 0;
    for next in 0..context.problem.queries {
        let Range { start, end } = context.range(head, next);
        if next >= query && start >= reached {
            return (next, start.min(context.problem.keys));
        }
        reached = reached.max(start).max(end);
    }
    (context.problem.queries, context.problem.keys)
}

/// The floats for a block of weights, its gradients, those of its queries, and two widened rows.
fn block_parts(problem: &AttentionProblem) -> [usize; 5] {
    let size = problem.head_size;
    [QUERIES * KEYS, QUERIES * KEYS, QUERIES * size, size, size]
}

/// Writes the gradient of `queries`, and adds their part to those of the keys and values.
fn differentiate(
    context: &Context<'_>,
    head: Head,
    queries: Range<usize>,
    [dk, dv]: &mut [&mut [f32]; 2],
    scratch: &mut [f32],
) {
    let Context { isa, scale, cap, dropout, .. } = *context;
    let (m, size) = (queries.len(), context.problem.head_size);
    let ([weights, slopes, dq, left, right], scratch) =
        carve(scratch, block_parts(&context.problem));
    let [q, output, d_output, dq_target] =
        [Role::Queries, Role::Output, Role::OutputGrad, Role::QueriesGrad]
            .map(|role| context.of_queries(role, head).at(queries.start, 0));

    // The softmax's gradient subtracts the weighted mean of a row's slopes, which equals this.
    let mut means = [0.0; QUERIES];
    for (row, mean) in means[..m].iter_mut().enumerate() {
        // SAFETY: by the plan's promise both have this row, and this step only reads them.
        let (a, b) = unsafe { (output.read(isa, row, left), d_output.read(isa, row, right)) };
        *mean = isa.run(
            #[inline(always)]
            |math| dot(math, a, b),
        );
    }
    // SAFETY: by the plan's promise there is one for each query, which this step only reads.
    let logs: &[f32] = unsafe { context.log_sum_exp(head, queries.start).slice(m) };

    dq.fill(0.0);
    for keys in context.key_blocks(head, &queries) {
        let n = keys.len();
        let [k, v] =
            [Role::Keys, Role::Values].map(|role| context.of_keys(role, head).at(keys.start, 0));
        for (a, b, c) in [(q, k, &mut *weights), (d_output, v, &mut *slopes)] {
            let (b, c) = (b.transpose(), View::of(c, KEYS));
            // SAFETY: the plan's promise for the inputs; the result is scratch of this size.
            unsafe { Product { m, n, k: size, a, b, c, add: false }.run(isa, scratch) };
        }
        let rows = weights.chunks_exact_mut(KEYS).zip(slopes.chunks_exact_mut(KEYS));
        for ((query, (&log, mean)), (weights, slopes)) in
            queries.clone().zip(logs.iter().zip(means)).zip(rows)
        {
            let BlockRow { seen, padded, first_weight } = context.block_row(head, query, &keys);
            isa.run(
                #[inline(always)]
                move |math| {
                    let pairs = weights[padded.clone()].iter_mut().zip(&mut slopes[padded]);
                    if let Some(cap) = cap {
                        for (key, (weight, slope)) in pairs.enumerate() {
                            let index = first_weight.wrapping_add(key as u64);
                            let kept = dropout.map_or(1.0, |dropout| dropout.factor(index));
                            let tanh = math.tanh(*weight * (scale / cap));
                            let probability = math.exp(cap * tanh - log);
                            let steepness = scale * (1.0 - tanh * tanh);
                            *weight = probability * kept;
                            *slope = probability * (*slope * kept - mean) * steepness;
                        }
                    } else if let Some(dropout) = dropout {
                        for (key, (weight, slope)) in pairs.enumerate() {
                            let kept = dropout.factor(first_weight.wrapping_add(key as u64));
                            let probability = math.exp(*weight * scale - log);
                            *weight = probability * kept;
                            *slope = probability * (*slope * kept - mean) * scale;
                        }
                    } else {
                        for (weight, slope) in pairs {
                            *weight = math.exp(*weight * scale - log);
                            *slope = *weight * (*slope - mean) * scale;
                        }
                    }
                    fill_unseen(weights, &(0..n), &seen, 0.0);
                    fill_unseen(slopes, &(0..n), &seen, 0.0);
                },
            );
        }
        let [weights, slopes] = [&mut *weights, &mut *slopes].map(|block| View::of(block, KEYS));
        for (a, b, sums) in [(weights, d_output, &mut **dv), (slopes, q, &mut **dk)] {
            let (a, c) = (a.transpose(), View::of(&mut sums[keys.start * size..], size));
            // SAFETY: the plan's promise for `b`. `a` is scratch, and `sums` has a row for each
            // key.
            unsafe { Product { m: n, n: size, k: m, a, b, c, add: true }.run(isa, scratch) };
        }
        let c = View::of(dq, size);
        // SAFETY: the plan's promise for the keys; the other two are separate parts of scratch.
        unsafe { Product { m, n: size, k: n, a: slopes, b: k, c, add: true }.run(isa, scratch) };
    }
    // SAFETY: the plan's promise, and no other task has these queries of this head.
    unsafe { dq_target.write(isa, &dq[..m * size], size) };
}
