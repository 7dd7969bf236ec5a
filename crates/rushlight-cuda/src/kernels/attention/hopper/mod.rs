//! The source of attention and its gradient on Hopper's own instructions. `sweep.cuh` has the method.

mod fixed_point;

use rushlight_ir::DType;
use rushlight_ir::library::AttentionProblem;

use super::{SOFTMAX, Workspace, code, settings, sum_of_parts};
use crate::kernels::{Gpu, HOPPER, Source, constants};

/// The side of the boxes that are fetched, and the rows that a warpgroup owns.
pub(crate) const BOX: usize = 64;
const GROUP_THREADS: usize = 128;
/// The barriers, the blocks' places, and room to align the tiles.
const SPARE_BYTES: usize = 1024 + 192;
const MOST_STAGES: usize = 4;
/// Storing a part and adding it up takes about as long as sweeping over this many blocks.
const PART_COST: usize = 3;
/// Two floats of a query, or the two bounds of a row.
const PAIR_BYTES: usize = 8;
const RECORD: &str = include_str!("record.cuh");
const TERMS: &str = include_str!("terms.cuh");

/// Whether these kernels can run what the `mma.sync` ones can. Smaller heads, or so few queries,
/// would leave most of their tiles empty, and a larger head's sums would not fit a warpgroup.
pub(crate) fn suits(problem: &AttentionProblem, gpu: &Gpu) -> bool {
    gpu.compute_capability == (9, 0)
        && (BOX / 2 + 1..=4 * BOX).contains(&problem.head_size)
        && problem.queries.min(problem.keys) > 16
}

#[derive(Clone, Copy, PartialEq)]
enum Pass {
    Output,
    Dq,
    DkAndDv,
    Dk,
    Dv,
    /// All three, with dq in fixed point.
    Whole,
}

impl Pass {
    fn is_by_key(self) -> bool {
        !matches!(self, Pass::Output | Pass::Dq)
    }

    /// The first kernel of the gradient also holds the output.
    fn own_tiles(self) -> usize {
        match self {
            Pass::Output => 1,
            Pass::Dq => 3,
            Pass::DkAndDv | Pass::Dk | Pass::Dv | Pass::Whole => 2,
        }
    }
}

fn boxes(problem: &AttentionProblem) -> usize {
    problem.head_size.div_ceil(BOX)
}

/// The warpgroups that multiply. Shared memory holds the gradient's tiles of a large head for only one.
/// A small head's forward pass waits for its exponentials, and has the registers for a third.
fn groups(problem: &AttentionProblem, is_gradient: bool) -> usize {
    match (is_gradient, boxes(problem)) {
        (true, 3..) => 1,
        (false, 1) if problem.dropout_bits == 0 => 3,
        _ => 2,
    }
}

/// The size of a `Record`.
fn record_bytes(block_rows: usize) -> usize {
    block_rows * PAIR_BYTES + 16
}

/// The pieces of work in a head of this many rows, as the kernels cut it.
fn pieces_of_head(rows: usize, block_rows: usize, causal: bool) -> usize {
    rows.div_ceil(block_rows).div_ceil(if causal { 2 } else { 1 })
}

/// Into how many parts the query heads of a key head are cut, so that few key heads in a small
/// batch still fill the GPU.
fn parts(problem: &AttentionProblem, gpu: &Gpu) -> usize {
    let AttentionProblem { batch, heads, kv_heads, queries, keys, causal, .. } = *problem;
    let block_rows = BOX * groups(problem, true);
    let pieces = batch * kv_heads * pieces_of_head(keys, block_rows, causal);
    if pieces >= gpu.multiprocessors {
        return 1;
    }
    let group = heads / kv_heads;
    let swept_blocks = queries.div_ceil(block_rows) + usize::from(causal);
    let time = |&parts: &usize| {
        let piece = group / parts * swept_blocks + if parts > 1 { PART_COST } else { 0 };
        (pieces * parts).div_ceil(gpu.multiprocessors) * piece
    };
    (1..=group).filter(|&parts| group.is_multiple_of(parts)).min_by_key(time).unwrap_or(1)
}

pub(crate) fn workspace(problem: &AttentionProblem, is_gradient: bool, gpu: &Gpu) -> Workspace {
    let AttentionProblem { batch, heads, queries, keys, ranged, .. } = *problem;
    let block_rows = BOX * groups(problem, is_gradient);
    let records = |rows: usize| {
        if ranged { batch * rows.div_ceil(block_rows) * record_bytes(block_rows) } else { 0 }
    };
    if !is_gradient {
        return Workspace::new(problem, 1, 0, records(queries));
    }
    let terms = batch * heads * (queries.next_multiple_of(BOX) + BOX) * PAIR_BYTES;
    let mut workspace =
        Workspace::new(problem, parts(problem, gpu), terms, records(queries) + records(keys));
    if fixed_point::may_pay(problem) {
        fixed_point::add_to(&mut workspace, problem);
    }
    workspace
}

