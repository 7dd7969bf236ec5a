//! Finds the values whose uses cannot tell a quick approximation from the exact function.

use rushlight_ir::kernel::{Instr, Kernel, StoreKind, Value};
use rushlight_ir::ops::{BinaryOp, ReduceOp, UnaryOp};
use rushlight_ir::{Class, DType, Literal};

/// What the uses of a value need of it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Need {
    /// It is rounded to bf16 before anything keeps it.
    Coarse,
    /// Its f32 digits count.
    Single,
    /// A comparison or another step function reads it, so it must have the same bits wherever it
    /// is computed.
    Reproducible,
}

/// For each value, whether it may be computed by a quick form with an error of a few 1e-5 at most.
///
/// Only values that vary by column are worth it.
pub(super) fn approximable(kernel: &Kernel) -> Vec<bool> {
    let mut needs = vec![Need::Coarse; kernel.body.len()];
    for store in &kernel.stores {
        // A largest magnitude and codes are those of the values in bf16.
        let follows_bf16 = matches!(store.kind, StoreKind::Largest | StoreKind::Codes(_));
        if kernel.operands[store.operand].dtype != DType::BF16 && !follows_bf16 {
            needs[store.value] = Need::Single;
        }
    }
    for (value, (class, instr)) in kernel.body.iter().enumerate().rev() {
        let passed_on = match *instr {
            _ if *class != Class::F32 => Need::Reproducible,
            Instr::Unary(UnaryOp::Floor, _) | Instr::Reduce(ReduceOp::Max | ReduceOp::Min, _) => {
                Need::Reproducible
            }
            _ if needs[value] == Need::Reproducible => Need::Reproducible,
            Instr::Convert(_, DType::BF16) => Need::Coarse,
            Instr::Reduce(ReduceOp::Sum, term) if is_softmax_term(kernel, term) => Need::Coarse,
            // A norm's sum is the same whether or not its result is also kept for the backward pass.
            Instr::Reduce(ReduceOp::Sum, _) => Need::Single,
            _ => needs[value],
        };
        for arg in instr.args() {
            needs[arg] = needs[arg].max(passed_on);
        }
    }
    let varies = kernel.varies_by_column();
    needs.iter().zip(varies).map(|(&need, varies)| varies && need == Need::Coarse).collect()
}

/// Whether `value` is `exp(x - max(x))`. The quick `exp` errs in proportion to its argument, so
/// the terms that carry such a sum are good to f32 rounding.
fn is_softmax_term(kernel: &Kernel, value: Value) -> bool {
    let instr = |value: Value| &kernel.body[value].1;
    let Instr::Unary(UnaryOp::Exp, shifted) = *instr(value) else { return false };
    let Instr::Binary(BinaryOp::Sub, x, shift) = *instr(shifted) else { return false };
    *instr(shift) == Instr::Reduce(ReduceOp::Max, x)
}

/// Whether `above / below` is `1 / (exp(x) + 1)`. A bare reciprocal then errs only below 2⁻¹²⁶.
pub(super) fn is_sigmoid(kernel: &Kernel, above: Value, below: Value) -> bool {
    let instr = |value: Value| &kernel.body[value].1;
    let Instr::Binary(BinaryOp::Add, power, one) = *instr(below) else { return false };
    [above, one].iter().all(|&value| *instr(value) == Instr::Const(Literal::float(1.0)))
        && matches!(instr(power), Instr::Unary(UnaryOp::Exp, _))
}
