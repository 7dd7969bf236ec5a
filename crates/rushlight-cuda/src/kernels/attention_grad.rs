//! The source of attention's gradient, for Hopper GPUs.

use rushlight_ir::DType;
use rushlight_ir::plan::{AttentionGrad, AttentionProblem, Heads};

use super::{Gpu, HOPPER, MACHINE, SCALAR, Source, constants};

/// The side of the tiles that are fetched, and the rows that a warpgroup owns.
pub(crate) const ATTENTION_TILE: usize = 64;
/// The queries of a head have their terms stored in whole spans of the widest kind.
const WIDEST_SPAN: usize = 128;
/// The barriers, and room to align the tiles.
const SPARE_BYTES: usize = 1280;
/// The warpgroups that multiply. Each takes nearly half of the registers.
const GROUPS: usize = 2;
const MOST_STAGES: usize = 4;

/// Whether [`attention_grad`] can do this work. With dropout, only cuDNN knows the forward mask.
pub(crate) fn suits_attention_grad(problem: &AttentionProblem, gpu: &Gpu) -> bool {
    gpu.compute_capability == (9, 0)
        && problem.dtype == DType::BF16
        && matches!(problem.head_size, 64 | 128)
        && (!problem.causal || problem.queries == problem.keys)
        && !problem.padded
        && problem.dropout_bits == 0
}

/// Two floats for each query, which the first kernel leaves for the second.
pub(crate) fn attention_grad_workspace(problem: &AttentionProblem) -> usize {
    let queries = problem.batch * problem.heads * problem.queries.next_multiple_of(WIDEST_SPAN);
    2 * queries * size_of::<f32>()
}

/// The kernel that writes dq, and the one behind it that writes dk and dv.
///
/// The parameters of each are the tensor maps of its three own and two swept operands, the scale,
/// the log-sum-exp, the workspace and two results.
pub(crate) fn attention_grad(grad: &AttentionGrad, gpu: &Gpu) -> Vec<Source> {
    let problem = &grad.forward.problem;
    vec![sweep(problem, false, [grad.dq; 2], gpu), sweep(problem, true, [grad.dk, grad.dv], gpu)]
}

fn sweep(problem: &AttentionProblem, by_key: bool, results: [Heads; 2], gpu: &Gpu) -> Source {
    let AttentionProblem { batch, heads, kv_heads, queries, keys, head_size, causal, .. } =
        *problem;
    // The columns of one step fill the registers, and the next block's rows are fetched if they fit.
    let (span, slots) = if head_size == 64 { (WIDEST_SPAN, 2) } else { (ATTENTION_TILE, 1) };
    let (own_heads, rows, own_tiles) =
        if by_key { (kv_heads, keys, 2) } else { (heads, queries, 3) };
    let row_bytes = head_size * DType::BF16.size();
    let own_bytes = slots * GROUPS * own_tiles * ATTENTION_TILE * row_bytes + SPARE_BYTES;
    let stage_bytes = 2 * span * (row_bytes + usize::from(by_key) * size_of::<f32>());
    let stages = ((gpu.max_shared_bytes - own_bytes) / stage_bytes).min(MOST_STAGES);
    let blocks = rows.div_ceil(GROUPS * ATTENTION_TILE);
    let pieces = batch * own_heads * if causal { blocks.div_ceil(2) } else { blocks };

    let sizes = constants(&[
        ("u32 BATCH", batch),
        ("u32 HEADS", heads),
        ("u32 KV_HEADS", kv_heads),
        ("u32 QUERIES", queries),
        ("u32 PADDED_QUERIES", queries.next_multiple_of(WIDEST_SPAN)),
        ("u32 KEYS", keys),
        ("u32 HEAD_SIZE", head_size),
        ("u32 CAUSAL", causal.into()),
        ("u32 BY_KEY", by_key.into()),
        ("u32 GROUPS", GROUPS),
        ("u32 SPAN", span),
        ("u32 SLOTS", slots),
        ("u32 STAGES", stages),
    ]);
    let [first, second] = results
        .map(|of| format!("{{{}, {}, {}}}", of.batch_stride, of.head_stride, of.position_stride));
    let name = format!("attention_grad_by_{}", if by_key { "key" } else { "query" });
    let entry = include_str!("attention_grad.cu")
        .replace("$name", &name)
        .replace("$strides", &format!("{{{first}, {second}}}"));
    Source {
        name,
        code: [MACHINE, SCALAR, HOPPER, &sizes, &entry].join("\n"),
        grid: [pieces.min(gpu.multiprocessors) as u32, 1, 1],
        block: [128 * (GROUPS as u32 + 1), 1, 1],
        shared_bytes: (own_bytes + stages * stage_bytes) as u32,
    }
}
