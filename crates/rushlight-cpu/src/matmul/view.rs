//! A matrix of floats in memory.

use bytemuck::{cast_slice, cast_slice_mut};
use rushlight_ir::DType;

use crate::cast::cast;
use crate::isa::Isa;
use crate::memory::Address;

/// A *line* is a row, or a column if the matrix is transposed: its elements are consecutive.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct View {
    pub address: Address,
    pub dtype: DType,
    pub transposed: bool,
    /// The elements from one line to the next.
    pub pitch: usize,
}

impl View {
    /// The matrix whose rows start at `address`, `pitch` elements apart.
    pub fn rows(address: Address, dtype: DType, pitch: usize) -> View {
        View { address, dtype, transposed: false, pitch }
    }

    /// The rows of `values`, which the view may both read and write.
    pub fn of(values: &mut [f32], pitch: usize) -> View {
        View::rows(Address(values.as_mut_ptr().cast()), DType::F32, pitch)
    }

    pub fn transpose(self) -> View {
        View { transposed: !self.transposed, ..self }
    }

    /// The distances from one row to the next, and from one column to the next.
    #[inline(always)]
    pub fn strides(self) -> (usize, usize) {
        if self.transposed { (1, self.pitch) } else { (self.pitch, 1) }
    }

    /// The part that starts at this element.
    #[inline(always)]
    pub fn at(self, row: usize, col: usize) -> View {
        let (row_stride, col_stride) = self.strides();
        let offset = (row * row_stride + col * col_stride) * self.dtype.size();
        View { address: self.address.plus(offset), ..self }
    }

    #[inline(always)]
    pub fn line_start(self, line: usize) -> Address {
        self.address.plus(line * self.pitch * self.dtype.size())
    }

    /// Asks for the first `len` elements of a line, which need not exist.
    #[inline(always)]
    pub fn prefetch(self, line: usize, len: usize) {
        self.line_start(line).prefetch(len * self.dtype.size());
    }

    /// Fills `to` from the start of a line.
    ///
    /// # Safety
    /// Those elements exist, lie apart from `to`, and no other thread writes them.
    pub unsafe fn read_into(self, isa: Isa, line: usize, to: &mut [f32]) {
        // SAFETY: the caller's promise.
        let from = unsafe { self.line_start(line).slice(to.len() * self.dtype.size()) };
        cast(isa, (self.dtype, from), (DType::F32, cast_slice_mut(to)));
    }

    /// As many elements of a line as `buffer` has: where they lie if they are f32, else widened.
    ///
    /// # Safety
    /// As for [`View::read_into`], and nothing writes them while the result lives.
    #[inline(always)]
    pub unsafe fn read(self, isa: Isa, line: usize, buffer: &mut [f32]) -> &[f32] {
        // SAFETY: the caller's promise.
        unsafe {
            if self.dtype == DType::F32 {
                return self.line_start(line).slice(buffer.len());
            }
            self.read_into(isa, line, buffer);
        }
        buffer
    }

    /// Rounds `from`, which holds lines of `len` values, into the first lines.
    ///
    /// # Safety
    /// Those elements exist, and nothing else uses them meanwhile.
    pub unsafe fn write(self, isa: Isa, from: &[f32], len: usize) {
        for (line, from) in from.chunks_exact(len).enumerate() {
            // SAFETY: the caller's promise.
            let to = unsafe { self.line_start(line).slice_mut(len * self.dtype.size()) };
            cast(isa, (DType::F32, cast_slice(from)), (self.dtype, to));
        }
    }
}
