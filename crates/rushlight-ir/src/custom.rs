//! A kernel that a user wrote.

use std::fmt;

use crate::DType;
use crate::layout::Shape;
use crate::library::{Form, LibraryOp, Operand, Role};

/// A kernel in the language of the device that it was recorded for, with all that a launch needs.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct CustomKernel {
    /// An identifier.
    pub name: String,
    /// The user's source, which defines `run`.
    pub code: String,
    /// What it reads.
    pub inputs: Vec<Array>,
    /// What it fills.
    pub outputs: Vec<Array>,
    /// The number of groups of threads in each dimension. None is 0.
    pub groups: [usize; 3],
    /// The threads of one group, likewise.
    pub threads: [usize; 3],
}

/// A dense, row-major operand that is not empty.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Array {
    pub name: String,
    pub shape: Shape,
    pub dtype: DType,
}

impl Array {
    /// The number of elements.
    pub fn numel(&self) -> usize {
        self.shape.iter().product()
    }
}

impl CustomKernel {
    /// The inputs, then the outputs.
    pub fn arrays(&self) -> impl Iterator<Item = &Array> {
        self.inputs.iter().chain(&self.outputs)
    }

    /// The constants that the source can use.
    pub fn constants(&self) -> Vec<(String, usize)> {
        let mut constants = Vec::new();
        for array @ Array { name, shape, .. } in self.arrays() {
            constants.push((format!("{name}_len"), array.numel()));
            let sizes = shape.iter().enumerate();
            constants.extend(sizes.map(|(dim, &size)| (format!("{name}_size{dim}"), size)));
        }
        constants
    }
}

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
