//! Attention to a cache of pages. A task takes the query heads of one row that share a key head,
//! and one part of the keys that the row sees.

use std::iter::zip;
use std::ops::Range;
use std::sync::OnceLock;

use rushlight_ir::Result;
use rushlight_ir::backend::IndexFault;
use rushlight_ir::library::{Call, PagedAttention, Role};

use super::KEYS;
use super::softmax::{Softmax, rescale};
use crate::isa::Isa;
use crate::launch::{Launch, Run};
use crate::matmul::{self, PRODUCTS_PER_CYCLE, Product, View};
use crate::workers::{Job, Workers, carve, carved};

/// Keys are split until there are this many tasks. It stands in for the number of threads, on which
/// the order of a sum must not depend.
const ENOUGH_TASKS: usize = 32;
/// Fewer keys are not worth a task.
const SHORTEST_PART: usize = 128;

/// The positions that one row sees, and its pages.
struct Seen<'a> {
    positions: Range<usize>,
    pages: &'a [i32],
}

/// What some keys give each of a task's heads.
struct Part {
    softmaxes: Vec<Softmax>,
    outputs: Vec<f32>,
}

pub fn prepare_paged(op: PagedAttention, call: Call, workers: &Workers) -> Result<Launch> {
    // A *group* is one key head of one row, numbered over `[rows, key heads]`.
    let groups = op.rows * op.kv_heads;
    let most_parts = ENOUGH_TASKS.div_ceil(groups);
    let job_of = move |parts: usize, tokens: usize| Job {
        tasks: groups * parts,
        // With so few queries, the time goes into reading the cache.
        cycles: tokens
            .saturating_mul(op.token_size() + 4 * op.heads * op.head_size / PRODUCTS_PER_CYCLE),
    };
    let (largest, longest) = (job_of(most_parts, op.rows * op.positions()), KEYS.max(op.head_size));
    let of_products = matmul::scratch_floats(workers.isa, op.heads, longest, longest);
    workers.reserve(largest, carved(scratch_parts(&op)) + of_products)?;
    Ok(Launch::new(move |run| {
        let mut fault = None;
        let rows =
            Vec::from_iter((0..op.rows).map(|row| seen_by(row, &op, &call, run, &mut fault)));
        let lengths = rows.iter().map(|seen| seen.positions.len());
        let count = lengths.clone().max().unwrap_or(0).div_ceil(SHORTEST_PART).clamp(1, most_parts);
        let parts = Vec::from_iter((0..groups * count).map(|_| OnceLock::new()));
        run.workers.run(job_of(count, lengths.sum()), &|task, scratch| {
            let (group, number) = (task / count, task % count);
            let seen = rows[group / op.kv_heads].part(number, count);
            parts[task].get_or_init(|| attend(&op, &call, run, group, &seen, scratch));
        });
        let mut parts = parts.into_iter().map(|part| part.into_inner().expect("its task has run"));
        for group in 0..groups {
            let whole =
                parts.by_ref().take(count).reduce(|all, part| all.join(run.workers.isa, part));
            finish(&op, &call, run, group, whole.expect("a group has a part"));
        }
        fault
    }))
}

/// The floats for a block of scores.
fn scratch_parts(op: &PagedAttention) -> [usize; 1] {
    [op.heads / op.kv_heads * KEYS]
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
    // SAFETY: by the plan's promise these operands have such lengths, and are only read.
    let (length, window, pages): (i32, i64, &[i32]) = unsafe {
        let pages = &address(Role::Pages).slice(op.rows * op.width)[row * op.width..][..op.width];
        (address(Role::Lengths).slice(op.rows)[row], address(Role::Window).slice(1)[0], pages)
    };
    let mut is_below = |index: i32, limit: usize| {
        let is_below = usize::try_from(index).is_ok_and(|index| index < limit);
        if !is_below {
            fault.get_or_insert(IndexFault { index: index.into(), limit });
        }
        is_below
    };
    let end = if is_below(length, op.positions() + 1) { length as usize } else { 0 };
    let start = end.saturating_sub(window as usize);
    let used = &pages[start / op.page_size..end.div_ceil(op.page_size)];
    let is_sound = used.iter().all(|&page| is_below(page, op.pages));
    Seen { positions: if is_sound { start..end } else { 0..0 }, pages }
}

