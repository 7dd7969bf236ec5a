//! Vectors as arrays, for any processor.

use std::array::from_fn;

use half::{bf16, f16};

use super::{Codes, Simd, Table, VECTORS_IN_BLOCK, WIDTH};
use crate::math::Math;

#[derive(Clone, Copy)]
pub struct Portable(pub Math);

type Vector = [f32; WIDTH];

impl Simd for Portable {
    type Vector = Vector;

    #[inline(always)]
    fn splat(self, value: f32) -> Vector {
        [value; WIDTH]
    }

    #[inline(always)]
    fn load(self, from: &[f32; WIDTH]) -> Vector {
        *from
    }

    #[inline(always)]
    fn load_bf16(self, from: &[bf16; WIDTH]) -> Vector {
        from_fn(|lane| f32::from_bits(u32::from(from[lane].to_bits()) << 16))
    }

    #[inline(always)]
    fn load_f16(self, from: &[f16; WIDTH]) -> Vector {
        from_fn(|lane| widen(from[lane]))
    }

    #[inline(always)]
    fn to_array(self, vector: Vector) -> [f32; WIDTH] {
        vector
    }

    #[inline(always)]
    fn add(self, a: Vector, b: Vector) -> Vector {
        from_fn(|lane| a[lane] + b[lane])
    }

    #[inline(always)]
    fn mul(self, a: Vector, b: Vector) -> Vector {
        from_fn(|lane| a[lane] * b[lane])
    }

    #[inline(always)]
    fn mul_add(self, a: Vector, b: Vector, sum: Vector) -> Vector {
        from_fn(|lane| self.0.mul_add(a[lane], b[lane], sum[lane]))
    }

    #[inline(always)]
    fn totals(self, vectors: [Vector; 4]) -> [f32; 4] {
        // Left visible, the sums lead the vectorizer to go across the vectors in the loop before.
        let vectors = std::hint::black_box(vectors);
        vectors.map(|[a, b, c, d, e, f, g, h]| ((a + b) + (c + d)) + ((e + f) + (g + h)))
    }

    #[inline(always)]
    fn round_to_bf16(self, vector: Vector) -> Vector {
        self.load_bf16(&vector.map(bf16::from_f32))
    }

    #[inline(always)]
    fn round_to_f16(self, vector: Vector) -> Vector {
        self.load_f16(&vector.map(f16::from_f32))
    }

    #[inline(always)]
    fn table<const IS_BF16: bool>(self, entries: [Vector; 2]) -> Table {
        bytemuck::cast(entries)
    }

    #[inline(always)]
    fn look_up<const IS_BF16: bool>(
        self,
        table: &Table,
        codes: &Codes,
    ) -> [Vector; VECTORS_IN_BLOCK] {
        let mut vectors = [[0.0; WIDTH]; VECTORS_IN_BLOCK];
        let values = vectors.as_flattened_mut();
        for (at, byte) in codes.iter().enumerate() {
            values[at] = table[usize::from(byte >> 4)];
            values[at + codes.len()] = table[usize::from(byte & 15)];
        }
        vectors
    }
}

/// Unlike the conversion of `half`, this has no branches, and so it is vectorized.
#[inline(always)]
fn widen(value: f16) -> f32 {
    const SMALLEST: f32 = f16::MIN_POSITIVE_SUBNORMAL.to_f32_const();
    let (sign, size) = (u32::from(value.to_bits() & 0x8000), u32::from(value.to_bits() & 0x7fff));
    // The fraction moves up by 13 bits, and the exponent's bias grows from 15 to 127. Infinity and
    // NaN need twice that growth to fill the wider exponent. Below 0x400, an f16 is subnormal.
    let normal = (size << 13) + if size >= 0x7c00 { 0x7000_0000 } else { 0x3800_0000 };
    let subnormal = (size as i32 as f32 * SMALLEST).to_bits();
    f32::from_bits(sign << 16 | if size < 0x400 { subnormal } else { normal })
}
