//! Fused kernels that between them use every template and instruction.

use std::sync::Arc;

use rushlight_ir::kernel::{Access, Instr, Kernel, Operand, Store, StoreKind, Value};
use rushlight_ir::layout::{Axes, Axis};
use rushlight_ir::ops::{BinaryOp, ReduceOp, UnaryOp};
use rushlight_ir::plan::{Action, Place};
use rushlight_ir::{Class, DType, Literal};

/// A kernel in the making. Operands are numbered in the order of their loads and stores.
pub(super) struct Sketch(Kernel);

impl Sketch {
    pub fn new(rows: usize, cols: usize) -> Sketch {
        let (operands, body, stores) = Default::default();
        Sketch(Kernel { rows, cols, rows_per_block: None, operands, body, stores })
    }

    pub fn push(&mut self, class: Class, instr: Instr) -> Value {
        self.0.body.push((class, instr));
        self.0.body.len() - 1
    }

    fn access(&self, rows: usize, [down, across]: [usize; 2]) -> Access {
        let axes = |size, stride| {
            Axes::from_iter((size > 1 && stride > 0).then_some(Axis { size, stride }))
        };
        Access { rows: axes(rows, down), cols: axes(self.0.cols, across) }
    }

    fn operand(&mut self, dtype: DType, access: Access) -> usize {
        self.0.operands.push(Operand { dtype, access, alignment: 16 });
        self.0.operands.len() - 1
    }

    /// Loads an operand with these strides by row and column.
    pub fn load(&mut self, dtype: DType, strides: [usize; 2]) -> Value {
        let operand = self.operand(dtype, self.access(self.0.rows, strides));
        self.push(dtype.class(), Instr::Load(operand))
    }

    pub fn unary(&mut self, op: UnaryOp, x: Value) -> Value {
        self.push(self.0.body[x].0, Instr::Unary(op, x))
    }

    pub fn binary(&mut self, op: BinaryOp, a: Value, b: Value) -> Value {
        let class = if op.compares() { Class::Bool } else { self.0.body[a].0 };
        self.push(class, Instr::Binary(op, a, b))
    }

    pub fn reduce(&mut self, op: ReduceOp, x: Value) -> Value {
        self.push(self.0.body[x].0, Instr::Reduce(op, x))
    }

    pub fn random(&mut self) -> Value {
        let key = self.load(DType::I64, [0, 0]);
        let access = self.access(self.0.rows, [self.0.cols, 1]);
        let index = self.push(Class::I64, Instr::Index { offset: 0, access });
        self.push(Class::F32, Instr::Random { key, index })
    }

    pub fn store(&mut self, kind: StoreKind, dtype: DType, strides: [usize; 2], value: Value) {
        let block = self.0.rows_per_block.filter(|_| kind == StoreKind::ColumnSum).unwrap_or(1);
        let operand = self.operand(dtype, self.access(self.0.rows.div_ceil(block), strides));
        self.0.stores.push(Store { kind, operand, value });
    }

    pub fn at(self, places: &[Place]) -> Action {
        Action::Kernel { kernel: Arc::new(self.0), places: places.to_vec() }
    }
}

/// `(x, factor, result)`: the result is `x` times the f32 scalar.
pub(super) fn scale(count: usize, dtype: DType) -> Sketch {
    let mut kernel = Sketch::new(1, count);
    let (x, factor) = (kernel.load(dtype, [0, 1]), kernel.load(DType::F32, [0, 0]));
    let product = kernel.binary(BinaryOp::Mul, x, factor);
    kernel.store(StoreKind::Element, dtype, [0, 1], product);
    kernel
}

