//! The product of a few rows and a matrix, which reads the matrix once and packs nothing.

use half::{bf16, f16};
use rushlight_ir::DType;

use super::product::Product;
use super::streaming::{Block, ByColumns, ByRows, FEW_ROWS};
use crate::isa::Isa;
use crate::simd::{self, Element, WIDTH};
use crate::workers::{carve, carved};

/// The terms that are summed before they join the result.
const DEPTH: usize = 4096;

fn scratch_parts(m: usize, n: usize, k: usize) -> [usize; 2] {
    [m * k.min(DEPTH).next_multiple_of(WIDTH), m * n.next_multiple_of(WIDTH)]
}

pub fn scratch_floats(m: usize, n: usize, k: usize) -> usize {
    carved(scratch_parts(m.min(FEW_ROWS), n, k))
}

/// # Safety
/// As for [`Product::run_blocked`].
pub unsafe fn run(product: Product, isa: Isa, scratch: &mut [f32]) {
    // SAFETY: the caller's promise.
    unsafe {
        match product.b.dtype {
            DType::BF16 => run_on::<bf16>(product, isa, scratch),
            DType::F16 => run_on::<f16>(product, isa, scratch),
            _ => run_on::<f32>(product, isa, scratch),
        }
    }
}

/// # Safety
/// As for [`Product::run_blocked`], and `b` is made of `E`.
unsafe fn run_on<E: Element>(product: Product, isa: Isa, scratch: &mut [f32]) {
    let Product { m, n, k, a, b, c, add } = product;
    let ([factors, sums], _) = carve(scratch, scratch_parts(m, n, k));
    for first in (0..k).step_by(DEPTH) {
        let depth = DEPTH.min(k - first);
        let factors = &mut factors[..m * depth.next_multiple_of(WIDTH)];
        // In a transposed `a`, each element of a row lies in a line of its own.
        let run_len = if a.transposed { 1 } else { depth };
        for (row, factors) in factors.chunks_exact_mut(depth.next_multiple_of(WIDTH)).enumerate() {
            factors[depth..].fill(0.0);
            for (line, to) in factors[..depth].chunks_exact_mut(run_len).enumerate() {
                // SAFETY: the caller's promise.
                unsafe { a.at(row, first).read_into(isa, line, to) };
            }
        }
        // SAFETY: the caller's promise.
        let block = unsafe { Block::<E>::new(factors, b.at(first, 0), [depth, n], sums) };
        if b.transposed {
            simd::run(isa, ByColumns(block))
        } else {
            simd::run(isa, ByRows(block))
        }
        for (row, sums) in sums.chunks_exact(n.next_multiple_of(WIDTH)).enumerate() {
            // SAFETY: the caller's promise.
            let results: &mut [f32] = unsafe { c.line_start(row).slice_mut(n) };
            if add || first > 0 {
                results.iter_mut().zip(sums).for_each(|(result, sum)| *result += sum);
            } else {
                results.copy_from_slice(&sums[..n]);
            }
        }
    }
}
