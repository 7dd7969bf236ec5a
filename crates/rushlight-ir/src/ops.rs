//! The scalar functions that graphs and kernels share.

/// A function of one value. The result has the argument's class.
///
/// `Neg` and `Abs` take floats and integers (which wrap), `Not` takes booleans and the rest take
/// floats. All follow IEEE 754 at zeros, infinities and NaN.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum UnaryOp {
    Neg,
    Abs,
    Not,
    Exp,
    Log,
    Sqrt,
    Tanh,
    Erf,
    Sin,
    Cos,
    Floor,
}

/// A function of two values of one class.
///
/// `Div` and `Pow` (C's `powf`) take floats, `And` and `Or` take booleans, `Eq` and `Ne` take any
/// class and the rest take floats and integers (which wrap). `Max` and `Min` give NaN if either
/// argument is NaN.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum BinaryOp {
    Add,
    Sub,
    Mul,
    Div,
    Pow,
    Max,
    Min,
    Eq,
    Ne,
    Lt,
    Le,
    And,
    Or,
}

impl BinaryOp {
    /// Whether the result is a boolean, whatever the arguments are.
    pub const fn compares(self) -> bool {
        matches!(self, BinaryOp::Eq | BinaryOp::Ne | BinaryOp::Lt | BinaryOp::Le)
    }
}

/// A reduction of floats or integers, in their class. `Max` and `Min` give NaN if any value is NaN.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum ReduceOp {
    Sum,
    Max,
    Min,
}
