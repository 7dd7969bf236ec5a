//! The launches of a [`PagedAttention`]. `paged.cu` has the method.

use rushlight_ir::library::PagedAttention;

use crate::kernels::addressing::WIDEST_ACCESS;
use crate::kernels::{Gpu, MACHINE, SCALAR, Source, constants};

const THREADS: usize = 128;
const WARP: usize = 32;
/// The most elements of queries in a thread's registers, which hold as many sums.
const HELD_ELEMENTS: usize = 64;
/// The blocks that keep a multiprocessor's memory busy.
const RESIDENT_BLOCKS: usize = 4;
/// Each part costs the second launch a load, so a row is split no finer than this.
const FEWEST_POSITIONS: usize = 256;
const MOST_SPLITS: usize = 64;

struct Geometry {
    lanes: usize,
    team: usize,
    slots: usize,
    group: usize,
    splits: usize,
}

impl Geometry {
    fn of(op: &PagedAttention, gpu: &Gpu) -> Geometry {
        // The largest power of two that divides the head and fits one load.
        let lanes = 1 << (op.head_size | (WIDEST_ACCESS / op.dtype.size())).trailing_zeros();
        let team = (op.head_size / lanes).next_power_of_two().clamp(4, WARP);
        let (slots, sharing) = (op.head_size.div_ceil(lanes * team), op.heads / op.kv_heads);
        let most = (HELD_ELEMENTS / (slots * lanes)).clamp(1, 8);
        let group = (1..=most).rfind(|group| sharing.is_multiple_of(*group)).unwrap_or(1);
        let wanted = RESIDENT_BLOCKS * gpu.multiprocessors / (op.rows * op.heads / group);
        let splits = wanted.min(op.positions() / FEWEST_POSITIONS).clamp(1, MOST_SPLITS);
        Geometry { lanes, team, slots, group, splits }
    }
}

fn record_bytes(op: &PagedAttention) -> usize {
    (op.head_size + 2) * size_of::<f32>()
}

pub(crate) fn paged_workspace(op: &PagedAttention, gpu: &Gpu) -> usize {
    match Geometry::of(op, gpu).splits {
        1 => 0,
        splits => op.rows * op.heads * splits * record_bytes(op),
    }
}

/// The kernels to launch in order. The one parameter of each is the `Arguments` of `paged.cu`.
pub(crate) fn paged(op: &PagedAttention, gpu: &Gpu) -> Vec<Source> {
    let Geometry { lanes, team, slots, group, splits } = Geometry::of(op, gpu);
    let constants = constants(&[
        ("u32 THREADS", THREADS),
        ("u32 HEADS", op.heads),
        ("u32 KV_HEADS", op.kv_heads),
        ("u32 HEAD_SIZE", op.head_size),
        ("u32 PAGE_SIZE", op.page_size),
        ("u32 LANES", lanes),
        ("u32 TEAM", team),
        ("u32 SLOTS", slots),
        ("u32 GROUP", group),
        ("u32 SPLITS", splits),
        ("u32 AT_ONCE", (4 / slots).max(1)),
        ("u32 CAPPED", op.capped.into()),
        ("u32 HAS_SINKS", op.has_sinks.into()),
    ]);
    let launch = |stage: &str, blocks: usize, shared_bytes: usize| {
        let name = format!("paged_{stage}_{}", op.head_size);
        let entry = include_str!("paged.cu").replace("$name", &name).replace("$stage", stage);
        Source {
            name,
            code: format!("{MACHINE}\n{SCALAR}\ntypedef {:?} T;\n{constants}\n{entry}", op.dtype),
            grid: [blocks as u32, 1, 1],
            block: [THREADS as u32, 1, 1],
            shared_bytes: shared_bytes as u32,
        }
    };
    let (heads, of_teams) = (op.rows * op.heads, THREADS / team * group * record_bytes(op));
    let mut launches = vec![launch("attend", heads / group * splits, of_teams)];
    if splits > 1 {
        launches.push(launch("join_parts", heads, 0));
    }
    launches
}
