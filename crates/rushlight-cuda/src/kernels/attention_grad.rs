//! The source of attention's gradient, for Hopper GPUs.

use rushlight_ir::DType;
use rushlight_ir::library::{AttentionProblem, Call, Heads, Role};

use super::{Gpu, HOPPER, MACHINE, SCALAR, Source, constants};

/// The side of the tiles that are fetched, and the rows that a warpgroup owns.
pub(crate) const ATTENTION_TILE: usize = 64;
/// The queries of a head have their terms stored in whole spans of the widest kind.
const WIDEST_SPAN: usize = 128;
/// The barriers, and room to align the tiles.
const SPARE_BYTES: usize = 1280;
/// The warpgroups that multiply. Each takes nearly half of the registers.
const GROUPS: usize = 2;
const BLOCK_ROWS: usize = GROUPS * ATTENTION_TILE;
const MOST_STAGES: usize = 4;
/// Storing a part and adding it up takes about as long as sweeping over this many blocks.
const PART_COST: usize = 3;
const SUMMING_THREADS: usize = 256;

/// Whether [`attention_grad`] can do this work.
pub(crate) fn suits_attention_grad(problem: &AttentionProblem, gpu: &Gpu) -> bool {
    gpu.compute_capability == (9, 0)
        && problem.dtype == DType::BF16
        && matches!(problem.head_size, 64 | 128)
        && (!problem.causal || problem.queries == problem.keys)
        && problem.queries.min(problem.keys) > 1
        && problem.batch * problem.heads * problem.queries.max(problem.keys) < 1 << 31
        && !problem.ranged
        && !problem.capped
        && problem.dropout_bits == 0
}

/// The pieces of work in a head of this many rows, as the kernels cut it.
fn pieces_of_head(rows: usize, causal: bool) -> usize {
    rows.div_ceil(BLOCK_ROWS).div_ceil(if causal { 2 } else { 1 })
}

/// Into how many parts the query heads of a key head are cut, so that few key heads in a small
/// batch still fill the GPU.
fn parts(problem: &AttentionProblem, gpu: &Gpu) -> usize {
    let AttentionProblem { batch, heads, kv_heads, queries, keys, causal, .. } = *problem;
    let (pieces, group) = (batch * kv_heads * pieces_of_head(keys, causal), heads / kv_heads);
    if pieces >= gpu.multiprocessors {
        return 1;
    }
    let swept_blocks = queries.div_ceil(BLOCK_ROWS) + usize::from(causal);
    let time = |&parts: &usize| {
        let piece = group / parts * swept_blocks + if parts > 1 { PART_COST } else { 0 };
        (pieces * parts).div_ceil(gpu.multiprocessors) * piece
    };
    (1..=group).filter(|&parts| group.is_multiple_of(parts)).min_by_key(time).unwrap_or(1)
}

/// Two floats for each query, which the first kernel leaves for the second.
fn terms(problem: &AttentionProblem) -> usize {
    2 * problem.batch * problem.heads * problem.queries.next_multiple_of(WIDEST_SPAN)
}

fn key_elements(problem: &AttentionProblem) -> usize {
    problem.batch * problem.kv_heads * problem.keys * problem.head_size
}

/// The terms, and then any parts of dk and dv.
pub(crate) fn attention_grad_workspace(problem: &AttentionProblem, gpu: &Gpu) -> usize {
    let stored_parts = Some(parts(problem, gpu)).filter(|&parts| parts > 1).unwrap_or(0);
    (terms(problem) + 2 * stored_parts * key_elements(problem)) * size_of::<f32>()
}

