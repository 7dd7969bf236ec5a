//! The forward pass.

use std::ops::Range;

use rushlight_ir::Result;
use rushlight_ir::library::{AttentionProblem, Call, Role};

use super::softmax::{Softmax, rescale};
use super::{BlockRow, Context, Head, KEYS, QUERIES, cycles, fill_unseen, product_scratch};
use crate::launch::Launch;
use crate::matmul::{Product, View};
use crate::workers::{Job, Workers, carve, carved};

pub fn prepare_forward(problem: AttentionProblem, call: Call, workers: &Workers) -> Result<Launch> {
    let blocks = problem.queries.div_ceil(QUERIES);
    let job = Job { tasks: problem.batch * problem.heads * blocks, cycles: cycles(&problem, 2) };
    workers
        .reserve(job, carved(scratch_parts(&problem)) + product_scratch(workers.isa, &problem))?;
    Ok(Launch::of_tasks(job, move |run, task, scratch| {
        let context = Context::new(run, problem, &call);
        // Tasks are numbered over `[batch, heads, blocks of queries]`.
        let (head, first) = (task / blocks, task % blocks * QUERIES);
        let head = Head { entry: head / problem.heads, index: head % problem.heads };
        attend(&context, head, first..problem.queries.min(first + QUERIES), scratch);
    }))
}

/// The floats for a block of scores and for its outputs.
fn scratch_parts(problem: &AttentionProblem) -> [usize; 2] {
    [QUERIES * KEYS, QUERIES * problem.head_size]
}

fn attend(context: &Context<'_>, head: Head, queries: Range<usize>, scratch: &mut [f32]) {
    let Context { isa, scale, cap, dropout, .. } = *context;
    let (m, size) = (queries.len(), context.problem.head_size);
    let ([scores, outputs], scratch) = carve(scratch, scratch_parts(&context.problem));
    let outputs = &mut outputs[..m * size];
    outputs.fill(0.0);
    let mut softmaxes = [Softmax::EMPTY; QUERIES];
    let q = context.of_queries(Role::Queries, head).at(queries.start, 0);
    for keys in context.key_blocks(head, &queries) {
        let [k, v] =
            [Role::Keys, Role::Values].map(|role| context.of_keys(role, head).at(keys.start, 0));
        let (n, c) = (keys.len(), View::of(scores, KEYS));
        // SAFETY: the plan's promise for the inputs; the result is scratch of this size.
        unsafe {
            Product { m, n, k: size, a: q, b: k.transpose(), c, add: false }.run(isa, scratch)
        };
        let rows = scores.chunks_exact_mut(KEYS).zip(outputs.chunks_exact_mut(size));
        for ((query, softmax), (row, output)) in queries.clone().zip(&mut softmaxes).zip(rows) {
            let BlockRow { seen, padded, first_weight } = context.block_row(head, query, &keys);
            isa.run(
                #[inline(always)]
                move |math| {
                    rescale(math, &mut row[padded.clone()], scale, cap);
                    // The padding gets no weight.
                    fill_unseen(row, &padded, &seen, f32::NEG_INFINITY);
                    let weights = &mut row[padded];
                    let correction = softmax.absorb(math, weights);
                    for value in output {
                        *value *= correction;
                    }
                    if let Some(dropout) = dropout {
                        for (key, weight) in weights.iter_mut().enumerate() {
                            *weight *= dropout.factor(first_weight.wrapping_add(key as u64));
                        }
                    }
                    fill_unseen(row, &(0..n), &seen, 0.0);
                },
            );
        }
        let (a, c) = (View::of(scores, KEYS), View::of(outputs, size));
        // SAFETY: the plan's promise for the values; the other two are separate parts of scratch.
        unsafe { Product { m, n: size, k: n, a, b: v, c, add: true }.run(isa, scratch) };
    }
    // SAFETY: the plan's promise, and no other task has these queries.
    let logs: &mut [f32] = unsafe { context.log_sum_exp(head, queries.start).slice_mut(m) };
    let sink = context.sink(head);
    for ((output, softmax), log) in outputs.chunks_exact_mut(size).zip(softmaxes).zip(logs) {
        *log = softmax.finish(isa, sink, output);
    }
    // SAFETY: the plan's promise, and no other task has these queries of the output.
    unsafe {
        context.of_queries(Role::Output, head).at(queries.start, 0).write(isa, outputs, size)
    };
}
