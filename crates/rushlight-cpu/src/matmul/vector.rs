//! The product of a few rows and a matrix, which reads the matrix once and packs nothing.

use super::product::Product;
use super::view::View;
use crate::isa::Isa;
use crate::reduce::dot;
use crate::workers::{carve, carved};

/// Up to this many rows, memory is the limit and packing does not pay.
pub const FEW_ROWS: usize = 4;

/// The terms that are summed before they join the result.
const DEPTH: usize = 4096;

/// How many rows of the matrix are read side by side, to keep the memory busy.
const STREAMS: usize = 8;

fn scratch_parts(m: usize, n: usize, k: usize) -> [usize; 3] {
    [m * k.min(DEPTH), m * n, (STREAMS * n).max(k.min(DEPTH))]
}

pub fn scratch_floats(n: usize, k: usize) -> usize {
    carved(scratch_parts(FEW_ROWS, n, k))
}

/// # Safety
/// As for [`Product::run_blocked`].
pub unsafe fn run(product: Product, isa: Isa, scratch: &mut [f32]) {
    let Product { m, n, k, a, b, c, add } = product;
    let ([factors, sums, staging], _) = carve(scratch, scratch_parts(m, n, k));
    for first in (0..k).step_by(DEPTH) {
        let depth = DEPTH.min(k - first);
        let factors = &mut factors[..m * depth];
        let run_len = if a.transposed { 1 } else { depth };
        for (row, factors) in factors.chunks_exact_mut(depth).enumerate() {
            for (line, to) in factors.chunks_exact_mut(run_len).enumerate() {
                // SAFETY: the caller's promise.
                unsafe { a.at(row, first).read_into(isa, line, to) };
            }
        }
        let mut block = Block { isa, n, depth, factors, b: b.at(first, 0), sums, staging };
        // SAFETY: the caller's promise.
        unsafe { if b.transposed { block.by_columns() } else { block.by_rows() } }
        for (row, sums) in sums.chunks_exact(n).enumerate() {
            // SAFETY: the caller's promise.
            let results: &mut [f32] = unsafe { c.line_start(row).slice_mut(n) };
            if add || first > 0 {
                results.iter_mut().zip(sums).for_each(|(result, sum)| *result += sum);
            } else {
                results.copy_from_slice(sums);
            }
        }
    }
}

/// `sums [m, n] = factors [m, depth] * b [depth, n]`. Its methods need `b` to exist and stay unchanged.
struct Block<'a> {
    isa: Isa,
    n: usize,
    depth: usize,
    factors: &'a [f32],
    b: View,
    sums: &'a mut [f32],
    staging: &'a mut [f32],
}

impl Block<'_> {
    unsafe fn by_columns(&mut self) {
        let Block { isa, n, depth, factors, b, .. } = *self;
        let (sums, staging) = (&mut *self.sums, &mut self.staging[..depth]);
        isa.run(
            #[inline(always)]
            move |math| {
                for col in 0..n {
                    // SAFETY: the caller's promise.
                    let column = unsafe { b.read(isa, col, staging) };
                    for (row, factors) in factors.chunks_exact(depth).enumerate() {
                        sums[row * n + col] = dot(math, factors, column);
                    }
                }
            },
        );
    }

    unsafe fn by_rows(&mut self) {
        self.sums.fill(0.0);
        let grouped = self.depth / STREAMS * STREAMS;
        // SAFETY: the caller's promise.
        unsafe {
            (0..grouped).step_by(STREAMS).for_each(|first| self.add_rows::<STREAMS>(first));
            (grouped..self.depth).for_each(|first| self.add_rows::<1>(first));
        }
    }

    /// Adds `N` rows of `b`, times their factors, to each row of sums.
    unsafe fn add_rows<const N: usize>(&mut self, first: usize) {
        let mut rows: [&[f32]; N] = [&[]; N];
        let buffers = self.staging.chunks_exact_mut(self.n);
        for (i, (row, buffer)) in rows.iter_mut().zip(buffers).enumerate() {
            // SAFETY: the caller's promise.
            *row = unsafe { self.b.read(self.isa, first + i, buffer) };
        }
        let all_factors = self.factors.chunks_exact(self.depth);
        for (sums, factors) in self.sums.chunks_exact_mut(self.n).zip(all_factors) {
            let factors: [f32; N] = std::array::from_fn(|i| factors[first + i]);
            self.isa.run(
                #[inline(always)]
                move |math| {
                    assert!(rows.iter().all(|row| row.len() == sums.len()));
                    for (col, sum) in sums.iter_mut().enumerate() {
                        let mut part = 0.0;
                        for i in 0..N {
                            // SAFETY: every row is as long as `sums`.
                            let element = unsafe { *rows[i].get_unchecked(col) };
                            part = math.mul_add(factors[i], element, part);
                        }
                        *sum += part;
                    }
                },
            );
        }
    }
}
