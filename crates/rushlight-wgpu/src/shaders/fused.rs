//! Prints a fused kernel through one of three templates: flat, row reductions or column sums.

use std::collections::BTreeMap;

use rushlight_ir::kernel::{Instr, Kernel, Store, StoreKind, Value};
use rushlight_ir::layout::reach;
use rushlight_ir::ops::{BinaryOp, ReduceOp};
use rushlight_ir::plan::{Place, Region};
use rushlight_ir::{Class, DType, Literal};

use super::job::{Job, Operand, WORK_OF_ACCESS, axis, is_aligned};
use super::template::Template;
use super::values::{Values, binary, class_name, constant, operand_name, type_name};
use crate::capabilities::{Capabilities, THREADS};

/// The columns that a workgroup of a flat kernel takes.
const RUN: usize = 4 * THREADS;
/// Rows up to this long go to one thread each.
const SHORT_ROW: usize = 32;
const SMALL_GROUP: usize = 64;
/// Blocks of up to this many rows are summed by one thread for each column.
const SHORT_BLOCK: usize = 8;
/// The threads in each of the teams that share the rows of a block.
const TEAM_WIDTH: usize = 32;
const QUAD: usize = 4;

/// How a kernel is dealt out to workgroups.
struct Shape {
    code: String,
    groups: [usize; 3],
    /// The rows and columns of a workgroup, and the dimensions of the grid that go along them.
    rows: (usize, usize),
    cols: (usize, usize),
    rounds: usize,
}

pub(super) fn job(kernel: &Kernel, places: &[Place], device: &Capabilities) -> Job {
    let writer = Writer::new(kernel, places, device);
    let (name, shape) = match (kernel.reduces_rows(), kernel.rows_per_block) {
        (false, None) => ("an element-wise kernel", writer.flat()),
        (true, None) => ("a row reduction", writer.rows(device)),
        (false, Some(rows)) => ("a column sum", writer.column_sums(rows)),
        (true, Some(_)) => unreachable!("the limits allow no kernel that reduces both ways"),
    };
    let in_memory = (0..places.len()).filter(|&at| places[at].region != Region::Scalars);
    let operands: Vec<Operand> =
        in_memory.map(|at| writer.operand(at, places[at], &shape)).collect();
    let mut args = writer.values.args;
    args.sizes([("rows", kernel.rows), ("cols", kernel.cols)]);
    args.sizes([("rows_per_block", kernel.rows_per_block.unwrap_or(1))]);
    let elements = shape.rows.0.min(kernel.rows) as u64 * shape.cols.0.min(kernel.cols) as u64;
    Job {
        name: name.into(),
        code: shape.code,
        args,
        work: elements * (operands.len() as u64 * WORK_OF_ACCESS + 4 * kernel.body.len() as u64),
        operands,
        checks_indices: kernel.body.iter().any(|(_, i)| matches!(i, Instr::CheckIndex { .. })),
        groups: shape.groups,
        rounds: shape.rounds,
    }
}

struct Writer<'a> {
    kernel: &'a Kernel,
    values: Values<'a>,
    varies: Vec<bool>,
    /// The neighbouring columns that a thread takes: one, or a quad.
    lanes: usize,
    /// The operands that move a quad at once.
    in_quads: Vec<usize>,
}

