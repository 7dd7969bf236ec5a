//! The launches of an [`IndexAdd`], and the layout of their workspace. `index_add.cu` has the method.

use rushlight_ir::library::{Call, IndexAdd, Role};
use rushlight_ir::plan::BUFFER_ALIGNMENT;

use super::addressing::{WIDEST_ACCESS, counter_bytes, counter_type};
use super::{MACHINE, Source, constants};

const DIGIT_BITS: usize = 8;
/// A block has a thread for each value of a digit, and for each entry of a tile.
const THREADS: usize = 1 << DIGIT_BITS;
/// The terms that one thread adds up.
const CHUNK: usize = 32;

/// Where the parts of the workspace start. Launches read one of a pair and write the other.
struct Workspace {
    orders: [usize; 2],
    tile_counts: usize,
    digit_counts: usize,
    carried: [usize; 2],
    bytes: usize,
}

impl Workspace {
    fn of(step: &IndexAdd) -> Workspace {
        let counter = counter_bytes(step.count);
        let carried_bytes =
            |spacing: usize| step.count.div_ceil(spacing) * step.width * size_of::<f32>();
        let mut end = 0;
        let mut take = |bytes: usize| {
            let start = end;
            end += bytes.next_multiple_of(BUFFER_ALIGNMENT);
            start
        };
        Workspace {
            orders: [take(step.count * counter), take(step.count * counter)],
            tile_counts: take(step.count.next_multiple_of(THREADS) * counter),
            digit_counts: take(THREADS * counter),
            carried: [take(carried_bytes(CHUNK * CHUNK)), take(carried_bytes(CHUNK))],
            bytes: end,
        }
    }
}

/// The scratch bytes that [`index_add`] needs.
pub(crate) fn index_add_workspace(step: &IndexAdd) -> usize {
    Workspace::of(step).bytes
}

/// The kernels to launch in order, each with the parameters `(target, indices, values, workspace)`.
pub(crate) fn index_add(step: &IndexAdd, call: &Call) -> Vec<Source> {
    let workspace = Workspace::of(step);
    let tiles = step.count.div_ceil(THREADS);
    let [target, values] = [Role::Target, Role::Values].map(|role| call.place(role));
    let steps = [target.offset, values.offset, step.width * size_of::<f32>()];
    let lanes = if steps.iter().all(|bytes| bytes.is_multiple_of(WIDEST_ACCESS)) { 4 } else { 1 };
    let launch = |stage: &str, blocks: usize, sorted_digits: usize, round: usize| {
        let spacing = CHUNK.pow(round as u32);
        let constants = constants(&[
            ("u32 DIGIT_BITS", DIGIT_BITS),
            ("u32 THREADS", THREADS),
            ("u32 CHUNK", CHUNK),
            ("int LANES", lanes),
            ("u64 WIDTH", step.width),
            ("Count COUNT", step.count),
            ("Count TILES", tiles),
            ("u32 SORTED_DIGITS", sorted_digits),
            ("Count SPACING", spacing),
            ("Count TERMS", step.count.div_ceil(spacing)),
            ("u64 ORDER", workspace.orders[sorted_digits % 2]),
            ("u64 NEXT_ORDER", workspace.orders[(sorted_digits + 1) % 2]),
            ("u64 TILE_COUNTS", workspace.tile_counts),
            ("u64 DIGIT_COUNTS", workspace.digit_counts),
            ("u64 CARRIED", workspace.carried[round % 2]),
            ("u64 NEXT_CARRIED", workspace.carried[(round + 1) % 2]),
        ]);
        let name = format!("index_add_{}x{}_{stage}", step.count, step.width);
        let entry = include_str!("index_add.cu").replace("$name", &name).replace("$stage", stage);
        let code =
            format!("{MACHINE}\ntypedef {} Count;\n{constants}\n{entry}", counter_type(step.count));
        Source {
            name,
            code,
            grid: [blocks as u32, 1, 1],
            block: [THREADS as u32, 1, 1],
            shared_bytes: 0,
        }
    };

    let digits = (step.rows.next_power_of_two().ilog2() as usize).div_ceil(DIGIT_BITS);
    let mut launches = Vec::new();
    for digit in 0..digits {
        launches.push(launch("count_digits", tiles, digit, 0));
        launches.push(launch("scan_counts", THREADS, 0, 0));
        launches.push(launch("sort_by_digit", tiles, digit, 0));
    }
    let mut chunks = step.count;
    for round in 0.. {
        chunks = chunks.div_ceil(CHUNK);
        launches.push(launch(
            "add_runs",
            (chunks * step.width / lanes).div_ceil(THREADS),
            digits,
            round,
        ));
        if chunks <= 1 {
            break;
        }
    }
    launches
}