/// `(x, softmax, f32 row maxima)`, with rows that lie `pitch` apart.
pub(super) fn softmax(rows: usize, cols: usize, pitch: usize, dtype: DType) -> Sketch {
    let mut kernel = Sketch::new(rows, cols);
    let x = kernel.load(dtype, [pitch, 1]);
    let largest = kernel.reduce(ReduceOp::Max, x);
    let shifted = kernel.binary(BinaryOp::Sub, x, largest);
    let exponential = kernel.unary(UnaryOp::Exp, shifted);
    let sum = kernel.reduce(ReduceOp::Sum, exponential);
    let share = kernel.binary(BinaryOp::Div, exponential, sum);
    kernel.store(StoreKind::Element, dtype, [pitch, 1], share);
    kernel.store(StoreKind::Row, DType::F32, [1, 0], largest);
    kernel
}

/// `(x, f32 sums of each block of rows)`. If `weighted`, a row is first multiplied by its sum.
pub(super) fn column_sums([rows, cols, block]: [usize; 3], weighted: bool, dtype: DType) -> Sketch {
    let mut kernel = Sketch::new(rows, cols);
    kernel.0.rows_per_block = Some(block);
    let mut x = kernel.load(dtype, [cols, 1]);
    if weighted {
        let sum = kernel.reduce(ReduceOp::Sum, x);
        x = kernel.binary(BinaryOp::Mul, x, sum);
    }
    kernel.store(StoreKind::ColumnSum, DType::F32, [cols, 1], x);
    kernel
}

/// `(i64 indices, table, result)`: the table's elements at the indices, which are checked.
pub(super) fn look_up(count: usize, limit: usize) -> Sketch {
    let mut kernel = Sketch::new(1, count);
    let index = kernel.load(DType::I64, [0, 1]);
    let index = kernel.push(Class::I64, Instr::CheckIndex { index, limit });
    let operand = kernel.operand(DType::F32, kernel.access(1, [0, 0]));
    let found = kernel.push(Class::F32, Instr::Gather { operand, index, stride: 1, limit });
    kernel.store(StoreKind::Element, DType::F32, [0, 1], found);
    kernel
}

/// `(i64 key, result)`.
pub(super) fn uniform(count: usize) -> Sketch {
    let mut kernel = Sketch::new(1, count);
    let value = kernel.random();
    kernel.store(StoreKind::Element, DType::F32, [0, 1], value);
    kernel
}

/// Every operation that values of `dtype` have, and their conversion to every type.
pub(super) fn every_operation(dtype: DType) -> Sketch {
    use {BinaryOp::*, DType::*, UnaryOp::*};
    let (class, mut kernel) = (dtype.class(), Sketch::new(3, 64));
    let (unary, binary): (&[_], &[_]) = match class {
        Class::F32 => (
            &[Neg, Abs, Exp, Log, Sqrt, Tanh, Erf, Sin, Cos, Floor],
            &[Add, Sub, Mul, Div, Pow, Max, Min, Eq, Ne, Lt, Le],
        ),
        Class::I32 | Class::I64 => (&[Neg, Abs], &[Add, Sub, Mul, Max, Min, Eq, Ne, Lt, Le]),
        Class::Bool => (&[Not], &[And, Or, Eq, Ne]),
    };
    let (x, transposed) = (kernel.load(dtype, [64, 1]), kernel.load(dtype, [1, 3]));
    let one = kernel.push(class, Instr::Const(Literal::of(1.0, dtype)));
    let mut value = x;
    for &op in binary {
        let result = kernel.binary(op, value, transposed);
        value = match op.compares() {
            true => kernel.push(class, Instr::Select(result, value, one)),
            false => result,
        };
    }
    value = unary.iter().fold(value, |value, &op| kernel.unary(op, value));
    let reductions = [ReduceOp::Sum, ReduceOp::Max, ReduceOp::Min];
    for op in reductions.into_iter().filter(|_| class != Class::Bool) {
        let reduced = kernel.reduce(op, x);
        value = kernel.binary(Add, value, reduced);
    }
    kernel.store(StoreKind::Element, dtype, [64, 1], value);
    for to in [F32, BF16, F16, I64, I32, U32, U8, Bool] {
        let converted = kernel.push(to.class(), Instr::Convert(x, to));
        kernel.store(StoreKind::Element, to, [64, 1], converted);
    }
    kernel
}
