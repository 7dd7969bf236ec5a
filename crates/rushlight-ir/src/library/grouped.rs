//! Products of rows that are sorted into groups, each of which has a matrix of its own.
//!
//! The sizes of the groups are values on the device, so one plan serves them all. `Ends` is `i32`
//! `[groups]`, and says where each group's rows end. It never falls, and its last entry is `rows`.

use std::fmt;

use super::{Form, FourBits, LibraryOp, Operand, Role, product};
use crate::DType;

/// `output [rows, outputs]`: each row of `input [rows, inputs]` times its group's matrix, summed in f32.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct GroupedProduct {
    pub rows: usize,
    pub groups: usize,
    pub inputs: usize,
    pub outputs: usize,
    pub dtype: DType,
    /// Whether the weight is `[groups, inputs, outputs]`, and not `[groups, outputs, inputs]`.
    pub is_turned: bool,
    /// If the weight is in four bits. Its blocks have 32 or 64 values, and fill its last dimension.
    pub four_bits: Option<FourBits>,
    /// The width of a further input, or 0. Its product with a dense weight that lies the same way
    /// continues the sum, as an adapter's does.
    pub further_inputs: usize,
}

impl GroupedProduct {
    /// The shape of the weight for so many `inputs`.
    pub fn weight_shape(&self, inputs: usize) -> [usize; 3] {
        let GroupedProduct { groups, outputs, .. } = *self;
        if self.is_turned { [groups, inputs, outputs] } else { [groups, outputs, inputs] }
    }

    /// The values in the first weight.
    pub fn weights(&self) -> usize {
        self.groups * self.inputs * self.outputs
    }
}

fn ends(groups: usize) -> Operand {
    Operand::read(Role::Ends, &[groups], DType::I32, Form::Dense)
}

impl LibraryOp for GroupedProduct {
    fn operands(&self) -> Vec<Operand> {
        let GroupedProduct { rows, groups, inputs, outputs, dtype, further_inputs, .. } = *self;
        let floats = |role, shape: &[usize]| Operand::read(role, shape, dtype, Form::Aligned);
        let mut operands = vec![ends(groups), floats(Role::Input, &[rows, inputs])];
        match self.four_bits {
            Some(four_bits) => operands.extend(four_bits.operands(self.weights())),
            None => operands.push(floats(Role::Weight, &self.weight_shape(inputs))),
        }
        if further_inputs > 0 {
            operands.push(floats(Role::FurtherInput, &[rows, further_inputs]));
            operands.push(floats(Role::FurtherWeight, &self.weight_shape(further_inputs)));
        }
        operands.push(floats(Role::Output, &[rows, outputs]).written());
        operands
    }

    fn flops(&self) -> u64 {
        product(&[2, self.rows, self.inputs + self.further_inputs, self.outputs])
    }
}

impl fmt::Display for GroupedProduct {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let GroupedProduct { rows, groups, inputs, outputs, dtype, further_inputs, .. } = self;
        let turn = if self.is_turned { "" } else { "ᵀ" };
        write!(
            f,
            "grouped product {dtype} {rows}x{inputs} * {groups} of {inputs}x{outputs}{turn}"
        )?;
        if self.four_bits.is_some() {
            f.write_str(" in four bits")?;
        }
        if *further_inputs > 0 { write!(f, " + {further_inputs} terms") } else { Ok(()) }
    }
}

/// `output [groups, height, width]`: for each group, the sum in f32 of the outer products of its rows
/// of `input [rows, height]` and of `further input [rows, width]`. A group without rows gets zeros.
///
/// It is the gradient of a [`GroupedProduct`]'s weight.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct GroupedOuter {
    pub rows: usize,
    pub groups: usize,
    pub height: usize,
    pub width: usize,
    pub dtype: DType,
}

impl LibraryOp for GroupedOuter {
    fn operands(&self) -> Vec<Operand> {
        let GroupedOuter { rows, groups, height, width, dtype } = *self;
        let floats = |role, shape: &[usize]| Operand::read(role, shape, dtype, Form::Aligned);
        vec![
            ends(groups),
            floats(Role::Input, &[rows, height]),
            floats(Role::FurtherInput, &[rows, width]),
            floats(Role::Output, &[groups, height, width]).written(),
        ]
    }

    fn flops(&self) -> u64 {
        product(&[2, self.rows, self.height, self.width])
    }
}

impl fmt::Display for GroupedOuter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let GroupedOuter { rows, groups, height, width, dtype } = self;
        write!(f, "grouped outer products {dtype} {groups} of {height}x{width} over {rows} rows")
    }
}
