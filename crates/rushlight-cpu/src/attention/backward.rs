//! The backward pass, which recomputes each block of weights from the log-sum-exp.
//!
//! A task has one head of keys and values with all its query heads, so it sums their gradients alone.

use std::ops::Range;

use rushlight_ir::Result;
use rushlight_ir::library::{AttentionProblem, Call, Role};

use super::{Context, Head, KEYS, QUERIES, cycles, fill_unseen, product_scratch, whole_vectors};
use crate::matmul::{Product, View};
use crate::program::Launch;
use crate::reduce::dots;
use crate::workers::{Job, Workers, carve, carved};

pub fn prepare_backward(
    problem: AttentionProblem,
    call: Call,
    workers: &Workers,
) -> Result<Launch> {
    let job = Job { tasks: problem.batch * problem.kv_heads, cycles: cycles(&problem, 5) };
    let key_parts = [problem.keys * problem.head_size; 2];
    let floats = carved(key_parts) + carved(block_parts(&problem));
    workers.reserve(job, floats + product_scratch(workers.isa, &problem))?;
    Ok(Launch::of_tasks(job, move |run, task, scratch| {
        let context = Context::new(run, problem, &call);
        let group = problem.heads / problem.kv_heads;
        let first = Head { entry: task / problem.kv_heads, index: task % problem.kv_heads * group };
        let (mut sums, scratch) = carve(scratch, key_parts);
        sums.iter_mut().for_each(|sums| sums.fill(0.0));
        for index in first.index..first.index + group {
            for start in (0..problem.queries).step_by(QUERIES) {
                let queries = start..problem.queries.min(start + QUERIES);
                differentiate(&context, Head { index, ..first }, queries, &mut sums, scratch);
            }
        }
        for (role, sums) in [Role::KeysGrad, Role::ValuesGrad].into_iter().zip(sums) {
            // SAFETY: the plan's promise, and no other task has this head.
            unsafe { context.of_keys(role, first).write(context.isa, sums, problem.head_size) };
        }
    }))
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
        // SAFETY: the plan's promise.
        let (a, b) = unsafe { (output.read(isa, row, left), d_output.read(isa, row, right)) };
        *mean = isa.run(
            #[inline(always)]
            |math| dots(math, a, [b])[0],
        );
    }
    // SAFETY: the plan's promise.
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
            let (seen, first_index) =
                (context.seen(head, query, &keys), context.weight_index(head, query, keys.start));
            isa.run(
                #[inline(always)]
                move |math| {
                    let part = whole_vectors(&seen);
                    let first_index = first_index.wrapping_add(part.start as u64);
                    let pairs = weights[part.clone()].iter_mut().zip(&mut slopes[part]);
                    if let Some(cap) = cap {
                        for (key, (weight, slope)) in pairs.enumerate() {
                            let index = first_index.wrapping_add(key as u64);
                            let kept = dropout.map_or(1.0, |dropout| dropout.factor(index));
                            let tanh = math.tanh(*weight * (scale / cap));
                            let probability = math.exp(cap * tanh - log);
                            let steepness = scale * (1.0 - tanh * tanh);
                            *weight = probability * kept;
                            *slope = probability * (*slope * kept - mean) * steepness;
                        }
                    } else if let Some(dropout) = dropout {
                        for (key, (weight, slope)) in pairs.enumerate() {
                            let kept = dropout.factor(first_index.wrapping_add(key as u64));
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
            // SAFETY: as above.
            unsafe { Product { m: n, n: size, k: m, a, b, c, add: true }.run(isa, scratch) };
        }
        let c = View::of(dq, size);
        // SAFETY: as above.
        unsafe { Product { m, n: size, k: n, a: slopes, b: k, c, add: true }.run(isa, scratch) };
    }
    // SAFETY: the plan's promise, and no other task has this head.
    unsafe { dq_target.write(isa, &dq[..m * size], size) };
}
