//! The product of a few rows and a matrix, which reads the matrix once and packs nothing.

use std::ops::Range;

use super::product::Product;
use super::view::View;
use crate::isa::Isa;
use crate::reduce::dots;
use crate::workers::{carve, carved};

/// Up to this many rows, memory is the limit and packing does not pay.
pub const FEW_ROWS: usize = 4;

/// The terms that are summed before they join the result.
const DEPTH: usize = 4096;

/// How many rows, or columns, of the matrix are read side by side, to keep the memory busy.
const ROWS: usize = 8;
const COLUMNS: usize = 4;

fn scratch_parts(m: usize, n: usize, k: usize) -> [usize; 3] {
    [m * k.min(DEPTH), m * n, (ROWS * n).max(COLUMNS * k.min(DEPTH))]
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
        // Columns that lie far apart are streams of their own to the processor's prefetcher.
        let gap = self.n / COLUMNS;
        // SAFETY: the caller's promise.
        unsafe {
            self.dot_columns::<COLUMNS>(0..gap, gap);
            self.dot_columns::<1>(gap * COLUMNS..self.n, 0);
        }
    }

    /// Sets the sums of `N` columns, `gap` apart, from each of `firsts`.
    unsafe fn dot_columns<const N: usize>(&mut self, firsts: Range<usize>, gap: usize) {
        let Block { isa, n, depth, factors, b, .. } = *self;
        let (sums, staging) = (&mut *self.sums, &mut *self.staging);
        isa.run(
            #[inline(always)]
            move |math| {
                for first in firsts {
                    // SAFETY: the caller's promise.
                    let columns = unsafe { lines::<N>(isa, b, first, gap, depth, staging) };
                    for (row, factors) in factors.chunks_exact(depth).enumerate() {
                        for (i, sum) in dots(math, factors, columns).into_iter().enumerate() {
                            sums[row * n + first + i * gap] = sum;
                        }
                    }
                }
            },
        );
    }

    unsafe fn by_rows(&mut self) {
        self.sums.fill(0.0);
        let grouped = self.depth / ROWS * ROWS;
        // SAFETY: the caller's promise.
        unsafe {
            (0..grouped).step_by(ROWS).for_each(|first| self.add_rows::<ROWS>(first));
            (grouped..self.depth).for_each(|first| self.add_rows::<1>(first));
        }
    }

    /// Adds `N` rows of `b`, times their factors, to each row of sums.
    unsafe fn add_rows<const N: usize>(&mut self, first: usize) {
        // SAFETY: the caller's promise.
        let rows = unsafe { lines::<N>(self.isa, self.b, first, 1, self.n, self.staging) };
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

/// The first `len` elements of `N` lines that are `gap` apart, widened in `staging` if need be.
///
/// # Safety
/// As for [`View::read`].
#[inline(always)]
unsafe fn lines<const N: usize>(
    isa: Isa,
    from: View,
    first: usize,
    gap: usize,
    len: usize,
    staging: &mut [f32],
) -> [&[f32]; N] {
    let mut lines: [&[f32]; N] = [&[]; N];
    for (i, (line, buffer)) in lines.iter_mut().zip(staging.chunks_exact_mut(len)).enumerate() {
        // SAFETY: the caller's promise.
        *line = unsafe { from.read(isa, first + i * gap, buffer) };
    }
    lines
}
