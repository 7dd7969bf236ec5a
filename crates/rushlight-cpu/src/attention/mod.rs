//! Attention in blocks of queries and keys, so that the matrix of scores never exists whole.

mod backward;
mod forward;
mod paged;
mod softmax;

use std::ops::Range;

use rushlight_ir::library::{AttentionProblem, Call, Role};
use rushlight_ir::random::uniform;

use crate::isa::Isa;
use crate::launch::Run;
use crate::matmul::{self, PRODUCTS_PER_CYCLE, View};
use crate::memory::Address;
pub use backward::prepare_backward;
pub use forward::prepare_forward;
pub use paged::prepare_paged;

/// The size of a block of scores. Few queries waste little above the diagonal of a causal mask.
const QUERIES: usize = 48;
const KEYS: usize = 256;
/// Loops over a row of a block start and end at multiples of this, which divides [`KEYS`].
const PADDING: usize = 32;

/// What both directions need to know during a run.
struct Context<'a> {
    run: &'a Run<'a>,
    isa: Isa,
    call: &'a Call,
    problem: AttentionProblem,
    scale: f32,
    cap: Option<f32>,
    /// The start and the end of each query's keys, by batch entry.
    ranges: Option<&'a [[u32; 2]]>,
    dropout: Option<Dropout>,
}

/// One query head of one batch entry.
#[derive(Clone, Copy)]
struct Head {
    entry: usize,
    index: usize,
}

/// One query's row in a block of scores. Keys are counted from the block's first.
struct BlockRow {
    /// The keys that the query sees.
    seen: Range<usize>,
    /// Those widened to whole vectors, which are faster than a ragged end.
    padded: Range<usize>,
    /// The index of the first of `padded` in `[batch, heads, queries, keys]`, by which dropout
    /// draws.
    first_weight: u64,
}

#[derive(Clone, Copy)]
struct Dropout {
    key: u64,
    rate: f32,
}

impl Dropout {
    /// What the weight with this index is multiplied by.
    #[inline(always)]
    fn factor(self, index: u64) -> f32 {
        if uniform(self.key, index) >= self.rate { 1.0 / (1.0 - self.rate) } else { 0.0 }
    }
}

impl<'a> Context<'a> {
    fn new(run: &'a Run<'a>, problem: AttentionProblem, call: &'a Call) -> Context<'a> {
        let optional = |role| call.optional(role).map(|place| run.address(place));
        // SAFETY: by the plan's promise these operands have such lengths, and are only read.
        let (scale, cap, key, ranges) = unsafe {
            (
                run.address(call.place(Role::Scale)).slice(1)[0],
                optional(Role::Cap).map(|cap| cap.slice(1)[0]),
                optional(Role::DropoutKey).map(|key| key.slice(1)[0]),
                optional(Role::Ranges).map(|ranges| ranges.slice(problem.batch * problem.queries)),
            )
        };
        let dropout = key.map(|key| Dropout { key, rate: problem.dropout() });
        Context { run, isa: run.workers.isa, call, problem, scale, cap, ranges, dropout }
    }

    fn sink(&self, head: Head) -> Option<f32> {
        let sinks = self.run.address(self.call.optional(Role::Sinks)?);
        // SAFETY: by the plan's promise there is a sink for each head, which is only read.
        Some(unsafe { sinks.slice(self.problem.heads) }[head.index])
    }

    /// The `[positions, head_size]` matrix of a head of queries, or of something laid out like them.
    fn of_queries(&self, role: Role, head: Head) -> View {
        let (heads, dtype) = (self.call.heads(role), self.problem.dtype);
        let offset = head.entry * heads.batch_stride + head.index * heads.head_stride;
        let address = self.run.address(heads.place).plus(offset * dtype.size());
        View::rows(address, dtype, heads.position_stride)
    }

    /// The matrix of the keys or values that a query head uses. Neighbouring heads share one.
    fn of_keys(&self, role: Role, head: Head) -> View {
        let index = head.index / (self.problem.heads / self.problem.kv_heads);
        self.of_queries(role, Head { index, ..head })
    }

    /// The position of a query in `[batch, heads, queries]`.
    fn row(&self, head: Head, query: usize) -> usize {
        (head.entry * self.problem.heads + head.index) * self.problem.queries + query
    }

    fn log_sum_exp(&self, head: Head, query: usize) -> Address {
        self.run
            .address(self.call.place(Role::LogSumExp))
            .plus(self.row(head, query) * size_of::<f32>())
    }

    /// The keys that a query sees. Neither end of the range decreases from query to query.
    fn range(&self, head: Head, query: usize) -> Range<usize> {
        let AttentionProblem { queries, keys, causal, .. } = self.problem;
        match self.ranges {
            Some(ranges) => {
                let [start, end] = ranges[head.entry * queries + query];
                start as usize..keys.min(end as usize)
            }
            None if causal => 0..keys.min(query + 1),
            None => 0..keys,
        }
    }

    /// The blocks of keys that any of `queries` sees.
    fn key_blocks(&self, head: Head, queries: &Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let (first, end) =
            (self.range(head, queries.start).start, self.range(head, queries.end - 1).end);
        (first..end).step_by(KEYS).map(move |start| start..end.min(start + KEYS))
    }

    /// A query's row in the block of scores for `keys`.
    fn block_row(&self, head: Head, query: usize, keys: &Range<usize>) -> BlockRow {
        let Range { start, end } = self.range(head, query);
        let (start, end) = (start.max(keys.start), end.min(keys.end));
        let seen = if start < end { start - keys.start..end - keys.start } else { 0..0 };
        let padded = seen.start / PADDING * PADDING..seen.end.next_multiple_of(PADDING);
        let first_key = (keys.start + padded.start) as u64;
        let first_weight = self.row(head, query) as u64 * self.problem.keys as u64 + first_key;
        BlockRow { seen, padded, first_weight }
    }
}

/// Roughly how long one core takes for this many products of the size of `q kᵀ`.
fn cycles(problem: &AttentionProblem, products: usize) -> usize {
    // With few queries, the time goes into reading the keys.
    let queries = problem.queries.max(PRODUCTS_PER_CYCLE);
    let factors = [problem.batch, problem.heads, queries, problem.keys, problem.head_size];
    factors.into_iter().fold(products, usize::saturating_mul) / PRODUCTS_PER_CYCLE
}

/// The scratch for any product between blocks.
fn product_scratch(isa: Isa, problem: &AttentionProblem) -> usize {
    let longest = KEYS.max(problem.head_size);
    matmul::scratch_floats(isa, KEYS, longest, longest)
}

/// Sets the values of `row[within]` that lie outside `seen`.
#[inline(always)]
fn fill_unseen(row: &mut [f32], within: &Range<usize>, seen: &Range<usize>, value: f32) {
    row[within.start..seen.start].fill(value);
    row[seen.end..within.end].fill(value);
}
