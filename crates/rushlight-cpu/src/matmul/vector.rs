//! The product of a single row and a matrix, which reads the matrix once and packs nothing.

use super::product::Product;
use super::view::View;
use crate::isa::Isa;
use crate::reduce::dot;
use crate::workers::{carve, carved};

/// The terms that are summed before they join the result.
const DEPTH: usize = 4096;

/// How many rows of the matrix are read side by side, to keep the memory busy.
const STREAMS: usize = 8;

fn scratch_parts(n: usize, k: usize) -> [usize; 3] {
    [k.min(DEPTH), n, (STREAMS * n).max(k.min(DEPTH))]
}

pub fn scratch_floats(n: usize, k: usize) -> usize {
    carved(scratch_parts(n, k))
}

/// # Safety
/// As for [`Product::run_blocked`].
pub unsafe fn run(product: Product, isa: Isa, scratch: &mut [f32]) {
    let Product { n, k, a, b, c, add, .. } = product;
    let ([factors, sums, staging], _) = carve(scratch, scratch_parts(n, k));
    // SAFETY: the caller's promise.
    let results: &mut [f32] = unsafe { c.address.slice_mut(n) };
    if !add {
        results.fill(0.0);
    }
    for first in (0..k).step_by(DEPTH) {
        let (a, b) = (a.at(0, first), b.at(first, 0));
        let factors = &mut factors[..DEPTH.min(k - first)];
        let line_len = if a.transposed { 1 } else { factors.len() };
        for (line, to) in factors.chunks_exact_mut(line_len).enumerate() {
            // SAFETY: the caller's promise.
            unsafe { a.read_into(isa, line, to) };
        }
        if b.transposed {
            isa.run(
                #[inline(always)]
                |math| {
                    for (col, sum) in sums.iter_mut().enumerate() {
                        // SAFETY: the caller's promise.
                        let column = unsafe { b.read(isa, col, &mut staging[..factors.len()]) };
                        *sum = dot(math, factors, column);
                    }
                },
            );
        } else {
            sums.fill(0.0);
            let (groups, rest) = factors.as_chunks::<STREAMS>();
            // SAFETY: the caller's promise.
            unsafe {
                add_rows(isa, groups, b, sums, staging);
                add_rows(
                    isa,
                    rest.as_chunks::<1>().0,
                    b.at(groups.len() * STREAMS, 0),
                    sums,
                    staging,
                );
            }
        }
        results.iter_mut().zip(&*sums).for_each(|(result, sum)| *result += sum);
    }
}

/// Adds each row of `b`, times its factor, to `sums`.
///
/// # Safety
/// Those rows exist, and nothing writes them meanwhile.
unsafe fn add_rows<const N: usize>(
    isa: Isa,
    groups: &[[f32; N]],
    b: View,
    sums: &mut [f32],
    staging: &mut [f32],
) {
    for (group, &factors) in groups.iter().enumerate() {
        let mut rows: [&[f32]; N] = [&[]; N];
        for (i, (row, buffer)) in
            rows.iter_mut().zip(staging.chunks_exact_mut(sums.len())).enumerate()
        {
            // SAFETY: the caller's promise.
            *row = unsafe { b.read(isa, group * N + i, buffer) };
        }
        let sums = &mut *sums;
        isa.run(
            #[inline(always)]
            move |math| {
                assert!(rows.iter().all(|row| row.len() == sums.len()));
                for (col, sum) in sums.iter_mut().enumerate() {
                    let mut part = 0.0;
                    for i in 0..N {
                        // SAFETY: every row is as long as `sums`.
                        part =
                            math.mul_add(factors[i], unsafe { *rows[i].get_unchecked(col) }, part);
                    }
                    *sum += part;
                }
            },
        );
    }
}
