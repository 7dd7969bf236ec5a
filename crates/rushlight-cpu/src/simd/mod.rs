//! Vectors of eight floats, for the loops that decode weights on their way into registers, which the
//! compiler does not vectorize well by itself.

#[cfg(target_arch = "x86_64")]
mod avx2;
mod portable;

use half::{bf16, f16};
use rushlight_ir::library::PackedProduct;

use crate::isa::{Family, Isa};

/// The floats in a vector.
pub const WIDTH: usize = 8;

/// The codes of a block of a weight in four bits, and the vectors that they stand for.
pub type Codes = [u8; PackedProduct::BLOCK / 2];
pub const VECTORS_IN_BLOCK: usize = PackedProduct::BLOCK / WIDTH;

/// The bytes of the sixteen values that codes can name, in an order that suits [`Simd::look_up`].
pub type Table = [f32; 16];

/// A value of this type shows that the processor has its instructions.
pub trait Simd: Copy {
    type Vector: Copy;

    fn splat(self, value: f32) -> Self::Vector;
    fn load(self, from: &[f32; WIDTH]) -> Self::Vector;
    fn load_bf16(self, from: &[bf16; WIDTH]) -> Self::Vector;
    fn load_f16(self, from: &[f16; WIDTH]) -> Self::Vector;
    fn to_array(self, vector: Self::Vector) -> [f32; WIDTH];

    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn mul(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn mul_add(self, a: Self::Vector, b: Self::Vector, sum: Self::Vector) -> Self::Vector;
    /// The sum of the lanes of each vector, all in the same order.
    fn totals(self, vectors: [Self::Vector; 4]) -> [f32; 4];

    fn round_to_bf16(self, vector: Self::Vector) -> Self::Vector;
    fn round_to_f16(self, vector: Self::Vector) -> Self::Vector;
    /// `IS_BF16` says that all of the entries fit that type.
    fn table<const IS_BF16: bool>(self, entries: [Self::Vector; 2]) -> Table;
    /// The entries that a block's codes name.
    fn look_up<const IS_BF16: bool>(
        self,
        table: &Table,
        codes: &Codes,
    ) -> [Self::Vector; VECTORS_IN_BLOCK];
}

/// A loop that is compiled for each [`Simd`]. As with [`Isa::run`], mark it `#[inline(always)]`.
pub trait Loop {
    fn run<S: Simd>(self, simd: S);
}

/// Processors with AVX-512 take the loops for AVX2, which are enough to keep up with memory.
pub fn run(isa: Isa, body: impl Loop) {
    match isa.family() {
        Family::Baseline => isa.run(
            #[inline(always)]
            |math| body.run(portable::Portable(math)),
        ),
        #[cfg(target_arch = "x86_64")]
        // SAFETY: an `Isa` of these families is made only after those features were detected.
        Family::Avx2 | Family::Avx512 => unsafe { avx2::run(body) },
    }
}

/// A float as it lies in memory.
pub trait Element: Copy + Default {
    fn load<S: Simd>(simd: S, from: &[Self; WIDTH]) -> S::Vector;

    /// Less than a vector, filled up with zeros.
    #[inline(always)]
    fn load_part<S: Simd>(simd: S, from: &[Self]) -> S::Vector {
        let mut padded = [Self::default(); WIDTH];
        padded[..from.len()].copy_from_slice(from);
        Self::load(simd, &padded)
    }
}

impl Element for f32 {
    #[inline(always)]
    fn load<S: Simd>(simd: S, from: &[f32; WIDTH]) -> S::Vector {
        simd.load(from)
    }
}

impl Element for bf16 {
    #[inline(always)]
    fn load<S: Simd>(simd: S, from: &[bf16; WIDTH]) -> S::Vector {
        simd.load_bf16(from)
    }
}

impl Element for f16 {
    #[inline(always)]
    fn load<S: Simd>(simd: S, from: &[f16; WIDTH]) -> S::Vector {
        simd.load_f16(from)
    }
}
