//! Orders a fused kernel's statements into passes over a row, with the reductions between them.

use rushlight_ir::kernel::{Instr, Kernel, Store, StoreKind, Value};
use rushlight_ir::ops::ReduceOp;
use rushlight_ir::plan::Narrowing;

use super::Gpu;
use super::addressing::{WIDEST_ACCESS, access_bytes, may_replace, position, streamed_loads};
use super::geometry::Geometry;
use super::scalar::class_type;
use super::values::{Level, Values};

/// With fewer elements of each operand on their way to a multiprocessor, its memory would idle.
const ENOUGH_UNDER_WAY: usize = 4096;

/// The generated parts of `fused.cu`, as lines.
#[derive(Default)]
pub(super) struct Sections {
    pub before_rows: Vec<String>,
    pub each_row: Vec<String>,
    pub after_rows: Vec<String>,
    /// The dynamic shared memory that they use.
    pub shared_bytes: usize,
}

/// What one pass over a row does.
#[derive(Default)]
struct Pass {
    /// The values that it computes for each vector or lane, in order.
    values: Vec<Value>,
    /// Each reduction, with its operation and argument.
    reductions: Vec<(Value, ReduceOp, Value)>,
    stores: Vec<Store>,
}

pub(super) fn sections(kernel: &Kernel, geometry: &Geometry, gpu: &Gpu) -> Sections {
    let values = Values::new(kernel, geometry.lanes);
    let passes = schedule(kernel, geometry, &values);
    let mut writer =
        Writer { kernel, geometry, values, stashed: Vec::new(), out: Sections::default() };
    if geometry.long_rows {
        writer.stash_rows(&passes, gpu);
    } else {
        writer.each_row(
            "const Sweep sweep = {tile_start + member, (TILES - 1) * TILE_VECTORS, active};",
        );
    }
    let is_two_way = kernel.rows_per_block.is_some() && kernel.reduces_rows();
    if is_two_way && geometry.teams * kernel.cols < ENOUGH_UNDER_WAY {
        writer.prefetch_next_rows();
    }
    let known_after = kernel.passes_before();
    for (number, pass) in passes.iter().enumerate() {
        writer.row_values(|value| known_after[value] == number);
        writer.pass(pass);
    }
    writer.row_values(|value| known_after[value] == passes.len());
    // With two barriers in a round, the later one already keeps the next round's offers back.
    let barriers = passes.iter().filter(|pass| !pass.reductions.is_empty()).count();
    if barriers == 1 && kernel.rows_per_block.is_some() {
        writer.each_row("team_barrier(team);");
    }
    writer.row_stores();
    writer.column_sums();
    writer.largest_magnitudes();
    writer.out
}

fn schedule(kernel: &Kernel, geometry: &Geometry, values: &Values<'_>) -> Vec<Pass> {
    let known_after = kernel.passes_before();
    let stores = || kernel.stores.iter().filter(|store| store.kind != StoreKind::Row);
    let reducing_passes = known_after.iter().copied().max().unwrap_or(0);
    let count =
        stores().map(|store| known_after[store.value] + 1).fold(reducing_passes, usize::max);
    let mut passes: Vec<Pass> = (0..count).map(|_| Pass::default()).collect();
    for (value, (_, instr)) in kernel.body.iter().enumerate() {
        if let Instr::Reduce(op, arg) = *instr {
            passes[known_after[arg]].reductions.push((value, op, arg));
        }
    }
    // A store may overwrite what a load reads. A row in registers is loaded before all else; a
    // long row is loaded anew in each pass, so only the last may store. With column sums, few
    // rows are under way at once, and a store that meets a load still in flight stalls them.
    let stores_last = geometry.long_rows || kernel.rows_per_block.is_some();
    for store in stores() {
        let waits = stores_last || may_overtake_a_load(kernel, store);
        let number = if waits { count - 1 } else { known_after[store.value] };
        passes[number].stores.push(*store);
    }
    let mut held = vec![false; kernel.body.len()];
    for (number, pass) in passes.iter_mut().enumerate() {
        let mut wanted: Vec<Value> = pass.reductions.iter().map(|&(_, _, arg)| arg).collect();
        wanted.extend(pass.stores.iter().map(|store| store.value));
        if geometry.long_rows {
            held.fill(false);
        } else if number == 0 {
            wanted.extend(streamed_loads(kernel).map(|(value, _)| value));
        }
        while let Some(value) = wanted.pop() {
            if values.level(value) != Level::Row && !std::mem::replace(&mut held[value], true) {
                pass.values.push(value);
                wanted.extend(kernel.body[value].1.args());
            }
        }
        pass.values.sort_unstable();
    }
    passes
}