impl<'a> Writer<'a> {
    fn new(kernel: &'a Kernel, places: &[Place], device: &Capabilities) -> Writer<'a> {
        let moves_quads = |&operand: &usize| moves_quads(kernel, operand, places[operand]);
        let in_quads: Vec<usize> = (0..places.len()).filter(moves_quads).collect();
        // The order of a row's sum must follow from its length alone.
        let shares_rows = kernel.reduces_rows() && kernel.cols > SHORT_ROW;
        let lanes = if shares_rows || !in_quads.is_empty() { QUAD } else { 1 };
        let (mut values, varies) = (Values::of(kernel, places, device), kernel.varies_by_column());
        for (value, (_, instr)) in kernel.body.iter().enumerate() {
            if let Instr::Load(operand) = instr
                && in_quads.contains(operand)
            {
                values.expressions[value] = format!("quad_{}[lane]", operand_name(*operand));
            }
        }
        Writer { kernel, values, varies, lanes, in_quads }
    }

    fn flat(&self) -> Shape {
        let code = Template::default()
            .set("THREADS", THREADS)
            .set("RUN", RUN)
            .set("LANES", self.lanes)
            .set("PASSES", self.passes(THREADS))
            .expand(include_str!("wgsl/flat.wgsl"));
        let groups = [self.kernel.cols.div_ceil(RUN), 1, 1];
        Shape {
            code,
            groups,
            rows: (1, 1),
            cols: (RUN, 0),
            rounds: RUN / THREADS * self.rounds_of_lanes(),
        }
    }

    fn rows(&self, device: &Capabilities) -> Shape {
        let Kernel { rows, cols, .. } = *self.kernel;
        let threads = if cols <= THREADS { SMALL_GROUP } else { THREADS };
        let team = if cols <= SHORT_ROW { 1 } else { threads };
        let kinds: BTreeMap<String, (ReduceOp, Class)> =
            self.reductions().map(|(_, op, class, _)| (kind(op, class), (op, class))).collect();
        let float_sum = kind(ReduceOp::Sum, Class::F32);
        let subgroups = device.subgroups && team > 1 && kinds.contains_key(&float_sum);
        let mut code = Template::default()
            .set("THREADS", threads)
            .set("LANES", self.lanes)
            .set("SHARES_ROWS", team > 1)
            .set("SUBGROUPS", subgroups)
            .list("REDUCTIONS", kinds.keys())
            .list("BY_TREE", kinds.keys().filter(|&kind| !subgroups || *kind != float_sum))
            .set("PASSES", self.passes(team))
            .expand(include_str!("wgsl/rows.wgsl"));
        for (kind, &(op, class)) in &kinds {
            let (held, combined) = (type_name(class), binary(combiner(op), class, "a", "b"));
            code += &format!("alias type_{kind} = {held};\n");
            code += &format!(
                "fn combine_{kind}(a: {held}, b: {held}) -> {held} {{ return {combined}; }}\n"
            );
        }
        let passes = self.kernel.passes_before().into_iter().max().unwrap_or(0)
            + usize::from(stores(self.kernel, StoreKind::Element).next().is_some());
        Shape {
            code,
            groups: [rows.div_ceil(threads / team), 1, 1],
            rows: (threads / team, 0),
            cols: (cols, 1),
            rounds: passes * (cols.div_ceil(team * self.lanes) * self.rounds_of_lanes() + THREADS),
        }
    }

    fn column_sums(&self, rows_per_block: usize) -> Shape {
        let Kernel { rows, cols, .. } = *self.kernel;
        let (width, teams) = if rows_per_block <= SHORT_BLOCK {
            (SMALL_GROUP, 1)
        } else {
            let width = if cols < TEAM_WIDTH { 4 } else { TEAM_WIDTH };
            (width, THREADS / width)
        };
        let sums = || stores(self.kernel, StoreKind::ColumnSum);
        let name = |store: &Store| operand_name(store.operand);
        let lane = if self.lanes > 1 { "lane" } else { "0" };
        let add = |store: &Store| format!("sum_{}[{lane}] += v{};\n", name(store), store.value);
        let elements = stores(self.kernel, StoreKind::Element).copied().collect::<Vec<_>>();
        let all = Vec::from_iter(0..self.kernel.body.len());
        let store_sum = |store: &Store| {
            let position = &self.values.positions[store.operand];
            format!("store_{0}({position}, sum_{0}[lane]);\n", name(store))
        };
        let code = Template::default()
            .set("WIDTH", width)
            .set("TEAMS", teams)
            .set("LANES", self.lanes)
            .set("SHARES_COLUMNS", teams > 1)
            .list("SUMS", sums().map(name))
            .set("COLUMNS", self.columns(&all, &sums().map(add).collect::<String>(), &elements))
            .set("STORE_SUMS", sums().map(store_sum).collect::<String>())
            .expand(include_str!("wgsl/column_sums.wgsl"));
        Shape {
            code,
            groups: [cols.div_ceil(width * self.lanes), rows.div_ceil(rows_per_block), 1],
            rows: (rows_per_block, 1),
            cols: (width * self.lanes, 0),
            rounds: (rows_per_block.div_ceil(teams) + 1) * self.rounds_of_lanes()
                + sums().count() * teams,
        }
    }

    /// The loop rounds that [`Self::columns`] counts as, with the loop around it.
    fn rounds_of_lanes(&self) -> usize {
        if self.lanes > 1 { QUAD + 2 } else { 1 }
    }

    /// Each reduction's value, operation, class and argument.
    fn reductions(&self) -> impl Iterator<Item = (Value, ReduceOp, Class, Value)> {
        self.kernel.body.iter().enumerate().filter_map(|(value, entry)| match *entry {
            (class, Instr::Reduce(op, arg)) => Some((value, op, class, arg)),
            _ => None,
        })
    }

    /// The work on one row by a `team` of threads. Only the last pass stores elements, which may
    /// overwrite what the others load.
    fn passes(&self, team: usize) -> String {
        let before = self.kernel.passes_before();
        let mut code = String::new();
        for pass in 0..=before.iter().copied().max().unwrap_or(0) {
            let known = (0..before.len()).filter(|&v| before[v] == pass && !self.varies[v]);
            code.extend(known.map(|value| self.define(value)));
            let (mut uses, mut steps, mut results) = (Vec::new(), String::new(), String::new());
            for (value, op, class, arg) in self.reductions().filter(|r| before[r.0] == pass + 1) {
                let (own, kind) = (format!("own{value}"), kind(op, class));
                code += &format!("var {own} = {};\n", constant(identity(op, class), class));
                steps += &format!("{own} = combine_{kind}({own}, v{arg});\n");
                let result = if team > 1 { format!("across_row_{kind}({own})") } else { own };
                results += &format!("let v{value} = {result};\n");
                uses.push(arg);
            }
            code += &(self.pass(team, &uses, &steps, &[]) + &results);
        }
        let elements = stores(self.kernel, StoreKind::Element).copied().collect::<Vec<_>>();
        let uses: Vec<Value> = elements.iter().map(|store| store.value).collect();
        code += &self.pass(team, &uses, "", &elements);
        for store in stores(self.kernel, StoreKind::Row) {
            code += &format!("if member == 0u {{\n{}}}\n", self.store(store));
        }
        code
    }

    /// A loop over a thread's columns that computes `uses`, and then runs `steps` and `stores`.
    fn pass(&self, team: usize, uses: &[Value], steps: &str, stores: &[Store]) -> String {
        if uses.is_empty() {
            return String::new();
        }
        let mut is_needed = vec![false; self.varies.len()];
        for &value in uses {
            is_needed[value] = true;
        }
        for (value, (_, instr)) in self.kernel.body.iter().enumerate().rev() {
            if is_needed[value] && self.varies[value] {
                for arg in instr.args() {
                    is_needed[arg] = true;
                }
            }
        }
        let needed = (0..is_needed.len()).filter(|&value| is_needed[value] && self.varies[value]);
        Template::default()
            .set("STEP", team * self.lanes)
            .set("COLUMNS", self.columns(&Vec::from_iter(needed), steps, stores))
            .expand(include_str!("wgsl/pass.wgsl"))
    }

    /// Computes `values`, and runs `steps` and `stores`, for a thread's lanes from `column` on.
    fn columns(&self, values: &[Value], steps: &str, stores: &[Store]) -> String {
        let mut body = values.iter().map(|&value| self.define(value)).collect::<String>() + steps;
        let (mut before, mut after) = (String::new(), String::new());
        let place = |operand: usize| (operand_name(operand), &self.values.positions[operand]);
        for &value in values {
            if let Instr::Load(operand) = self.kernel.body[value].1
                && self.in_quads.contains(&operand)
            {
                let (name, position) = place(operand);
                before += &format!("let quad_{name} = load4_{name}({position}, count);\n");
            }
        }
        for store @ &Store { operand, value, .. } in stores {
            let ((name, position), dtype) = (place(operand), self.kernel.operands[operand].dtype);
            if !self.in_quads.contains(&operand) {
                body += &self.store(store);
            } else if dtype.size() == 1 {
                before += &format!("var word_{name} = 0u;\n");
                body += &format!("word_{name} |= narrow_{dtype}(v{value}) << (lane * 8u);\n");
                after += &format!("store_word_{name}({position}, word_{name});\n");
            } else {
                before += &format!("var quad_{name} = vec4f();\n");
                body += &format!("quad_{name}[lane] = v{value};\n");
                after += &format!("store4_{name}({position}, count, quad_{name});\n");
            }
        }
        if self.lanes == 1 {
            return body;
        }
        let is_even = self.kernel.cols.is_multiple_of(QUAD);
        Template::default()
            .set("COUNT", if is_even { "4u" } else { "args.cols - first" })
            .set("LOADS", before)
            .set("BODY", body)
            .set("STORES", after)
            .expand(include_str!("wgsl/quad.wgsl"))
    }

    fn define(&self, value: Value) -> String {
        match self.values.expressions[value].as_str() {
            "" => String::new(),
            expression => format!("let v{value} = {expression};\n"),
        }
    }

    fn store(&self, &Store { operand, value, .. }: &Store) -> String {
        format!("store_{}({}, v{value});\n", operand_name(operand), self.values.positions[operand])
    }

    fn operand(&self, at: usize, place: Place, shape: &Shape) -> Operand {
        let (body, source) = (&self.kernel.body, &self.kernel.operands[at]);
        let store = self.kernel.stores.iter().find(|store| store.operand == at);
        let is_sum = store.is_some_and(|store| store.kind == StoreKind::ColumnSum);
        let gathered = body.iter().filter_map(|(_, instr)| match *instr {
            Instr::Gather { operand, stride, limit, .. } if operand == at => {
                Some(axis(limit, stride))
            }
            _ => None,
        });
        let mut operand = Operand::new(operand_name(at), place, source.dtype)
            .walking(shape.rows.1, if is_sum { 1 } else { shape.rows.0 }, &source.access.rows)
            .walking(shape.cols.1, shape.cols.0, &source.access.cols)
            .spanning(gathered.max_by_key(|&picked| reach(&[picked])).as_slice());
        operand.is_written = store.is_some();
        if self.in_quads.contains(&at) {
            operand.unit = QUAD;
        }
        operand.in_lines_of(self.kernel.cols)
    }
}

/// Whether each quad of columns lies together in this operand, and is loaded or stored as one.
fn moves_quads(kernel: &Kernel, operand: usize, place: Place) -> bool {
    let (dtype, access) = (kernel.operands[operand].dtype, &kernel.operands[operand].access);
    let [outer @ .., inner] = &access.cols[..] else { return false };
    let is_loaded = kernel.body.iter().any(|(_, instr)| *instr == Instr::Load(operand));
    let is_stored = stores(kernel, StoreKind::Element).any(|store| store.operand == operand);
    let is_even = inner.size.is_multiple_of(QUAD);
    let suits = match dtype.class() {
        Class::F32 => (is_loaded || is_stored) && (is_even || outer.is_empty()),
        _ => dtype.size() == 1 && is_stored && is_even,
    };
    let strides = Vec::from_iter(outer.iter().chain(&access.rows).map(|axis| axis.stride));
    suits
        && place.region != Region::Scalars
        && inner.stride == 1
        && is_aligned(place, dtype, QUAD, &strides)
}

fn stores(kernel: &Kernel, kind: StoreKind) -> impl Iterator<Item = &Store> {
    kernel.stores.iter().filter(move |store| store.kind == kind)
}

fn kind(op: ReduceOp, class: Class) -> String {
    format!("{op:?}_{}", class_name(class)).to_lowercase()
}

fn combiner(op: ReduceOp) -> BinaryOp {
    match op {
        ReduceOp::Sum => BinaryOp::Add,
        ReduceOp::Max => BinaryOp::Max,
        ReduceOp::Min => BinaryOp::Min,
    }
}

fn identity(op: ReduceOp, class: Class) -> Literal {
    let dtype = match class {
        Class::F32 => DType::F32,
        Class::I64 => DType::I64,
        _ => DType::I32,
    };
    match op {
        ReduceOp::Sum => Literal::of(0.0, dtype),
        ReduceOp::Max => Literal::of(f64::NEG_INFINITY, dtype),
        ReduceOp::Min => Literal::of(f64::INFINITY, dtype),
    }
}
