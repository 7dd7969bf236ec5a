//! The C statement that computes or stores each value of a fused kernel.
//!
//! Statements run where `row` and `active` are defined. Those for a vector also see its number `k`
//! and its `Slot` `at`, and those for a lane see the lane's number `l`.

use rushlight_ir::kernel::{Access, Instr, Kernel, Store, StoreKind, Value};
use rushlight_ir::layout::reach;
use rushlight_ir::ops::BinaryOp;
use rushlight_ir::plan::Fp8;
use rushlight_ir::{Class, DType};

use super::addressing::{access_bytes, lane_stride, position};
use super::{precision, scalar};

/// How often a value is computed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Level {
    Row,
    /// Once for all the lanes of a vector.
    Vector,
    /// Loaded a vector at a time, with different lanes.
    Packed,
    Lane,
}

pub(super) struct Values<'a> {
    kernel: &'a Kernel,
    lanes: usize,
    levels: Vec<Level>,
    quick: Vec<bool>,
}

impl<'a> Values<'a> {
    pub fn new(kernel: &'a Kernel, lanes: usize) -> Self {
        let of_access = |access: &Access, varying: Level| match lane_stride(access, lanes) {
            _ if access.cols.is_empty() => Level::Row,
            Some(0) => Level::Vector,
            _ => varying,
        };
        let mut levels: Vec<Level> = Vec::with_capacity(kernel.body.len());
        for (_, instr) in &kernel.body {
            let of_args = match instr.args().map(|arg| levels[arg]).max() {
                Some(Level::Packed) => Level::Lane,
                level => level.unwrap_or(Level::Row),
            };
            levels.push(match instr {
                Instr::Reduce(..) => Level::Row,
                Instr::Index { access, .. } => of_access(access, Level::Lane),
                Instr::Load(operand) | Instr::Gather { operand, .. } => {
                    of_args.max(of_access(&kernel.operands[*operand].access, Level::Packed))
                }
                _ => of_args,
            });
        }
        Values { kernel, lanes, levels, quick: precision::approximable(kernel) }
    }

    pub fn level(&self, value: Value) -> Level {
        self.levels[value]
    }

    /// The expression that reads `value`.
    pub fn read(&self, value: Value) -> String {
        match self.levels[value] {
            Level::Row => format!("v{value}"),
            Level::Vector => format!("v{value}[k]"),
            Level::Packed | Level::Lane => format!("v{value}[k][l]"),
        }
    }

    /// Declares room for a value that varies by column, in a thread that holds `slots` vectors.
    pub fn declare(&self, value: Value, slots: usize) -> String {
        let (class, instr) = &self.kernel.body[value];
        let held = scalar::class_type(*class);
        match (self.levels[value], instr) {
            (Level::Vector, _) => format!("{held} v{value}[{slots}];"),
            (Level::Packed, Instr::Load(operand) | Instr::Gather { operand, .. }) => {
                format!("Pack<{:?}> v{value}[{slots}];", self.kernel.operands[*operand].dtype)
            }
            _ => format!("{held} v{value}[{slots}][LANES];"),
        }
    }

    /// Sets `value`; a reduction is set to its identity.
    pub fn compute(&self, value: Value) -> String {
        match self.levels[value] {
            Level::Packed => format!("v{value}[k] = {};", self.expression(value)),
            _ => format!("{} = {};", self.read(value), self.expression(value)),
        }
    }

    pub fn expression(&self, value: Value) -> String {
        let (class, instr) = &self.kernel.body[value];
        let level = self.levels[value];
        let quick = self.quick[value] && *class == Class::F32;
        match *instr {
            Instr::Const(literal) => scalar::literal(literal, *class),
            Instr::Index { offset, ref access } => {
                format!("({}){}", scalar::class_type(*class), index(offset, access, level))
            }
            Instr::Load(operand) => self.load(operand, None, level),
            Instr::Gather { operand, index, stride, .. } => {
                self.load(operand, Some((index, stride)), level)
            }
            Instr::CheckIndex { index, limit } => {
                format!("check_index({}, {limit}ull, {}, fault)", self.read(index), is_real(level))
            }
            Instr::Unary(op, x) => scalar::unary(op, &self.read(x), quick),
            Instr::Binary(BinaryOp::Div, a, b)
                if quick && precision::is_sigmoid(self.kernel, a, b) =>
            {
                format!("quick_reciprocal({})", self.read(b))
            }
            Instr::Binary(op, a, b) => (self.compare_lane(op, a, b))
                .or_else(|| self.compare_lane(op, b, a))
                .unwrap_or_else(|| scalar::binary(op, &self.read(a), &self.read(b), quick)),
            Instr::Select(condition, a, b) => {
                format!("{} ? {} : {}", self.read(condition), self.read(a), self.read(b))
            }
            Instr::Convert(x, dtype) => {
                scalar::convert(&self.read(x), self.kernel.body[x].0, dtype)
            }
            Instr::Random { key, index } => {
                format!("uniform({}, {})", self.read(key), self.read(index))
            }
            Instr::Reduce(op, _) => scalar::identity(op, *class),
        }
    }