/// The kernels of either pass, in the order in which they run. Each takes the `Arguments` of
/// `arguments.cuh`, and then the `Maps` of `sweep.cuh`.
pub(crate) fn sources(problem: &AttentionProblem, is_gradient: bool, gpu: &Gpu) -> Vec<Source> {
    let passes: &[Pass] = match boxes(problem) {
        _ if !is_gradient => &[Pass::Output],
        ..=2 => &[Pass::Dq, Pass::DkAndDv],
        _ => &[Pass::Dq, Pass::Dk, Pass::Dv],
    };
    let Workspace { parts, fixed_point, .. } = workspace(problem, is_gradient, gpu);
    let mut sources = Vec::new();
    if problem.ranged {
        sources.push(schedule(problem, is_gradient));
    }
    if fixed_point.is_some() {
        // The passes below end at once, unless these give up.
        let [find_peaks, begin, end] = fixed_point::sources(problem);
        sources.extend([find_peaks, begin, sweep(Pass::Whole, problem, parts, gpu), end]);
    }
    sources.extend(passes.iter().map(|&pass| sweep(pass, problem, parts, gpu)));
    if parts > 1 {
        sources.push(sum_of_parts(problem));
    }
    sources
}

fn schedule(problem: &AttentionProblem, is_gradient: bool) -> Source {
    let (name, block_rows) = ("attention_schedule", BOX * groups(problem, is_gradient));
    let rows = if is_gradient { problem.queries.max(problem.keys) } else { problem.queries };
    let shape = constants(&[("u32 BLOCK_ROWS", block_rows)]);
    Source {
        name: name.into(),
        code: code(name, block_rows, problem, &[&shape, RECORD, include_str!("schedule.cu")]),
        grid: [(problem.batch * rows.div_ceil(block_rows)) as u32, 1 + u32::from(is_gradient), 1],
        block: [block_rows as u32, 1, 1],
        shared_bytes: 0,
    }
}

fn sweep(pass: Pass, problem: &AttentionProblem, parts: usize, gpu: &Gpu) -> Source {
    let AttentionProblem { batch, heads, kv_heads, queries, keys, causal, ranged, .. } = *problem;
    let (boxes, groups) = (boxes(problem), groups(problem, pass != Pass::Output));
    let block_rows = BOX * groups;
    // The columns of one step fill the registers, and the next block's rows are fetched if they fit.
    let is_crowded = problem.dropout_bits != 0;
    let is_wide = if pass == Pass::Output { boxes <= 2 } else { boxes == 1 && !is_crowded };
    let span = if is_wide { 2 * BOX } else { BOX };
    let slots = if boxes == 1 { 2 } else { 1 };
    let line_bytes = boxes * BOX * problem.dtype.size();
    let slot_bytes = block_rows * pass.own_tiles() * line_bytes
        + if ranged { record_bytes(block_rows) } else { 0 };
    let slopes_bytes =
        usize::from(pass == Pass::Whole) * 2 * block_rows * BOX * problem.dtype.size();
    let own_bytes = slots * slot_bytes + slopes_bytes + SPARE_BYTES;
    let stage_bytes = span * (2 * line_bytes + if pass.is_by_key() { PAIR_BYTES } else { 0 });
    let stages = ((gpu.max_shared_bytes - own_bytes) / stage_bytes).min(MOST_STAGES);
    let (own_heads, rows) =
        if pass.is_by_key() { (kv_heads * parts, keys) } else { (heads, queries) };
    let pieces = batch * own_heads * pieces_of_head(rows, block_rows, causal);

    let shape = constants(&[
        ("u32 BY_KEY", pass.is_by_key().into()),
        ("u32 WITH_SLOPES", (pass != Pass::Dv).into()),
        ("u32 WITH_WEIGHTS", matches!(pass, Pass::DkAndDv | Pass::Dv | Pass::Whole).into()),
        ("u32 WITH_DQ", (pass == Pass::Whole).into()),
        ("u32 HAS_RIVAL", fixed_point::may_pay(problem).into()),
        ("u32 OWN_TILES", pass.own_tiles()),
        ("u32 GROUPS", groups),
        ("u32 BLOCK_ROWS", block_rows),
        ("u32 SPAN", span),
        ("u32 SLOTS", slots),
        ("u32 STAGES", stages),
        // A pipeline holds two stages at once.
        ("u32 PIPELINES", (stages > 2).into()),
        ("u32 TURNS", (groups == 2 && (pass != Pass::Output || boxes <= 2)).into()),
        ("u32 PREFETCHES", (pass == Pass::Output && boxes == 2).into()),
    ]);
    let name = match pass {
        Pass::Output => "hopper_attention_output",
        Pass::Dq => "hopper_attention_dq",
        Pass::DkAndDv => "hopper_attention_dk_dv",
        Pass::Dk => "hopper_attention_dk",
        Pass::Dv => "hopper_attention_dv",
        Pass::Whole => "hopper_attention_dq_dk_dv",
    };
    let entry = match pass {
        Pass::Output => include_str!("forward.cu"),
        _ => concat!(include_str!("shares.cuh"), include_str!("backward.cu")),
    };
    let factors = if problem.dtype == DType::F16 { "#define FACTORS \"f16.f16\"" } else { "" };
    let (settings, sweep) = (settings(problem), include_str!("sweep.cuh"));
    let threads = GROUP_THREADS * (groups + 1);
    let body = [&shape, &settings, factors, HOPPER, SOFTMAX, RECORD, TERMS, sweep, entry];
    Source {
        name: name.into(),
        code: code(name, threads, problem, &body),
        grid: [pieces.min(gpu.multiprocessors) as u32, 1, 1],
        block: [threads as u32, 1, 1],
        shared_bytes: (own_bytes + stages * stage_bytes) as u32,
    }
}