/// The kernel that writes dq, the one behind it that writes dk and dv or their parts, and one that
/// adds up any parts.
///
/// The parameters of the first two are the tensor maps of three own and two swept operands, the
/// scale, the log-sum-exp, the workspace and two results. The third takes the last three of those.
pub(crate) fn attention_grad(problem: &AttentionProblem, call: &Call, gpu: &Gpu) -> Vec<Source> {
    let by_query = [call.heads(Role::QueriesGrad); 2];
    let by_key = [Role::KeysGrad, Role::ValuesGrad].map(|role| call.heads(role));
    let parts = parts(problem, gpu);
    let mut sources = vec![sweep(problem, false, by_query, gpu), sweep(problem, true, by_key, gpu)];
    sources.extend((parts > 1).then(|| sum_of_parts(problem, parts, by_key)));
    sources
}

fn sizes(problem: &AttentionProblem, parts: usize) -> String {
    constants(&[
        ("u32 BATCH", problem.batch),
        ("u32 KV_HEADS", problem.kv_heads),
        ("u32 KEYS", problem.keys),
        ("u32 HEAD_SIZE", problem.head_size),
        ("u32 PARTS", parts),
        ("u64 TERMS", terms(problem)),
    ])
}

fn with_strides(template: &str, results: [Heads; 2]) -> String {
    let [first, second] = results
        .map(|of| format!("{{{}, {}, {}}}", of.batch_stride, of.head_stride, of.position_stride));
    template.replace("$strides", &format!("{{{first}, {second}}}"))
}

fn sum_of_parts(problem: &AttentionProblem, parts: usize, results: [Heads; 2]) -> Source {
    let threads = constants(&[("u32 THREADS", SUMMING_THREADS)]);
    let entry = with_strides(include_str!("attention_parts.cu"), results);
    Source {
        name: "attention_grad_parts".into(),
        code: [MACHINE, &sizes(problem, parts), &threads, &entry].join("\n"),
        grid: [key_elements(problem).div_ceil(4 * SUMMING_THREADS) as u32, 1, 1],
        block: [SUMMING_THREADS as u32, 1, 1],
        shared_bytes: 0,
    }
}

fn sweep(problem: &AttentionProblem, by_key: bool, results: [Heads; 2], gpu: &Gpu) -> Source {
    let AttentionProblem { batch, heads, kv_heads, queries, keys, head_size, causal, .. } =
        *problem;
    // The columns of one step fill the registers, and the next block's rows are fetched if they fit.
    let (span, slots) = if head_size == 64 { (WIDEST_SPAN, 2) } else { (ATTENTION_TILE, 1) };
    let parts = if by_key { parts(problem, gpu) } else { 1 };
    let (own_heads, rows, own_tiles) =
        if by_key { (kv_heads * parts, keys, 2) } else { (heads, queries, 3) };
    let row_bytes = head_size * DType::BF16.size();
    let own_bytes = slots * GROUPS * own_tiles * ATTENTION_TILE * row_bytes + SPARE_BYTES;
    let stage_bytes = 2 * span * (row_bytes + usize::from(by_key) * size_of::<f32>());
    let stages = ((gpu.max_shared_bytes - own_bytes) / stage_bytes).min(MOST_STAGES);
    let pieces = batch * own_heads * pieces_of_head(rows, causal);

    let shape = constants(&[
        ("u32 HEADS", heads),
        ("u32 QUERIES", queries),
        ("u32 PADDED_QUERIES", queries.next_multiple_of(WIDEST_SPAN)),
        ("u32 CAUSAL", causal.into()),
        ("u32 BY_KEY", by_key.into()),
        ("u32 GROUPS", GROUPS),
        ("u32 SPAN", span),
        ("u32 SLOTS", slots),
        ("u32 STAGES", stages),
    ]);
    let name = format!("attention_grad_by_{}", if by_key { "key" } else { "query" });
    let entry = with_strides(include_str!("attention_grad.cu"), results).replace("$name", &name);
    Source {
        name,
        code: [MACHINE, SCALAR, HOPPER, &sizes(problem, parts), &shape, &entry].join("\n"),
        grid: [pieces.min(gpu.multiprocessors) as u32, 1, 1],
        block: [128 * (GROUPS as u32 + 1), 1, 1],
        shared_bytes: (own_bytes + stages * stage_bytes) as u32,
    }
}
