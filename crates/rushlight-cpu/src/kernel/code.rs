//! The interpreter's form of a kernel: operations on registers that each hold a tile of values.

use rushlight_ir::ops::{BinaryOp, ReduceOp, UnaryOp};
use rushlight_ir::{DType, Literal};

use super::grid::Grid;
use super::walk::Walk;
use crate::workers::Job;

/// A position in [`Code::registers`].
pub type Reg = usize;

/// How often a value changes, and so how often it is computed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    Kernel,
    Row,
    Element,
}

#[derive(Clone, Copy)]
pub struct Register {
    pub level: Level,
    pub dtype: DType,
    /// Bytes from the start of the scratch.
    pub offset: usize,
}

/// A way to compute a register. Arguments have its level, or where noted may be a single value.
pub enum Formula {
    Const(Literal),
    Index {
        offset: usize,
        walk: Walk,
    },
    /// The stored elements of an operand. With `borrow`, consecutive ones are used where they lie.
    Fetch {
        operand: usize,
        walk: Walk,
        borrow: bool,
    },
    /// The index is an `i64`, and may be a single value.
    Gather {
        operand: usize,
        walk: Walk,
        index: Reg,
        stride: usize,
    },
    /// The index is an `i64`.
    Check {
        index: Reg,
        limit: usize,
    },
    Unary(UnaryOp, Reg),
    /// One argument may be a single value.
    Binary(BinaryOp, Reg, Reg),
    /// Either choice may be a single value.
    Select(Reg, Reg, Reg),
    Cast(Reg),
    /// One argument may be a single value.
    Random {
        key: Reg,
        index: Reg,
    },
    /// Repeats each value of a lower level.
    Spread(Reg),
    /// Reduces each row of a tile of elements.
    Reduce(ReduceOp, Reg),
}

pub enum Op {
    Set(Reg, Formula),
    Store {
        operand: usize,
        walk: Walk,
        value: Reg,
    },
    /// Adds a tile to the sums of this position of [`Code::column_sums`].
    Accumulate {
        sum: usize,
        value: Reg,
    },
}

impl Op {
    pub fn args(&self) -> Vec<Reg> {
        match *self {
            Op::Store { value, .. } | Op::Accumulate { value, .. } => vec![value],
            Op::Set(_, ref formula) => match *formula {
                Formula::Const(_) | Formula::Index { .. } | Formula::Fetch { .. } => vec![],
                Formula::Gather { index: a, .. }
                | Formula::Check { index: a, .. }
                | Formula::Unary(_, a)
                | Formula::Cast(a)
                | Formula::Spread(a)
                | Formula::Reduce(_, a) => vec![a],
                Formula::Binary(_, a, b) | Formula::Random { key: a, index: b } => vec![a, b],
                Formula::Select(a, b, c) => vec![a, b, c],
            },
        }
    }
}

/// One pass over the columns.
#[derive(Default)]
pub struct Pass {
    /// Run first, once for the tile's rows.
    pub row_ops: Vec<Op>,
    /// Run for each tile of the rows.
    pub element_ops: Vec<Op>,
    /// The registers that the element ops reduce into.
    pub reductions: Vec<(ReduceOp, Reg)>,
}

/// Where column sums go. Blocks of rows take the place of rows in the walk.
pub struct ColumnSum {
    pub operand: usize,
    pub walk: Walk,
    pub dtype: DType,
}

/// A kernel, ready to interpret.
pub struct Code {
    pub grid: Grid,
    pub registers: Vec<Register>,
    /// The scratch that the registers take.
    pub register_bytes: usize,
    /// Run once for each task.
    pub kernel_ops: Vec<Op>,
    pub passes: Vec<Pass>,
    /// Run once for each row, after its passes.
    pub final_ops: Vec<Op>,
    pub column_sums: Vec<ColumnSum>,
}

impl Code {
    pub fn job(&self) -> Job {
        const VALUES_PER_CYCLE: usize = 4;
        let count = |ops: fn(&Pass) -> usize| self.passes.iter().map(ops).sum::<usize>();
        let per_row = count(|pass| pass.element_ops.len()).saturating_mul(self.grid.cols)
            + count(|pass| pass.row_ops.len())
            + self.final_ops.len();
        let cycles = per_row.saturating_mul(self.grid.rows) / VALUES_PER_CYCLE;
        Job { tasks: self.grid.blocks() * self.grid.segments(), cycles }
    }
}
