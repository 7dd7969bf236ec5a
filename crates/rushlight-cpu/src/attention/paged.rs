//! Attention to a cache of pages. A task takes the query heads of one row that share a key head.

use std::ops::Range;

use rushlight_ir::Result;
use rushlight_ir::backend::IndexFault;
use rushlight_ir::library::{Call, PagedAttention, Role};

use super::KEYS;
use super::softmax::{Softmax, rescale};
use crate::matmul::{self, PRODUCTS_PER_CYCLE, Product, View};
use crate::program::{Launch, Run};
use crate::workers::{Job, Workers, carve, carved};

/// The positions that one row sees, and its pages.
struct Seen<'a> {
    positions: Range<usize>,
    pages: &'a [i32],
}

pub fn prepare_paged(op: PagedAttention, call: Call, workers: &Workers) -> Result<Launch> {
    let job_of = move |tokens: usize| Job {
        tasks: op.rows * op.kv_heads,
        // With so few queries, the time goes into reading the cache.
        cycles: tokens
            .saturating_mul(op.token_size() + 4 * op.heads * op.head_size / PRODUCTS_PER_CYCLE),
    };
    let (largest, longest) = (job_of(op.rows * op.positions()), KEYS.max(op.head_size));
    let of_products = matmul::scratch_floats(workers.isa, op.heads, longest, longest);
    workers.reserve(largest, carved(scratch_parts(&op)) + of_products)?;
    Ok(Launch::new(largest, move |run| {
        let mut fault = None;
        let rows =
            Vec::from_iter((0..op.rows).map(|row| seen_by(row, &op, &call, run, &mut fault)));
        let job = job_of(rows.iter().map(|seen| seen.positions.len()).sum());
        run.workers.run(job, &|task, scratch| {
            attend(&op, &call, run, task, &rows[task / op.kv_heads], scratch);
        });
        fault
    }))
}

/// The floats for a block of scores and for its outputs.
fn scratch_parts(op: &PagedAttention) -> [usize; 2] {
    let group = op.heads / op.kv_heads;
    [group * KEYS, group * op.head_size]
}

/// A row with an index out of range sees nothing.
fn seen_by<'a>(
    row: usize,
    op: &PagedAttention,
    call: &Call,
    run: &'a Run<'_>,
    fault: &mut Option<IndexFault>,
) -> Seen<'a> {
    let address = |role| run.address(call.place(role));
    // SAFETY: the plan's promise.
    let (length, window, pages): (i32, i64, &[i32]) = unsafe {
        let pages = &address(Role::Pages).slice(op.rows * op.width)[row * op.width..][..op.width];
        (address(Role::Lengths).slice(op.rows)[row], address(Role::Window).slice(1)[0], pages)
    };
    let mut is_below = |index: i32, limit: usize| {
        let is_below = usize::try_from(index).is_ok_and(|index| index < limit);
        *fault = fault.or((!is_below).then_some(IndexFault { index: index.into(), limit }));
        is_below
    };
    let end = if is_below(length, op.positions() + 1) { length as usize } else { 0 };
    let start = end.saturating_sub(window as usize);
    let used = &pages[start / op.page_size..end.div_ceil(op.page_size)];
    let is_sound = used.iter().all(|&page| is_below(page, op.pages));
    Seen { positions: if is_sound { start..end } else { 0..0 }, pages }
}

impl Seen<'_> {
    /// The tokens' places in the cache, in runs of neighbours that fit a block.
    fn runs(&self, page_size: usize) -> impl Iterator<Item = Range<usize>> {
        let place =
            move |at: usize| self.pages[at / page_size] as usize * page_size + at % page_size;
        let Range { mut start, end } = self.positions;
        std::iter::from_fn(move || {
            let (first, most) = (start, end.min(start + KEYS));
            while start < most && place(start) == place(first) + (start - first) {
                start = most.min((start + 1).next_multiple_of(page_size));
            }
            (first < start).then(|| place(first)..place(first) + (start - first))
        })
    }
}

fn attend(
    op: &PagedAttention,
    call: &Call,
    run: &Run<'_>,
    task: usize,
    seen: &Seen<'_>,
    scratch: &mut [f32],
) {
    let (isa, m, size) = (run.workers.isa, op.heads / op.kv_heads, op.head_size);
    let view = |role, pitch| View {
        address: run.address(call.place(role)),
        dtype: op.dtype,
        transposed: false,
        pitch,
    };
    // SAFETY: the plan's promise.
    let float = |role, at: usize| unsafe {
        Some(run.address(call.optional(role)?).slice::<f32>(at + 1)[at])
    };
    let (scale, cap) = (float(Role::Scale, 0).expect("it has a scale"), float(Role::Cap, 0));
    let ([scores, outputs], scratch) = carve(scratch, scratch_parts(op));
    outputs.fill(0.0);
    let mut softmaxes = vec![Softmax::EMPTY; m];
    let (q, key_head) = (view(Role::Queries, size).at(task * m, 0), task % op.kv_heads);
    for tokens in seen.runs(op.page_size) {
        let k = view(Role::Cache, op.token_size()).at(tokens.start, key_head * size);
        let (n, c) = (tokens.len(), View::of(scores, KEYS));
        // SAFETY: the plan's promise, and the pages were checked. The result is scratch of this size.
        unsafe {
            Product { m, n, k: size, a: q, b: k.transpose(), c, add: false }.run(isa, scratch)
        };
        let rows = scores.chunks_exact_mut(KEYS).zip(outputs.chunks_exact_mut(size));
        for (softmax, (row, output)) in softmaxes.iter_mut().zip(rows) {
            isa.run(
                #[inline(always)]
                move |math| {
                    rescale(math, &mut row[..n], scale, cap);
                    let correction = softmax.absorb(math, &mut row[..n]);
                    output.iter_mut().for_each(|value| *value *= correction);
                },
            );
        }
        let (a, b, c) =
            (View::of(scores, KEYS), k.at(0, op.token_size() / 2), View::of(outputs, size));
        // SAFETY: as above.
        unsafe { Product { m, n: size, k: n, a, b, c, add: true }.run(isa, scratch) };
    }
    for (head, (softmax, output)) in
        softmaxes.into_iter().zip(outputs.chunks_exact_mut(size)).enumerate()
    {
        softmax.finish(isa, float(Role::Sinks, key_head * m + head), output);
    }
    // SAFETY: the plan's promise, and no other task has these heads.
    unsafe { view(Role::Output, size).at(task * m, 0).write(isa, outputs, size) };
}
