//! Sorting, and adding or putting rows by their indices.

use std::fmt;

use super::{Form, LibraryOp, Operand, Role, Use, product};
use crate::DType;

/// The first `kept` positions of each row in the order of [`crate::graph::Op::ArgSort`].
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Sort {
    pub rows: usize,
    pub cols: usize,
    pub kept: usize,
    pub descending: bool,
    /// `f32` or `i64`.
    pub dtype: DType,
}

impl LibraryOp for Sort {
    fn operands(&self) -> Vec<Operand> {
        vec![
            Operand::read(Role::Keys, &[self.rows, self.cols], self.dtype, Form::Dense),
            Operand::read(Role::Indices, &[self.rows, self.kept], DType::I64, Form::Dense)
                .written(),
        ]
    }
}

impl fmt::Display for Sort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "sort {} {}x{}, keeping {}", self.dtype, self.rows, self.cols, self.kept)
    }
}

/// `target[indices[i]] += values[i]` for each `i`, in place, with the same bits on every run. The
/// indices are all in range.
#[derive(Clone, Copy, Debug)]
pub struct IndexAdd {
    /// The rows of the target.
    pub rows: usize,
    /// The elements in a row.
    pub width: usize,
    /// The number of indices.
    pub count: usize,
}

impl LibraryOp for IndexAdd {
    fn operands(&self) -> Vec<Operand> {
        let target = Operand::read(Role::Target, &[self.rows, self.width], DType::F32, Form::Dense);
        vec![
            Operand { usage: Use::Updated, ..target },
            Operand::read(Role::Indices, &[self.count], DType::I64, Form::Dense),
            Operand::read(Role::Values, &[self.count, self.width], DType::F32, Form::Dense),
        ]
    }

    /// Of the target, only the rows that are named are touched.
    fn bytes(&self) -> u64 {
        product(&[3, self.count, self.width, size_of::<f32>()])
    }
}

impl fmt::Display for IndexAdd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "index-add {} rows to {}x{}", self.count, self.rows, self.width)
    }
}

/// `target[indices[i]] = values[i]` for each `i`, in place. A negative index puts nothing, and nor
/// does one past the end, which is an index fault. Equal indices must come with equal values.
#[derive(Clone, Copy, Debug)]
pub struct PutRows {
    /// The rows of the target.
    pub rows: usize,
    /// The elements in a row.
    pub width: usize,
    /// The number of indices.
    pub count: usize,
    /// The type of the target and the values.
    pub dtype: DType,
}

impl LibraryOp for PutRows {
    fn operands(&self) -> Vec<Operand> {
        let target = Operand::read(Role::Target, &[self.rows, self.width], self.dtype, Form::Dense);
        vec![
            Operand { usage: Use::Updated, ..target },
            Operand::read(Role::Indices, &[self.count], DType::I32, Form::Dense),
            Operand::read(Role::Values, &[self.count, self.width], self.dtype, Form::Dense),
        ]
    }

    fn bytes(&self) -> u64 {
        product(&[2, self.count, self.width, self.dtype.size()])
    }
}

impl fmt::Display for PutRows {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "put {} rows into {} {}x{}", self.count, self.dtype, self.rows, self.width)
    }
}