    /// The address of the vector `at` of `operand`.
    pub fn vector_address(&self, operand: usize) -> String {
        let cols = &self.kernel.operands[operand].access.cols;
        format!("{} + {}", self.row_address(operand, "row"), position(cols, "at.col"))
    }

    pub fn row_address(&self, operand: usize, row: &str) -> String {
        format!("p{operand} + {}", position(&self.kernel.operands[operand].access.rows, row))
    }

    /// What a store writes, less a rounding that the store itself repeats.
    pub fn stored(&self, store: &Store) -> String {
        match self.kernel.operands[store.operand].dtype {
            DType::BF16 => self.before_rounding(store.value),
            _ => self.read(store.value),
        }
    }

    /// `value`, or the float that it rounds to bf16.
    pub fn before_rounding(&self, value: Value) -> String {
        match self.kernel.body[value].1 {
            Instr::Convert(x, DType::BF16) if self.kernel.body[x].0 == Class::F32 => self.read(x),
            _ => self.read(value),
        }
    }

    /// Writes the array `lanes` to the vector `at` of the store's operand.
    pub fn store_vector(&self, &Store { kind, operand, .. }: &Store, lanes: &str) -> String {
        let stored = &self.kernel.operands[operand];
        let packed = match kind {
            StoreKind::Codes(format) => format!("pack_codes<{}>({lanes})", format == Fp8::E5M2),
            _ => format!("pack<{:?}>({lanes})", stored.dtype),
        };
        match access_bytes(stored, self.lanes, 0) {
            Some(bytes) => {
                let to = self.vector_address(operand);
                format!("store<{:?}, {bytes}>({to}, at, {packed});", stored.dtype)
            }
            None => {
                let row = self.row_address(operand, "row");
                format!("store_lanes({row}, at, {packed}, {});", position_function(&stored.access))
            }
        }
    }

    fn load(&self, operand: usize, gather: Option<(Value, usize)>, level: Level) -> String {
        let loaded = &self.kernel.operands[operand];
        let dtype = loaded.dtype;
        let mut row = self.row_address(operand, "row");
        if let Some((index, stride)) = gather {
            row += &format!(" + (u64){} * {stride}ull", self.read(index));
        }
        let from = format!("{row} + {}", position(&loaded.access.cols, column(level)));
        if level != Level::Packed {
            return format!("load_one<{dtype:?}>({from}, {})", is_real(level));
        }
        match access_bytes(loaded, self.lanes, gather.map_or(0, |(_, stride)| stride)) {
            Some(bytes) => format!("load<{dtype:?}, {bytes}>({from}, at)"),
            None => {
                format!("load_lanes<{dtype:?}>({row}, at, {})", position_function(&loaded.access))
            }
        }
    }

    /// Tests a counter against a value that the lanes share with one wide subtraction per vector,
    /// instead of a wide comparison per lane. A one-hot row is such a test.
    fn compare_lane(&self, op: BinaryOp, counter: Value, other: Value) -> Option<String> {
        let (Class::I32 | Class::I64, Instr::Index { offset, access }) = &self.kernel.body[counter]
        else {
            return None;
        };
        let applies = matches!(op, BinaryOp::Eq | BinaryOp::Ne)
            && lane_stride(access, self.lanes) == Some(1)
            && self.levels[other] <= Level::Vector;
        if !applies {
            return None;
        }
        let lane =
            format!("lane_of({}, {})", self.read(other), index(*offset, access, Level::Vector));
        Some(scalar::binary(op, &lane, "l", false))
    }
}

/// The column at which a value of `level` is computed.
fn column(level: Level) -> &'static str {
    if level == Level::Lane { "(at.col + l)" } else { "at.col" }
}

/// Whether the place at which a value of `level` is computed lies in the grid.
fn is_real(level: Level) -> &'static str {
    match level {
        Level::Row => "active",
        Level::Vector | Level::Packed => "at.some",
        Level::Lane => "at.has(l)",
    }
}

fn index(offset: usize, access: &Access, level: Level) -> String {
    let largest = offset + reach(&access.rows) + reach(&access.cols);
    let suffix = if u32::try_from(largest).is_ok() { "u" } else { "ull" };
    let (row, col) = (position(&access.rows, "row"), position(&access.cols, column(level)));
    format!("({offset}{suffix} + {row} + {col})")
}

fn position_function(access: &Access) -> String {
    format!("[](Col col) {{ return {}; }}", position(&access.cols, "col"))
}
