//! Weights in four bits, and the product of a few rows and one that is decoded on its way from memory.

use std::fmt;

use super::{Form, LibraryOp, Operand, Role, product};
use crate::DType;

/// How a weight is held in four bits.
///
/// In row-major order, it falls into blocks. A value is its code's meaning times its block's scale,
/// rounded to `dtype` and then to the type of its op.
///
/// | Role | What it is |
/// |---|---|
/// | `Weight` | `u8` `[blocks, block / 2]`: byte `i` has the code of value `i` in its high bits, and that of value `i + block / 2` in its low bits |
/// | `Meanings` | `f32` `[16]` |
/// | `Scale` | `f32`: one for each block, or if they are nested one for each group |
/// | `ScaleCodes` | `u8` `[blocks]`, if the scales are nested |
/// | `ScaleMeanings` | `f32` `[257]`, likewise. A block's scale is its code's entry times its group's scale, rounded, plus the last entry. |
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FourBits {
    /// The type that the values had.
    pub dtype: DType,
    /// The values in a block.
    pub block: usize,
    /// The blocks that share a scale, if the scales are nested.
    pub group: Option<usize>,
}

impl FourBits {
    /// Those of a weight of so many `values`.
    pub fn operands(&self, values: usize) -> Vec<Operand> {
        let (FourBits { block, group, .. }, blocks) = (*self, values / self.block);
        let floats = |role, count| Operand::read(role, &[count], DType::F32, Form::Dense);
        let mut operands = vec![
            Operand::read(Role::Weight, &[blocks, block / 2], DType::U8, Form::Aligned),
            floats(Role::Meanings, 16),
            floats(Role::Scale, blocks.div_ceil(group.unwrap_or(1))),
        ];
        if group.is_some() {
            operands.push(Operand::read(Role::ScaleCodes, &[blocks], DType::U8, Form::Dense));
            operands.push(floats(Role::ScaleMeanings, 257));
        }
        operands
    }
}

/// `output [rows, outputs] = input [rows, inputs] * weightᵀ`, summed in f32.
///
/// The weight `[outputs, inputs]` is in [`FourBits`], with blocks of [`Self::BLOCK`] values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct PackedProduct {
    /// At most [`Self::MOST_ROWS`].
    pub rows: usize,
    /// A multiple of [`Self::BLOCK`].
    pub inputs: usize,
    pub outputs: usize,
    /// The type of the input and the output.
    pub dtype: DType,
    pub weight_dtype: DType,
    /// The blocks that share a scale, if the scales are nested.
    pub group: Option<usize>,
}

impl PackedProduct {
    /// The values in a block.
    pub const BLOCK: usize = 64;
    /// With more rows, decoding the weight once for an ordinary matmul is faster.
    pub const MOST_ROWS: usize = 32;

    /// How its weight is held.
    pub fn four_bits(&self) -> FourBits {
        FourBits { dtype: self.weight_dtype, block: Self::BLOCK, group: self.group }
    }

    /// How many blocks the weight has.
    pub fn blocks(&self) -> usize {
        self.outputs * (self.inputs / Self::BLOCK)
    }
}

impl LibraryOp for PackedProduct {
    fn operands(&self) -> Vec<Operand> {
        let PackedProduct { rows, inputs, outputs, dtype, .. } = *self;
        let mut operands = vec![Operand::read(Role::Input, &[rows, inputs], dtype, Form::Aligned)];
        operands.extend(self.four_bits().operands(outputs * inputs));
        operands.push(Operand::read(Role::Output, &[rows, outputs], dtype, Form::Dense).written());
        operands
    }

    fn flops(&self) -> u64 {
        product(&[2, self.rows, self.inputs, self.outputs])
    }
}

impl fmt::Display for PackedProduct {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let PackedProduct { rows, inputs, outputs, dtype, .. } = self;
        write!(f, "packed product {dtype} {rows}x{inputs} * {inputs}x{outputs} in four bits")
    }
}
