//! A kernel that a user wrote.

use crate::DType;
use crate::layout::Shape;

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
