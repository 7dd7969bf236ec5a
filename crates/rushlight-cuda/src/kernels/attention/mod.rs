//! The source of fused attention, in two families of kernels, and what those share. `paged` stands apart.
//!
//! Lengths are arguments to all of them, so a new length compiles nothing.

pub(crate) mod hopper;
pub(crate) mod mma;
pub(crate) mod paged;

use rushlight_ir::DType;
use rushlight_ir::library::AttentionProblem;
use rushlight_ir::plan::BUFFER_ALIGNMENT;

use super::addressing::counter_type;
use super::{MACHINE, SCALAR, Source, constants};

/// The threads in a block of the kernels that have no tiles.
const PLAIN_THREADS: usize = 256;
const SOFTMAX: &str = include_str!("softmax.cuh");

/// What a pass's kernels leave for each other, at offsets into the step's workspace.
pub(crate) struct Workspace {
    /// Into how many parts the query heads of a key head are cut.
    pub parts: usize,
    pub terms: usize,
    pub seers: usize,
    pub part_sums: usize,
    /// Where dq may be summed in fixed point: a word that must start as 0, the peaks and the totals.
    pub fixed_point: Option<[usize; 3]>,
    pub bytes: usize,
}

impl Workspace {
    fn new(
        problem: &AttentionProblem,
        parts: usize,
        terms_bytes: usize,
        seers_bytes: usize,
    ) -> Self {
        let seers = terms_bytes.next_multiple_of(BUFFER_ALIGNMENT);
        let part_sums = seers + seers_bytes.next_multiple_of(BUFFER_ALIGNMENT);
        let stored_parts = if parts > 1 { parts } else { 0 };
        let bytes = part_sums + 2 * stored_parts * key_elements(problem) * size_of::<f32>();
        Workspace { parts, terms: 0, seers, part_sums, fixed_point: None, bytes }
    }
}

fn key_elements(problem: &AttentionProblem) -> usize {
    problem.batch * problem.kv_heads * problem.keys * problem.head_size
}

fn sum_of_parts(problem: &AttentionProblem) -> Source {
    plain("attention_parts", include_str!("parts.cu"), key_elements(problem) / 4, problem)
}

/// A whole source, which ends in `body`.
fn code(name: &str, threads: usize, problem: &AttentionProblem, body: &[&str]) -> String {
    let common = constants(&[
        ("u32 THREADS", threads),
        ("u32 HEAD_SIZE", problem.head_size),
        ("u32 IS_BF16", (problem.dtype == DType::BF16).into()),
    ]);
    let head = [
        MACHINE,
        SCALAR,
        &common,
        super::PAIR,
        include_str!("arguments.cuh"),
        include_str!("common.cuh"),
    ];
    [&head, body].concat().join("\n").replace("$name", name)
}

fn plain(name: &str, entry: &str, threads: usize, problem: &AttentionProblem) -> Source {
    Source {
        name: name.into(),
        code: code(name, PLAIN_THREADS, problem, &[entry]),
        grid: [threads.div_ceil(PLAIN_THREADS) as u32, 1, 1],
        block: [PLAIN_THREADS as u32, 1, 1],
        shared_bytes: 0,
    }
}

fn settings(problem: &AttentionProblem) -> String {
    let AttentionProblem { batch, heads, queries, keys, .. } = *problem;
    let rate = problem.dropout();
    let flags = constants(&[
        ("u32 CAUSAL", problem.causal.into()),
        ("u32 RANGED", problem.ranged.into()),
        ("u32 CAPPED", problem.capped.into()),
        ("u32 SINKS", problem.has_sinks.into()),
        ("u32 DROPS", (rate > 0.0).into()),
        // A uniform number is its 24 bits over 2²⁴, so comparing those saves converting them.
        ("u32 LEAST_KEPT_BITS", (rate * (1 << 24) as f32).ceil() as usize),
    ]);
    let drawn = if rate > 0.0 { (batch * heads * queries).saturating_mul(keys) } else { 0 };
    let boost = 1.0 / (1.0 - rate);
    format!(
        "{flags}constexpr float BOOST = {boost:?}f;\ntypedef {} ScoreCount;",
        counter_type(drawn)
    )
}
