//! The step that gives a matmul an 8-bit factor.

use crate::DType;
use crate::place::Place;

/// An 8-bit float, by its bits of exponent and mantissa. Gradients need the wider range.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Fp8 {
    E4M3,
    E5M2,
}

impl Fp8 {
    /// The code of 1 in [`Fp8::E4M3`].
    pub const ONE: usize = 0x38;
    /// What divides each size of a product of 8-bit factors, and the bytes to each line of one.
    pub const UNIT: usize = 16;
    /// The multiply-adds for each element of the three matrices, from which the three products of a
    /// training step gain more than narrowing those costs.
    pub const LEAST_REUSE: usize = 640;
}

/// Rounds a bf16 matrix to 8 bits, scaled by the largest power of 2, or for E5M2 of 16, with which
/// its largest magnitude fits.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Narrowing {
    /// `lines` runs of `length` consecutive elements, `pitch` apart. Both sizes are multiples of
    /// 16, and so are the address and the pitch in bytes.
    pub from: Place,
    pub lines: usize,
    pub length: usize,
    pub pitch: usize,
    pub format: Fp8,
    /// Without one, the matrix is in 8 bits already, and is only turned.
    pub scaling: Option<Scaling>,
    /// The results: dense `[lines, length]`, and dense `[length, lines]`.
    pub copies: [Option<Place>; 2],
}

impl Narrowing {
    /// The floats that share the search for the largest magnitude.
    pub const PARTS: usize = 512;

    /// The bytes of an element of the matrix.
    pub fn element_bytes(&self) -> usize {
        if self.scaling.is_some() { DType::BF16.size() } else { 1 }
    }
}

/// How a [`Narrowing`] finds its scale.
#[derive(Clone, Copy, Debug)]
pub struct Scaling {
    /// Where the kernel that wrote the matrix has left its largest magnitude, if it has.
    pub largest: Option<Place>,
    /// Set if that kernel has also written the first copy.
    pub guess: Option<Guess>,
    /// Gets the `f32` that undoes the scaling, which is not finite if any element is not.
    pub scale: Place,
}

impl Scaling {
    pub(crate) fn places_mut(&mut self) -> impl Iterator<Item = &mut Place> {
        let guess = self.guess.iter_mut().flat_map(|Guess { used, next }| [used, next]);
        self.largest.iter_mut().chain(guess).chain([&mut self.scale])
    }
}

/// The `f32` by which a kernel has scaled a matrix before its largest magnitude was known.
#[derive(Clone, Copy, Debug)]
pub struct Guess {
    /// Unless this is the right one, the copy must be written again.
    pub used: Place,
    /// Gets the right one.
    pub next: Place,
}
