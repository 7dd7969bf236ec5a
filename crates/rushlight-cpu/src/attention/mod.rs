//! Attention in blocks of queries and keys, so that the matrix of scores never exists whole.

mod backward;
mod forward;

use std::ops::Range;

use rushlight_ir::library::{AttentionProblem, Call, Role};
use rushlight_ir::random::uniform;

use crate::isa::Isa;
use crate::matmul::{self, PRODUCTS_PER_CYCLE, View};
use crate::memory::Address;
use crate::program::Run;
pub use backward::prepare_backward;
pub use forward::prepare_forward;

/// The size of a block of scores. Few queries waste little above the diagonal of a causal mask.
const QUERIES: usize = 48;
const KEYS: usize = 256;

/// What both directions need to know during a run.
struct Context<'a> {
    run: &'a Run<'a>,
    isa: Isa,
    call: &'a Call,
    problem: AttentionProblem,
    scale: f32,
    dropout: Option<Dropout>,
}

/// One query head of one batch entry.
#[derive(Clone, Copy)]
struct Head {
    entry: usize,
    index: usize,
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
        let rate = problem.dropout();
        // SAFETY: the plan's promise.
        let (scale, key) = unsafe {
            let key = call.optional(Role::DropoutKey).map(|place| run.address(place).slice(1)[0]);
            (run.address(call.place(Role::Scale)).slice(1)[0], key)
        };
        let dropout = key.map(|key| Dropout { key, rate });
        Context { run, isa: run.workers.isa, call, problem, scale, dropout }
    }

    /// The `[positions, head_size]` matrix of a head of queries, or of something laid out like them.
    fn of_queries(&self, role: Role, head: Head) -> View {
        let (heads, dtype) = (self.call.heads(role), self.problem.dtype);
        let offset = head.entry * heads.batch_stride + head.index * heads.head_stride;
        let address = self.run.address(heads.place).plus(offset * dtype.size());
        View { address, dtype, transposed: false, pitch: heads.position_stride }
    }

    /// The matrix of the keys or values that a query head uses.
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

    /// The index of a weight in `[batch, heads, queries, keys]`.
    fn weight_index(&self, head: Head, query: usize, key: usize) -> u64 {
        self.row(head, query) as u64 * self.problem.keys as u64 + key as u64
    }

    /// The blocks of keys that any of `queries` sees.
    fn key_blocks(&self, head: Head, queries: &Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let length = self.call.optional(Role::Lengths).map_or(self.problem.keys, |lengths| {
            // SAFETY: the plan's promise.
            let lengths: &[u32] = unsafe { self.run.address(lengths).slice(self.problem.batch) };
            self.problem.keys.min(lengths[head.entry] as usize)
        });
        let end = self.seen(queries.end - 1, &(0..length));
        (0..end).step_by(KEYS).map(move |start| start..end.min(start + KEYS))
    }

    /// How many of `keys` a query sees. They are the first ones.
    fn seen(&self, query: usize, keys: &Range<usize>) -> usize {
        if self.problem.causal {
            (query + 1).saturating_sub(keys.start).min(keys.len())
        } else {
            keys.len()
        }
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

/// The length to which a row of a block is padded, so that loops over it have no ragged end.
fn whole_vectors(len: usize) -> usize {
    len.next_multiple_of(32)
}
