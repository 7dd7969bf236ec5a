//! C expressions for operations on single values. The functions that they call are in `scalar.cuh`.

use rushlight_ir::ops::{BinaryOp, ReduceOp, UnaryOp};
use rushlight_ir::{Class, DType, Literal};

pub(super) fn class_type(class: Class) -> &'static str {
    match class {
        Class::F32 => "float",
        Class::I32 => "i32",
        Class::I64 => "i64",
        Class::Bool => "bool",
    }
}

pub(super) fn literal(value: Literal, class: Class) -> String {
    match value {
        Literal::Float(bits) => format!("__uint_as_float({bits:#x}u) /* {value} */"),
        Literal::Int(bits) => format!("({}){bits:#x}ull", class_type(class)),
    }
}

/// The value that a reduction starts from.
pub(super) fn identity(op: ReduceOp, class: Class) -> String {
    let value = match (op, class) {
        (ReduceOp::Sum, Class::F32) => Literal::float(0.0),
        (ReduceOp::Max, Class::F32) => Literal::float(f32::NEG_INFINITY),
        (ReduceOp::Min, Class::F32) => Literal::float(f32::INFINITY),
        (ReduceOp::Sum, _) => Literal::Int(0),
        (ReduceOp::Max, Class::I64) => Literal::Int(i64::MIN),
        (ReduceOp::Min, Class::I64) => Literal::Int(i64::MAX),
        (ReduceOp::Max, _) => Literal::Int(i32::MIN.into()),
        (ReduceOp::Min, _) => Literal::Int(i32::MAX.into()),
    };
    literal(value, class)
}

pub(super) fn unary(op: UnaryOp, x: &str, quick: bool) -> String {
    let function = match op {
        UnaryOp::Neg => "negate",
        UnaryOp::Abs => "magnitude",
        UnaryOp::Not => "!",
        UnaryOp::Exp if quick => "quick_exp",
        UnaryOp::Exp => "expf",
        UnaryOp::Log => "logf",
        UnaryOp::Sqrt => "sqrtf",
        UnaryOp::Tanh if quick => "quick_tanh",
        UnaryOp::Tanh => "tanhf",
        UnaryOp::Erf => "erff",
        UnaryOp::Sin => "sinf",
        UnaryOp::Cos => "cosf",
        UnaryOp::Floor => "floorf",
    };
    format!("{function}({x})")
}

pub(super) fn binary(op: BinaryOp, a: &str, b: &str, quick: bool) -> String {
    let call = |function: &str| format!("{function}({a}, {b})");
    let infix = |operator: &str| format!("{a} {operator} {b}");
    match op {
        BinaryOp::Add => call("add"),
        BinaryOp::Sub => call("subtract"),
        BinaryOp::Mul if quick => infix("*"),
        BinaryOp::Mul => call("multiply"),
        BinaryOp::Div if quick => call("quick_divide"),
        BinaryOp::Div => infix("/"),
        BinaryOp::Pow => call("powf"),
        BinaryOp::Max => call("maximum"),
        BinaryOp::Min => call("minimum"),
        BinaryOp::Eq => infix("=="),
        BinaryOp::Ne => infix("!="),
        BinaryOp::Lt => infix("<"),
        BinaryOp::Le => infix("<="),
        BinaryOp::And => infix("&"),
        BinaryOp::Or => infix("|"),
    }
}

pub(super) fn convert(x: &str, from: Class, to: DType) -> String {
    let held = class_type(to.class());
    let value = match (from, to.class()) {
        (Class::F32, Class::I32 | Class::I64) => format!("truncate_to_{held}({x})"),
        _ => format!("({held}){x}"),
    };
    if to.is_narrow() { format!("round_to<{to:?}>({value})") } else { value }
}
