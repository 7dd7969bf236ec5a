//! A user's kernel, whose operands are its arrays.

use std::fmt;

use super::{Form, LibraryOp, Operand, Role};
use crate::custom::{Array, CustomKernel};

impl LibraryOp for CustomKernel {
    fn operands(&self) -> Vec<Operand> {
        let operand = |(number, array): (usize, &Array)| {
            let own = Operand::read(Role::Array(number), &array.shape, array.dtype, Form::Aligned);
            if number < self.inputs.len() { own } else { own.written() }
        };
        self.arrays().enumerate().map(operand).collect()
    }

    fn has_parts(&self) -> bool {
        true
    }
}

impl fmt::Display for CustomKernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "custom {}", self.name)
    }
}
