//! Attention to a cache of pages: one kernel for the parts of each row's keys, and one that joins them.

use rushlight_ir::library::{Call, PagedAttention, Role};
use rushlight_ir::plan::Place;
use rushlight_ir::{DType, Error, Result};

use super::job::{Arg, Args, Job, Operand, WORK_OF_ACCESS, axis};
use super::template::Template;
use super::windows::QUAD_BYTES;
use crate::capabilities::Capabilities;

/// The threads of a workgroup, and the keys that it takes at once.
const TILE: usize = 64;
/// The query heads of a workgroup, which fill a vector.
const HEADS: usize = 4;
/// With more splits than this, joining them would take longer than they save.
const MOST_SPLITS_TO_OCCUPY: usize = 32;
/// More keys would hold up their workgroup for too long.
const LONGEST_SPLIT: usize = 1 << 13;
/// The workgroup memory beside that for the queries, rounded up.
const OTHER_SHARED_BYTES: usize = 2 << 10;

/// How the keys are dealt out. A part is the keys of one split that lie in one band.
struct Parts {
    op: PagedAttention,
    /// The workgroups that share a key head.
    groups_per_key: usize,
    /// What a row sees is cut into this many runs, whatever its length.
    splits: usize,
    /// The tokens in a band of the cache, which needs few bindings.
    band: usize,
    bands: usize,
    /// The quads in a head.
    quads: usize,
}

pub(super) fn workspace_bytes(op: &PagedAttention, device: &Capabilities) -> usize {
    op.rows * op.heads * Parts::of(*op, device).floats_of_query() * size_of::<f32>()
}

pub(super) fn jobs(
    op: &PagedAttention,
    call: &Call,
    workspace: Place,
    device: &Capabilities,
) -> Result<Vec<Job>> {
    let largest_head = (device.shared_bytes - OTHER_SHARED_BYTES) / (4 * QUAD_BYTES) * 4;
    if op.head_size > largest_head {
        let limit = format!("this device's workgroup memory holds heads of up to {largest_head}");
        return Err(Error::Unsupported(format!("{op} is too large: {limit}")));
    }
    let parts = Parts::of(*op, device);
    let in_workspace = Operand::new("parts", workspace, DType::F32).in_quads(&[]);
    Ok(vec![parts.attend(call, in_workspace.clone()), parts.merge(call, in_workspace)])
}

impl Parts {
    fn of(op: PagedAttention, device: &Capabilities) -> Parts {
        let groups_per_key = (op.heads / op.kv_heads).div_ceil(HEADS);
        let to_occupy = device.busy_threads / (TILE * op.rows * op.kv_heads * groups_per_key);
        let wanted = to_occupy.min(MOST_SPLITS_TO_OCCUPY).min(op.positions().div_ceil(TILE));
        let splits = wanted.max(op.positions().div_ceil(LONGEST_SPLIT)).max(1);
        let tokens = op.pages * op.page_size;
        let band = (device.page_bytes / op.dtype.size() / op.token_size()).min(tokens).max(1);
        let (bands, quads) = (tokens.div_ceil(band), op.head_size.div_ceil(4));
        Parts { op, groups_per_key, splits, band, bands, quads }
    }

    fn count(&self) -> usize {
        self.bands * self.splits
    }

    /// See `paged_layout.wgsl`.
    fn floats_of_query(&self) -> usize {
        self.count() * 4 * (self.quads + 1)
    }

    fn args(&self) -> Args {
        let mut args = Args::default();
        args.sizes([("heads", self.op.heads), ("head_size", self.op.head_size)]);
        args.sizes([("parts", self.count())]);
        args
    }

    fn code(&self, template: Template, main: &'static str) -> String {
        let mut template = template.set("QUADS", self.quads).set("CAPPED", self.op.capped);
        let sources =
            [include_str!("wgsl/softmax.wgsl"), include_str!("wgsl/paged_layout.wgsl"), main];
        sources.map(|source| template.expand(source)).concat()
    }

