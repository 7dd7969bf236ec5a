//! The running result of a reduction over several tiles.

use rushlight_ir::DType;
use rushlight_ir::ops::ReduceOp;

use super::code::{Code, Reg};
use super::machine::Machine;
use crate::reduce::{larger, smaller};

/// Floats are wide here, so that the error of a sum does not grow with the length of its row.
#[derive(Clone, Copy)]
pub enum Total {
    Float(f64),
    Int(i64),
}

impl Total {
    pub fn read(code: &Code, machine: &Machine<'_>, register: Reg) -> Total {
        match code.registers[register].dtype {
            DType::F32 => Total::Float(machine.get::<f32>(register).into()),
            DType::I32 => Total::Int(machine.get::<i32>(register).into()),
            _ => Total::Int(machine.get(register)),
        }
    }

    pub fn write(self, code: &Code, machine: &mut Machine<'_>, register: Reg) {
        match (self, code.registers[register].dtype) {
            (Total::Float(total), _) => machine.put(register, total as f32),
            (Total::Int(total), DType::I32) => machine.put(register, total as i32),
            (Total::Int(total), _) => machine.put(register, total),
        }
    }

    pub fn combine(self, op: ReduceOp, other: Total) -> Total {
        fn pick<T: PartialOrd>(op: ReduceOp, a: T, b: T, sum: T) -> T {
            match op {
                ReduceOp::Sum => sum,
                ReduceOp::Max => larger(a, b),
                ReduceOp::Min => smaller(a, b),
            }
        }
        match (self, other) {
            (Total::Float(a), Total::Float(b)) => Total::Float(pick(op, a, b, a + b)),
            (Total::Int(a), Total::Int(b)) => Total::Int(pick(op, a, b, a.wrapping_add(b))),
            _ => unreachable!("the parts of a reduction have one class"),
        }
    }
}

/// Combines each reduction's total so far, if there is one, with its next part.
pub fn extend(
    totals: &mut Vec<Total>,
    reductions: &[(ReduceOp, Reg)],
    parts: impl Iterator<Item = Total>,
) {
    if totals.is_empty() {
        totals.extend(parts);
        return;
    }
    for ((total, &(op, _)), part) in totals.iter_mut().zip(reductions).zip(parts) {
        *total = total.combine(op, part);
    }
}
