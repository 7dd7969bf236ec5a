//! The launches of a [`Sort`]. `sort.cu` has the method.

use rushlight_ir::DType;
use rushlight_ir::library::Sort;
use rushlight_ir::plan::BUFFER_ALIGNMENT;

use super::addressing::{counter_bytes, counter_type};
use super::{MACHINE, Source, constants};

const THREADS: usize = 256;
/// How many sorted runs a round merges into one.
const WAYS: usize = 8;

/// Two lists of positions, which the rounds alternate between.
pub(crate) fn sort_workspace(step: &Sort) -> usize {
    2 * (step.rows * step.cols * counter_bytes(step.cols)).next_multiple_of(BUFFER_ALIGNMENT)
}

/// The kernels to launch in order, each with the parameters `(keys, positions, workspace)`.
pub(crate) fn sort(step: &Sort) -> Vec<Source> {
    let list = sort_workspace(step) / 2;
    let (key, count) =
        (if step.dtype == DType::F32 { "float" } else { "i64" }, counter_type(step.cols));
    let launch = |(round, run): (usize, usize)| {
        let constants = constants(&[
            ("u32 THREADS", THREADS),
            ("u64 WAYS", WAYS),
            ("u64 ROWS", step.rows),
            ("u64 COLS", step.cols),
            ("u64 KEPT", step.kept),
            ("u64 RUN", run),
            ("u32 DESCENDING", step.descending.into()),
            ("u64 ORDER", round % 2 * list),
            ("u64 NEXT_ORDER", (round + 1) % 2 * list),
        ]);
        let name = format!("sort_{}x{}_round_{round}", step.rows, step.cols);
        let entry = include_str!("sort.cu").replace("$name", &name);
        let types = format!("typedef {key} Key;\ntypedef {count} Count;");
        Source {
            name,
            code: format!("{MACHINE}\n{types}\n{constants}\n{entry}"),
            grid: [(step.rows * step.cols).div_ceil(THREADS) as u32, 1, 1],
            block: [THREADS as u32, 1, 1],
            shared_bytes: 0,
        }
    };
    let runs = std::iter::successors(Some(1), |&run: &usize| {
        (run * WAYS < step.cols).then_some(run * WAYS)
    });
    runs.enumerate().map(launch).collect()
}
