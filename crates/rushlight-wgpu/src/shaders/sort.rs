//! The rounds of a merge sort. `sort.wgsl` has the method.

use rushlight_ir::DType;
use rushlight_ir::library::Sort;
use rushlight_ir::plan::{BUFFER_ALIGNMENT, Place};

use super::job::{Arg, Args, Job, Operand, WORK_OF_ACCESS};
use super::template::Template;
use crate::capabilities::THREADS;

/// How many sorted runs a round merges into one.
const WAYS: usize = 16;

/// Two lists of positions, which the rounds alternate between.
pub(super) fn workspace_bytes(keys: usize) -> usize {
    2 * (keys * size_of::<u32>()).next_multiple_of(BUFFER_ALIGNMENT)
}

/// The list that `round` reads, and that the round before it wrote.
pub(super) fn list(name: &str, workspace: Place, keys: usize, round: usize) -> Operand {
    let offset = workspace.offset + round % 2 * workspace_bytes(keys) / 2;
    Operand::dense(name, Place { offset, ..workspace }, DType::I32, keys)
}

/// Without `positions`, the order stays in the [`list`] of the round after the last.
pub(super) fn jobs(
    sort: &Sort,
    keys: Place,
    positions: Option<Place>,
    workspace: Place,
) -> Vec<Job> {
    let Sort { rows, cols, kept, .. } = *sort;
    let elements = rows * cols;
    let job = |(round, run): (usize, usize)| {
        let result = if run.saturating_mul(WAYS) >= cols { positions } else { None };
        let mut args = Args::default();
        args.sizes([("elements", elements), ("cols", cols), ("kept", kept)]);
        args.sizes([("run", run), ("runs", cols.div_ceil(run))]);
        args.add("inversion", Arg::Bits(if sort.descending { !0 } else { 0 }));
        let sorted = match result {
            Some(positions) => Operand::dense("sorted", positions, DType::I64, rows * kept),
            None => list("sorted", workspace, elements, round + 1),
        };
        let rounds = WAYS * (run.ilog2() as usize + 3);
        Job {
            name: "a sort".into(),
            code: Template::default()
                .set("WAYS", WAYS)
                .set("THREADS", THREADS)
                .set("FLOATS", sort.dtype == DType::F32)
                .set("FIRST_ROUND", round == 0)
                .set("GIVES_RESULT", result.is_some())
                .expand(include_str!("wgsl/sort.wgsl")),
            args,
            operands: vec![
                Operand::dense("keys", keys, sort.dtype, elements),
                list("order", workspace, elements, round),
                sorted.written(),
            ],
            checks_indices: false,
            groups: [elements.div_ceil(THREADS), 1, 1],
            work: (2 * THREADS * rounds) as u64 * WORK_OF_ACCESS,
            rounds,
        }
    };
    let longer = |run: &usize| run.checked_mul(WAYS).filter(|&run| run < cols);
    std::iter::successors(Some(1), longer).enumerate().map(job).collect()
}