/// Whether `store` may replace a load that its own value does not wait for. It would meet that load in
/// flight, which more than doubles the time of a norm's gradient.
fn may_overtake_a_load(kernel: &Kernel, store: &Store) -> bool {
    let mut is_needed = vec![false; kernel.body.len()];
    is_needed[store.value] = true;
    for value in (0..=store.value).rev() {
        if is_needed[value] {
            for arg in kernel.body[value].1.args() {
                is_needed[arg] = true;
            }
        }
    }
    streamed_loads(kernel)
        .any(|(value, operand)| !is_needed[value] && may_replace(kernel, store.operand, operand))
}

struct Writer<'a> {
    kernel: &'a Kernel,
    geometry: &'a Geometry,
    values: Values<'a>,
    /// The loads whose rows are kept in shared memory, each with the vectors that fit there.
    stashed: Vec<(Value, usize)>,
    out: Sections,
}

impl Writer<'_> {
    fn each_row(&mut self, line: impl Into<String>) {
        self.out.each_row.push(line.into());
    }

    fn each_slot(&mut self, slots: usize, lines: Vec<String>) {
        if !lines.is_empty() {
            self.each_row(format!("EACH(k, {slots}) {{"));
            self.each_row("const Slot at = sweep.slot(k);");
            self.out.each_row.extend(lines);
            self.each_row("}");
        }
    }

    fn stores(&self, kind: StoreKind) -> Vec<Store> {
        self.kernel.stores.iter().copied().filter(|store| store.kind == kind).collect()
    }

    /// Computes the values that a row shares, but for the reductions, which the passes compute.
    fn row_values(&mut self, is_due: impl Fn(Value) -> bool) {
        for (value, (_, instr)) in self.kernel.body.iter().enumerate() {
            if self.values.level(value) == Level::Row
                && is_due(value)
                && !matches!(instr, Instr::Reduce(..))
            {
                self.start_row_value(value);
            }
        }
    }

    fn start_row_value(&mut self, value: Value) {
        let held = class_type(self.kernel.body[value].0);
        self.each_row(format!("{held} {}", self.values.compute(value)));
    }

    fn pass(&mut self, pass: &Pass) {
        for &(value, ..) in &pass.reductions {
            self.start_row_value(value);
        }
        if self.geometry.long_rows {
            self.along_row(|writer, slots| writer.sweep(pass, slots));
        } else {
            self.sweep(pass, self.geometry.slots);
        }
        for &(value, op, _) in &pass.reductions {
            let held = class_type(self.kernel.body[value].0);
            self.out.before_rows.push(format!("__shared__ {held} by_warp{value}[THREADS / WARP];"));
            self.each_row(format!("v{value} = offer<{op:?}>(v{value}, by_warp{value});"));
        }
        if !pass.reductions.is_empty() {
            self.each_row("team_barrier(team);");
        }
        for &(value, op, _) in &pass.reductions {
            self.each_row(format!("v{value} = collect<{op:?}>(v{value}, by_warp{value}, team);"));
        }
    }

    /// Loops over a long row. The last sweep is written apart, so that only it tests for the edge.
    fn along_row(&mut self, sweep: impl Fn(&mut Self, usize)) {
        let Geometry { lanes, slots, team, .. } = *self.geometry;
        let full = self.kernel.cols / lanes / (team * slots) * (team * slots);
        self.each_row("#pragma unroll 1");
        self.each_row(format!("for (Col start = 0; start < {full}u; start += TILE_VECTORS) {{"));
        self.each_row("const Sweep sweep = {start + member, 0, active};");
        sweep(self, slots);
        self.each_row("}");
        let rest = self.geometry.vectors(self.kernel) - full;
        if rest > 0 {
            self.each_row("{");
            self.each_row(format!("const Sweep sweep = {{{full}u + member, {full}u, active}};"));
            sweep(self, rest.div_ceil(team));
            self.each_row("}");
        }
    }

    /// All loads come first, so that they travel together and no store can overtake one.
    fn sweep(&mut self, pass: &Pass, slots: usize) {
        let (mut loads, mut per_vector, mut per_lane) = (Vec::new(), Vec::new(), Vec::new());
        for &value in &pass.values {
            self.each_row(self.values.declare(value, slots));
            let statement = self.values.compute(value);
            match self.kernel.body[value].1 {
                Instr::Load(_) => loads.push(self.unstashed(value).unwrap_or(statement)),
                _ if self.values.level(value) == Level::Lane => per_lane.push(statement),
                _ => per_vector.push(statement),
            }
        }
        for &(value, op, arg) in &pass.reductions {
            per_lane.push(format!(
                "if (at.has(l)) v{value} = {op:?}::of(v{value}, {});",
                self.values.read(arg)
            ));
        }
        let (mut work, mut writes) = (Vec::new(), Vec::new());
        for store in &pass.stores {
            let operand = store.operand;
            if store.kind == StoreKind::ColumnSum {
                per_lane.push(format!(
                    "if (active) sums{operand}[k][l] += {};",
                    self.values.read(store.value)
                ));
            } else if store.kind == StoreKind::Largest {
                let value = self.values.before_rounding(store.value);
                per_lane.push(format!(
                    "if (at.has(l)) largest{operand} = maximum(largest{operand}, fabsf({value}));"
                ));
            } else {
                let held = class_type(self.kernel.body[store.value].0);
                work.push(format!("{held} out{operand}[LANES];"));
                per_lane.push(format!("out{operand}[l] = {};", self.values.stored(store)));
                writes.push(self.values.store_vector(store, &format!("out{operand}")));
            }
        }
        work.push("EACH(l, LANES) {".into());
        work.extend(per_lane);
        work.push("}".into());
        work.extend(writes);
        for lines in [loads, per_vector, work] {
            self.each_slot(slots, lines);
        }
    }

    /// The statement that loads `value`, if some of its row is in shared memory.
    fn unstashed(&self, value: Value) -> Option<String> {
        let &(_, vectors) = self.stashed.iter().find(|(stashed, _)| *stashed == value)?;
        let kept = format!("unstash(stash{value}, at)");
        Some(if vectors < self.geometry.vectors(self.kernel) {
            let loaded = self.values.expression(value);
            format!("v{value}[k] = at.vector < {vectors}u ? {kept} : {loaded};")
        } else {
            format!("v{value}[k] = {kept};")
        })
    }

    /// Copies to shared memory the long rows that several passes read, as far as they fit.
    fn stash_rows(&mut self, passes: &[Pass], gpu: &Gpu) {
        let Geometry { lanes, team, .. } = *self.geometry;
        let reductions: usize = passes.iter().map(|pass| pass.reductions.len()).sum();
        let room = gpu.max_shared_bytes.saturating_sub(reductions * team + WIDEST_ACCESS);
        let mut copies = Vec::new();
        for (value, operand) in streamed_loads(self.kernel) {
            let loaded = &self.kernel.operands[operand];
            let vector_bytes = (lanes * loaded.dtype.size()).max(4);
            let (all, left) = (self.geometry.vectors(self.kernel), room - self.out.shared_bytes);
            let fitting = left / WIDEST_ACCESS * WIDEST_ACCESS / vector_bytes;
            let vectors = if all <= fitting { all } else { fitting / team * team };
            let bytes = (vectors * vector_bytes).next_multiple_of(WIDEST_ACCESS);
            let readers = passes.iter().filter(|pass| pass.values.contains(&value)).count();
            // A part pays from a third of the row on, when the rest is likely to stay in the cache.
            if readers < 2 || 3 * vectors < all {
                continue;
            }
            let pack = format!("Pack<{:?}>", loaded.dtype);
            let start = self.out.shared_bytes / WIDEST_ACCESS;
            self.out
                .before_rows
                .push(format!("{pack}* const stash{value} = ({pack}*)(stashes + {start});"));
            let copy = if access_bytes(loaded, lanes, 0) == Some(WIDEST_ACCESS) {
                format!("stash(stash{value}, {}, at);", self.values.vector_address(operand))
            } else {
                format!("if (at.some) stash{value}[at.vector] = {};", self.values.expression(value))
            };
            copies.push(if vectors < all {
                format!("if (at.vector < {vectors}u) {copy}")
            } else {
                copy
            });
            self.out.shared_bytes += bytes;
            self.stashed.push((value, vectors));
        }
        if !copies.is_empty() {
            self.out.before_rows.insert(0, "extern __shared__ Words<16> stashes[];".into());
            self.along_row(|writer, slots| writer.each_slot(slots, copies.clone()));
            self.each_row("finish_copies();");
        }
    }

    fn row_stores(&mut self) {
        for store in self.stores(StoreKind::Row) {
            let dtype = self.kernel.operands[store.operand].dtype;
            let to = self.values.row_address(store.operand, "row");
            let value = self.values.read(store.value);
            self.each_row(format!(
                "if (active && tile_start + member == 0) *({to}) = {dtype:?}::narrow({value});"
            ));
        }
    }

    fn largest_magnitudes(&mut self) {
        for Store { operand, .. } in self.stores(StoreKind::Largest) {
            self.out.before_rows.push(format!("float largest{operand} = 0.0f;"));
            let part = format!("p{operand} + block % {}", Narrowing::PARTS);
            self.out.after_rows.push(format!("raise_largest((u32*)({part}), largest{operand});"));
        }
    }

    /// Few rows are under way at once where there are column sums, so the next ones set out early.
    fn prefetch_next_rows(&mut self) {
        let prefetch = |(_, operand)| {
            let row = self.values.row_address(operand, "(row + TEAMS)");
            let cols = position(&self.kernel.operands[operand].access.cols, "at.col");
            format!(
                "if (at.some && done + TEAMS < BLOCK_ROWS && row + TEAMS < ROWS) prefetch({row} + {cols});"
            )
        };
        let lines = streamed_loads(self.kernel).map(prefetch).collect();
        self.each_slot(self.geometry.slots, lines);
    }

    fn column_sums(&mut self) {
        let stores = self.stores(StoreKind::ColumnSum);
        if !stores.is_empty() {
            self.out.after_rows.push("__shared__ float by_team[THREADS * LANES];".into());
        }
        let slots = self.geometry.slots;
        for Store { operand, .. } in stores {
            let stored = &self.kernel.operands[operand];
            let row = self.values.row_address(operand, "row_block");
            let col = position(&stored.access.cols, "col");
            self.out.before_rows.push(format!("float sums{operand}[{slots}][LANES] = {{}};"));
            self.out.after_rows.extend([
                format!("EACH(k, {slots}) {{"),
                format!("const auto write = [=](Col col, float sum) {{ ({row})[{col}] = {:?}::narrow(sum); }};", stored.dtype),
                format!("finish_column_sums(sums{operand}[k], tile_start + k * TEAM, by_team, write);"),
                "}".into(),
            ]);
        }
    }
}
