//! What a kernel means, one value at a time and in f64.

use rushlight_ir::kernel::{Access, Instr, Kernel, StoreKind};
use rushlight_ir::layout::position;
use rushlight_ir::ops::{BinaryOp, ReduceOp, UnaryOp};
use rushlight_ir::plan::Place;
use rushlight_ir::random::uniform;
use rushlight_ir::{Class, DType, Literal};

use super::{Arena, Expected, decode, encode};

pub fn evaluate(kernel: &Kernel, places: &[Place], arena: &Arena) -> Expected {
    let Kernel { rows, cols, .. } = *kernel;
    let at = |access: &Access, row, col| position(&access.rows, row) + position(&access.cols, col);
    let load = |operand: usize, element: usize, further: usize| {
        let index = at(&kernel.operands[operand].access, element / cols, element % cols) + further;
        arena.get(places[operand], kernel.operands[operand].dtype, index)
    };
    let mut values: Vec<Vec<f64>> = Vec::new();
    for (_, instr) in &kernel.body {
        let totals: Vec<f64> = match *instr {
            Instr::Reduce(op, a) => values[a].chunks(cols).map(|row| reduce(op, row)).collect(),
            _ => Vec::new(),
        };
        let value = |i: usize| match *instr {
            Instr::Const(Literal::Float(bits)) => f32::from_bits(bits).into(),
            Instr::Const(Literal::Int(value)) => value as f64,
            Instr::Index { offset, ref access } => (offset + at(access, i / cols, i % cols)) as f64,
            Instr::Load(operand) => load(operand, i, 0),
            Instr::Gather { operand, index, stride, .. } => {
                load(operand, i, values[index][i] as usize * stride)
            }
            Instr::CheckIndex { index, .. } => values[index][i],
            Instr::Unary(op, a) => unary(op, values[a][i]),
            Instr::Binary(op, a, b) => binary(op, values[a][i], values[b][i]),
            Instr::Select(condition, a, b) => {
                values[if values[condition][i] == 0.0 { b } else { a }][i]
            }
            Instr::Convert(a, dtype)
                if kernel.body[a].0 == Class::I64 && dtype.class() == Class::I32 =>
            {
                round(dtype, (values[a][i] as i64 as i32).into())
            }
            Instr::Convert(a, dtype) => round(dtype, values[a][i]),
            Instr::Random { key, index } => {
                uniform(values[key][i] as i64 as u64, values[index][i] as u64).into()
            }
            Instr::Reduce(..) => totals[i / cols],
        };
        values.push((0..rows * cols).map(value).collect());
    }

    let mut expected = Expected::default();
    for store in &kernel.stores {
        let (operand, values) = (&kernel.operands[store.operand], &values[store.value]);
        let (height, width) = match store.kind {
            StoreKind::Element => (1, cols),
            StoreKind::Row => (1, 1),
            StoreKind::Largest | StoreKind::Codes(_) => {
                unreachable!("the CPU takes no 8-bit factors")
            }
            StoreKind::ColumnSum => (kernel.rows_per_block.unwrap(), cols),
        };
        for (block, values) in values.chunks(height * cols).enumerate() {
            for col in 0..width {
                let sum = values[col..].iter().step_by(cols).sum();
                let value = if operand.dtype.is_float() { sum } else { round(operand.dtype, sum) };
                let index = at(&operand.access, block, col);
                expected.set(places[store.operand], operand.dtype, index, value);
            }
        }
    }
    expected
}

fn round(dtype: DType, value: f64) -> f64 {
    decode(dtype, &encode(dtype, value))
}

fn reduce(op: ReduceOp, row: &[f64]) -> f64 {
    let op = match op {
        ReduceOp::Sum => BinaryOp::Add,
        ReduceOp::Max => BinaryOp::Max,
        ReduceOp::Min => BinaryOp::Min,
    };
    row[1..].iter().fold(row[0], |a, &b| binary(op, a, b))
}

pub fn unary(op: UnaryOp, x: f64) -> f64 {
    match op {
        UnaryOp::Neg => -x,
        UnaryOp::Abs => x.abs(),
        UnaryOp::Not => 1.0 - x,
        UnaryOp::Exp => x.exp(),
        UnaryOp::Log => x.ln(),
        UnaryOp::Sqrt => x.sqrt(),
        UnaryOp::Tanh => x.tanh(),
        UnaryOp::Erf => libm::erf(x),
        UnaryOp::Sin => x.sin(),
        UnaryOp::Cos => x.cos(),
        UnaryOp::Floor => x.floor(),
    }
}

fn binary(op: BinaryOp, a: f64, b: f64) -> f64 {
    match op {
        BinaryOp::Max | BinaryOp::Min if a.is_nan() || b.is_nan() => f64::NAN,
        BinaryOp::Add => a + b,
        BinaryOp::Sub => a - b,
        BinaryOp::Mul => a * b,
        BinaryOp::Div => a / b,
        BinaryOp::Pow => a.powf(b),
        BinaryOp::Max | BinaryOp::Or => a.max(b),
        BinaryOp::Min | BinaryOp::And => a.min(b),
        BinaryOp::Eq => (a == b).into(),
        BinaryOp::Ne => (a != b).into(),
        BinaryOp::Lt => (a < b).into(),
        BinaryOp::Le => (a <= b).into(),
    }
}
