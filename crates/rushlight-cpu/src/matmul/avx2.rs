//! The micro-kernel for a whole tile on AVX2, with the same bits as that of the `gemm` crates.
//!
//! Theirs takes any strides, spends a quarter of its instructions on addresses, and cannot prefetch.

use std::arch::x86_64::*;

use super::view::View;
use crate::memory::{Address, CACHE_LINE};

const LANES: usize = 8;
const ROWS: usize = 6;
const COLS: usize = 2 * LANES;
/// The pitch of a transposed strip once it is packed.
const PACKED_PITCH: usize = ROWS.next_power_of_two();
const UNROLLED: usize = 4;
/// The terms between two prefetches. All at once, they would stall the processor.
const STRETCH: usize = 32;

type Sums = [[__m256; 2]; ROWS];

pub fn suits(m: usize, n: usize, a: View) -> bool {
    m == ROWS && n == COLS && (!a.transposed || a.pitch == PACKED_PITCH)
}

/// [`MicroKernels::multiply`](super::micro::MicroKernels::multiply), for what [`suits`] it.
///
/// # Safety
/// As there, and the processor has AVX2 and FMA.
#[target_feature(enable = "avx2,fma")]
pub unsafe fn multiply(
    k: usize,
    a: View,
    panel: &[f32],
    c: View,
    add: bool,
    (ahead, bytes): (Address, usize),
) {
    if bytes > 0 {
        // A short sum has too few stretches for the whole tile.
        (k.div_ceil(STRETCH)..2 * ROWS).for_each(|end| prefetch_end(c, end));
    }
    let (start, panel) = (a.address.0.cast::<f32>(), &panel[..k * COLS]);
    // SAFETY: the caller's promise, and each closure is given only rows and terms that exist.
    unsafe {
        let sums = if a.transposed {
            sum(panel, c, ahead, |row, term| *start.add(term * PACKED_PITCH + row))
        } else {
            let rows: [_; ROWS] = std::array::from_fn(|row| start.add(row * a.pitch));
            sum(panel, c, ahead, |row, term| *rows[row].add(term))
        };
        for (row, sums) in sums.into_iter().enumerate() {
            for (half, sum) in sums.into_iter().enumerate() {
                let to = c.address.0.cast::<f32>().add(row * c.pitch + half * LANES);
                _mm256_storeu_ps(
                    to,
                    if add { _mm256_add_ps(_mm256_loadu_ps(to), sum) } else { sum },
                );
            }
        }
    }
}

/// Each row of a tile has two ends, which may lie in different cache lines.
#[inline(always)]
fn prefetch_end(c: View, end: usize) {
    // An even `end` is the first column of row `end / 2`, and an odd one is its last.
    c.line_start(end / 2).plus(end % 2 * (COLS - 1) * size_of::<f32>()).prefetch(1);
}

#[inline]
#[target_feature(enable = "avx2,fma")]
fn sum(panel: &[f32], c: View, ahead: Address, a: impl Fn(usize, usize) -> f32) -> Sums {
    let mut sums = [[_mm256_setzero_ps(); 2]; ROWS];
    let mut add_term = |term: usize, factors: [f32; COLS]| {
        let factors: [__m256; 2] = bytemuck::cast(factors);
        for (row, sums) in sums.iter_mut().enumerate() {
            let factor = _mm256_set1_ps(a(row, term));
            *sums = [0, 1].map(|half| _mm256_fmadd_ps(factor, factors[half], sums[half]));
        }
    };
    let (groups, rest) = panel.as_chunks::<COLS>().0.as_chunks::<UNROLLED>();
    for (number, stretch) in groups.chunks(STRETCH / UNROLLED).enumerate() {
        prefetch_end(c, number);
        ahead.plus(number * CACHE_LINE).prefetch(1);
        for (index, group) in stretch.iter().enumerate() {
            for (within, &factors) in group.iter().enumerate() {
                add_term(number * STRETCH + index * UNROLLED + within, factors);
            }
        }
    }
    for (index, &factors) in rest.iter().enumerate() {
        add_term(groups.len() * UNROLLED + index, factors);
    }
    sums
}
