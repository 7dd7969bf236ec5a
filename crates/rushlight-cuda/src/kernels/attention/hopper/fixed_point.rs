//! The source of the kernels that let one sweep give the whole gradient. `fixed_point.cu` has the method.

use rushlight_ir::DType;
use rushlight_ir::library::AttentionProblem;
use rushlight_ir::plan::BUFFER_ALIGNMENT;

use super::{BOX, RECORD, TERMS, boxes, groups};
use crate::kernels::attention::{Workspace, code, settings};
use crate::kernels::{Source, constants};

/// From rows of this length on, the two products that are saved outweigh the totals' traffic.
/// At half of it, they do not quite.
const LONG_ROW: usize = 8192;
/// The totals take twice the memory of the queries, which the very longest rows cannot spare.
const MOST_BYTES: usize = 1 << 30;
/// The sizes of `Peaks` and `Totals` in `terms.cuh`.
const PEAKS_BYTES: usize = 2 * 2 * BOX * size_of::<f32>();
const TOTALS_BYTES: usize = BOX * (2 * BOX + 1) * size_of::<i32>();

/// A smaller head waits for its exponentials, and a larger one would add to its totals too often. In
/// f16 a slope may overflow, which an integer would hide. Under ranges the GPU finds out how long
/// the rows are.
pub(super) fn may_pay(problem: &AttentionProblem) -> bool {
    boxes(problem) == 2
        && problem.dtype == DType::BF16
        && problem.queries.min(problem.keys) >= LONG_ROW
        && tiles(problem) * TOTALS_BYTES <= MOST_BYTES
}

fn tiles(problem: &AttentionProblem) -> usize {
    problem.batch * problem.heads * problem.queries.div_ceil(BOX)
}

pub(super) fn add_to(workspace: &mut Workspace, problem: &AttentionProblem) {
    let word = workspace.bytes.next_multiple_of(BUFFER_ALIGNMENT);
    let peaks = word + BUFFER_ALIGNMENT;
    let totals = peaks + problem.batch * problem.kv_heads * PEAKS_BYTES;
    workspace.fixed_point = Some([word, peaks, totals]);
    workspace.bytes = totals + tiles(problem) * TOTALS_BYTES;
}

/// The two kernels before the sweep, and the one after it.
pub(super) fn sources(problem: &AttentionProblem) -> [Source; 3] {
    let shape = constants(&[
        ("u32 BLOCK_ROWS", BOX * groups(problem, true)),
        // Half of a causal row's keys are seen by half of its queries.
        ("u32 LONG_SWEEP", LONG_ROW / 2),
    ]);
    let body = [&shape, &settings(problem), RECORD, TERMS, include_str!("fixed_point.cu")];
    let source = |name: &str, blocks: usize, threads: usize| Source {
        name: name.into(),
        code: code(name, threads, problem, &body),
        grid: [blocks as u32, 1, 1],
        block: [threads as u32, 1, 1],
        shared_bytes: 0,
    };
    [
        source("hopper_attention_find_peaks", 16 * problem.batch * problem.kv_heads, 1024),
        source("hopper_attention_begin_dq", tiles(problem), 256),
        source("hopper_attention_end_dq", tiles(problem), 256),
    ]
}