impl Seen<'_> {
    /// One of `count` runs of the positions. The last ones of a short row are empty.
    fn part(&self, number: usize, count: usize) -> Self {
        let Range { start, end } = self.positions;
        let len = (end - start).div_ceil(count).max(SHORTEST_PART);
        let bound = |number: usize| end.min(start + number * len);
        Seen { positions: bound(number)..bound(number + 1), ..*self }
    }

    /// The tokens' places in the cache, in runs of neighbours that fit a block.
    fn runs(&self, page_size: usize) -> impl Iterator<Item = Range<usize>> {
        let place =
            move |at: usize| self.pages[at / page_size] as usize * page_size + at % page_size;
        let Range { mut start, end } = self.positions;
        std::iter::from_fn(move || {
            let (first, most) = (start, end.min(start + KEYS));
            // The run grows a page at a time, while the next page follows it in the cache.
            while start < most && place(start) == place(first) + (start - first) {
                start = most.min((start + 1).next_multiple_of(page_size));
            }
            (first < start).then(|| place(first)..place(first) + (start - first))
        })
    }
}

impl Part {
    fn join(mut self, isa: Isa, other: Part) -> Part {
        let size = self.outputs.len() / self.softmaxes.len();
        let outputs = zip(self.outputs.chunks_exact_mut(size), other.outputs.chunks_exact(size));
        for ((softmax, other), (output, added)) in
            zip(zip(&mut self.softmaxes, other.softmaxes), outputs)
        {
            let [own_factor, factor] = isa.run(|math| softmax.join(math, other));
            zip(output, added)
                .for_each(|(value, added)| *value = *value * own_factor + added * factor);
        }
        self
    }
}

fn view(op: &PagedAttention, call: &Call, run: &Run<'_>, role: Role, pitch: usize) -> View {
    View::rows(run.address(call.place(role)), op.dtype, pitch)
}

/// An element of an operand of `f32` that the op may lack.
fn float(call: &Call, run: &Run<'_>, role: Role, at: usize) -> Option<f32> {
    // SAFETY: callers ask for an element that the operand has, and the step only reads it.
    Some(unsafe { run.address(call.optional(role)?).slice::<f32>(at + 1)[at] })
}

fn attend(
    op: &PagedAttention,
    call: &Call,
    run: &Run<'_>,
    group: usize,
    seen: &Seen<'_>,
    scratch: &mut [f32],
) -> Part {
    let (isa, m, size) = (run.workers.isa, op.heads / op.kv_heads, op.head_size);
    let scale = float(call, run, Role::Scale, 0).expect("it has a scale");
    let cap = float(call, run, Role::Cap, 0);
    let ([scores], scratch) = carve(scratch, scratch_parts(op));
    let (mut softmaxes, mut outputs) = (vec![Softmax::EMPTY; m], vec![0.0; m * size]);
    // The queries are `[rows, heads]` vectors, so those of a group are `m` neighbours.
    let q = view(op, call, run, Role::Queries, size).at(group * m, 0);
    let cache = view(op, call, run, Role::Cache, op.token_size());
    for tokens in seen.runs(op.page_size) {
        // A token has the keys of all its heads, and then their values in its second half.
        let k = cache.at(tokens.start, group % op.kv_heads * size);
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
            (View::of(scores, KEYS), k.at(0, op.token_size() / 2), View::of(&mut outputs, size));
        // SAFETY: the values lie in the same checked tokens; the other two are this task's own.
        unsafe { Product { m, n: size, k: n, a, b, c, add: true }.run(isa, scratch) };
    }
    Part { softmaxes, outputs }
}

fn finish(op: &PagedAttention, call: &Call, run: &Run<'_>, group: usize, whole: Part) {
    let Part { softmaxes, mut outputs } = whole;
    let (isa, first, size) = (run.workers.isa, group * softmaxes.len(), op.head_size);
    for (query, (softmax, output)) in zip(first.., zip(softmaxes, outputs.chunks_exact_mut(size))) {
        softmax.finish(isa, float(call, run, Role::Sinks, query % op.heads), output);
    }
    // SAFETY: the plan's promise, and no task is running.
    unsafe { view(op, call, run, Role::Output, size).at(first, 0).write(isa, &outputs, size) };
}
