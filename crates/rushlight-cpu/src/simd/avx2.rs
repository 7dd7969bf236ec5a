//! Vectors in the registers of AVX2.

use std::arch::x86_64::*;

use bytemuck::{cast, cast_ref};
use half::{bf16, f16};

use super::{Codes, Loop, Simd, Table, VECTORS_IN_BLOCK, WIDTH};

/// Only [`run`] makes one.
#[derive(Clone, Copy)]
struct Avx2;

#[target_feature(enable = "avx2,fma,f16c")]
pub fn run(body: impl Loop) {
    body.run(Avx2);
}

impl Simd for Avx2 {
    type Vector = __m256;

    #[inline(always)]
    fn splat(self, value: f32) -> __m256 {
        // SAFETY: `self` shows that the processor has the instructions.
        unsafe { _mm256_set1_ps(value) }
    }

    #[inline(always)]
    fn load(self, from: &[f32; WIDTH]) -> __m256 {
        cast(*from)
    }

    #[inline(always)]
    fn load_bf16(self, from: &[bf16; WIDTH]) -> __m256 {
        // SAFETY: as in `splat`, and `from` has the 16 bytes that are read.
        unsafe {
            let halves = from.as_ptr().cast::<__m128i>().read_unaligned();
            cast(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(halves)))
        }
    }

    #[inline(always)]
    fn load_f16(self, from: &[f16; WIDTH]) -> __m256 {
        // SAFETY: as in `splat`, and `from` has the 16 bytes that are read.
        unsafe { _mm256_cvtph_ps(from.as_ptr().cast::<__m128i>().read_unaligned()) }
    }

    #[inline(always)]
    fn to_array(self, vector: __m256) -> [f32; WIDTH] {
        cast(vector)
    }

    #[inline(always)]
    fn add(self, a: __m256, b: __m256) -> __m256 {
        // SAFETY: as in `splat`.
        unsafe { _mm256_add_ps(a, b) }
    }

    #[inline(always)]
    fn mul(self, a: __m256, b: __m256) -> __m256 {
        // SAFETY: as in `splat`.
        unsafe { _mm256_mul_ps(a, b) }
    }

    #[inline(always)]
    fn mul_add(self, a: __m256, b: __m256, sum: __m256) -> __m256 {
        // SAFETY: as in `splat`.
        unsafe { _mm256_fmadd_ps(a, b, sum) }
    }

    #[inline(always)]
    fn totals(self, [a, b, c, d]: [__m256; 4]) -> [f32; 4] {
        // SAFETY: as in `splat`.
        unsafe {
            let halves = _mm256_hadd_ps(_mm256_hadd_ps(a, b), _mm256_hadd_ps(c, d));
            cast(_mm_add_ps(_mm256_castps256_ps128(halves), _mm256_extractf128_ps::<1>(halves)))
        }
    }

    #[inline(always)]
    fn round_to_bf16(self, vector: __m256) -> __m256 {
        // SAFETY: as in `splat`.
        unsafe {
            let bits: __m256i = cast(vector);
            // Adding just under half of the last place that is kept, and 1 more if that place is
            // odd, rounds to nearest even.
            let is_odd = _mm256_and_si256(_mm256_srli_epi32::<16>(bits), _mm256_set1_epi32(1));
            let raised =
                _mm256_add_epi32(_mm256_add_epi32(bits, _mm256_set1_epi32(0x7fff)), is_odd);
            // The carry could turn a NaN into a number.
            let rounded = _mm256_or_ps(cast(raised), _mm256_cmp_ps::<_CMP_UNORD_Q>(vector, vector));
            _mm256_and_ps(rounded, cast(_mm256_set1_epi32(-1 << 16)))
        }
    }

    #[inline(always)]
    fn round_to_f16(self, vector: __m256) -> __m256 {
        // SAFETY: as in `splat`.
        unsafe { _mm256_cvtph_ps(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(vector)) }
    }

    /// A shuffle looks up 32 bytes at once, so the table holds the lowest byte of each entry, then
    /// the second, and so on.
    #[inline(always)]
    fn table<const IS_BF16: bool>(self, [first, second]: [__m256; 2]) -> Table {
        const BY_BYTE: [u8; 16] = [0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15];
        // SAFETY: as in `splat`.
        unsafe {
            // Within each run of four entries, word `i` gathers their bytes `i`.
            let first = _mm256_shuffle_epi8(cast(first), cast([BY_BYTE; 2]));
            let second = _mm256_shuffle_epi8(cast(second), cast([BY_BYTE; 2]));
            // The four runs' words for one byte come together: bytes 0 and 1 in `low`, 2 and 3 in
            // `high`.
            let order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
            let low = _mm256_permutevar8x32_epi32(_mm256_unpacklo_epi32(first, second), order);
            let high = _mm256_permutevar8x32_epi32(_mm256_unpackhi_epi32(first, second), order);
            cast([if IS_BF16 { _mm256_setzero_si256() } else { low }, high])
        }
    }

    #[inline(always)]
    fn look_up<const IS_BF16: bool>(
        self,
        table: &Table,
        codes: &Codes,
    ) -> [__m256; VECTORS_IN_BLOCK] {
        // SAFETY: as in `splat`.
        unsafe {
            // Interleaving stays within the halves of a register, which this order makes up for.
            let order = _mm256_setr_epi32(0, 2, 4, 6, 1, 3, 5, 7);
            let codes = _mm256_permutevar8x32_epi32(cast(*codes), order);
            let high = entries::<IS_BF16>(table, _mm256_srli_epi16::<4>(codes));
            cast([high, entries::<IS_BF16>(table, codes)])
        }
    }
}

/// The entries that the low four bits of each byte of `codes` name.
///
/// # Safety
/// The processor has AVX2.
#[inline(always)]
unsafe fn entries<const IS_BF16: bool>(table: &Table, codes: __m256i) -> [__m256i; 4] {
    let planes: &[[u8; 16]; 4] = cast_ref(table);
    // SAFETY: the caller's promise.
    unsafe {
        let codes = _mm256_and_si256(codes, _mm256_set1_epi8(15));
        let mut bytes = [_mm256_setzero_si256(); 4];
        for byte in if IS_BF16 { 2..4 } else { 0..4 } {
            let plane = _mm256_broadcastsi128_si256(cast(planes[byte]));
            bytes[byte] = _mm256_shuffle_epi8(plane, codes);
        }
        // Two rounds of interleaving put the four bytes of each float side by side again.
        let [a, b, c, d] = bytes;
        let low = [_mm256_unpacklo_epi8(a, b), _mm256_unpackhi_epi8(a, b)];
        let high = [_mm256_unpacklo_epi8(c, d), _mm256_unpackhi_epi8(c, d)];
        [
            _mm256_unpacklo_epi16(low[0], high[0]),
            _mm256_unpackhi_epi16(low[0], high[0]),
            _mm256_unpacklo_epi16(low[1], high[1]),
            _mm256_unpackhi_epi16(low[1], high[1]),
        ]
    }
}