    fn attend(&self, call: &Call, parts: Operand) -> Job {
        let Parts { op, groups_per_key, splits, band, bands, quads } = *self;
        let PagedAttention { rows, heads, kv_heads, head_size, width, .. } = op;
        let mut args = self.args();
        args.sizes([("heads_per_key", heads / kv_heads), ("groups_per_key", groups_per_key)]);
        args.sizes([("pages", op.pages), ("page_size", op.page_size), ("width", width)]);
        args.sizes([("positions", op.positions()), ("token_size", op.token_size())]);
        args.sizes([("splits", splits), ("band", band)]);
        for (name, role) in [("window", Role::Window), ("scale", Role::Scale), ("cap", Role::Cap)] {
            if let Some(slot) = call.optional(role) {
                args.add(name, Arg::Scalar(slot.offset));
            }
        }

        let by_rows = |operand: Operand, len: usize| {
            operand.walking(1, 1, &[axis(rows, len)]).spanning(&[axis(len, 1)])
        };
        let integers = |name, role| Operand::new(name, call.place(role), DType::I32);
        let floats =
            |name, role| Operand::new(name, call.place(role), op.dtype).in_quads(&[head_size]);
        let mut cache = floats("cache", Role::Cache)
            .walking(2, 1, &[axis(bands, band * op.token_size()), axis(splits, 0)])
            .spanning(&[axis(band * op.token_size(), 1)]);
        // The last band may be shorter than the others.
        cache.len = op.pages * op.page_size * op.token_size();
        let operands = vec![
            cache,
            by_rows(floats("queries", Role::Queries), heads * head_size),
            by_rows(integers("pages", Role::Pages), width),
            by_rows(integers("lengths", Role::Lengths), 1),
            by_rows(parts.written(), heads * self.floats_of_query()),
        ];

        let lanes = quads.next_power_of_two().min(TILE);
        let (chunks, side) = (quads.div_ceil(lanes), TILE.isqrt());
        let template = Template::default()
            .set("TILE", TILE)
            .set("SIDE", side)
            .set("LANES", lanes)
            .set("CHUNKS", chunks);
        let tiles = op.positions().div_ceil(TILE * splits);
        Job {
            name: "paged attention".into(),
            code: self.code(template, include_str!("wgsl/paged_parts.wgsl")),
            args,
            operands,
            checks_indices: true,
            groups: [kv_heads * groups_per_key, rows, self.count()],
            work: (tiles * TILE) as u64 * 2 * quads as u64 * (WORK_OF_ACCESS + 8 * HEADS as u64),
            rounds: tiles * (quads + 2 * side + lanes + 5) + (HEADS * chunks + 2) * (TILE + 1),
        }
    }

    fn merge(&self, call: &Call, parts: Operand) -> Job {
        let PagedAttention { rows, heads, head_size, dtype, has_sinks, .. } = self.op;
        let mut args = self.args();
        args.sizes([("queries", rows * heads)]);
        let by_queries = |operand: Operand, len: usize| {
            let threads = [axis(rows * heads, len), axis(self.quads, 0)];
            operand.walking(0, TILE, &threads).spanning(&[axis(len, 1)])
        };
        let output = Operand::new("output", call.place(Role::Output), dtype).in_quads(&[head_size]);
        let mut operands = vec![
            by_queries(parts, self.floats_of_query()),
            by_queries(output.written(), head_size),
        ];
        if let Some(sinks) = call.optional(Role::Sinks) {
            operands.push(Operand::dense("sinks", sinks, DType::F32, heads));
        }
        let template = Template::default().set("THREADS", TILE).set("SINKS", has_sinks);
        Job {
            name: "the sum of a paged attention's parts".into(),
            code: self.code(template, include_str!("wgsl/paged_merge.wgsl")),
            args,
            operands,
            checks_indices: false,
            groups: [(rows * heads * self.quads).div_ceil(TILE), 1, 1],
            work: (3 * TILE * self.count()) as u64 * WORK_OF_ACCESS,
            rounds: 2 * (self.count() + 1),
        }
    }
}
