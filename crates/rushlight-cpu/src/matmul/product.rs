//! One matrix product on one thread, in blocks that fit the caches.

use rushlight_ir::DType;

use super::micro::MicroKernels;
use super::pack::{GROUP, Panels};
use super::streaming::FEW_ROWS;
use super::vector;
use super::view::View;
use crate::isa::Isa;
use crate::memory::CACHE_LINE;
use crate::workers::{carve, carved};

/// The terms that are summed in registers before they join the result. This alone fixes the order
/// of a sum, so a product may be cut along `m` and `n` in any way.
const DEPTH: usize = 384;

/// The columns of `b` that are packed at once, to stay in the L2 cache.
const WIDTH: usize = 192;

/// How much of `a` and `c` stays in the L2 cache beside that.
const CACHED_FLOATS: usize = 32 << 10;

/// `c [m, n] = a [m, k] * b [k, n]`.
#[derive(Clone, Copy)]
pub struct Product {
    pub m: usize,
    pub n: usize,
    pub k: usize,
    pub a: View,
    pub b: View,
    /// f32, and not transposed.
    pub c: View,
    /// Whether the product is added to `c`.
    pub add: bool,
}

/// The scratch for any product with sizes up to these.
pub fn scratch_floats(isa: Isa, m: usize, n: usize, k: usize) -> usize {
    carved(scratch_parts(MicroKernels::of(isa), m, n, k)).max(vector::scratch_floats(m, n, k))
}

fn scratch_parts(micro: MicroKernels, m: usize, n: usize, k: usize) -> [usize; 3] {
    let (depth, width) = (k.min(DEPTH), n.min(WIDTH));
    let a = Panels::new(depth, micro.rows).floats(m);
    [a, Panels::new(depth, micro.cols).floats(width), GROUP * m.max(depth).max(width)]
}

impl Product {
    /// Takes the faster way for a few rows, whose sums have another order.
    ///
    /// # Safety
    /// As for [`Product::run_blocked`].
    pub unsafe fn run(self, isa: Isa, scratch: &mut [f32]) {
        // SAFETY: the caller's promise.
        unsafe {
            if self.m <= FEW_ROWS {
                vector::run(self, isa, scratch)
            } else {
                self.run_blocked(isa, scratch)
            }
        }
    }

    /// # Safety
    /// The matrices exist. Meanwhile nothing writes `a` or `b`, and nothing else uses `c`.
    pub unsafe fn run_blocked(self, isa: Isa, scratch: &mut [f32]) {
        let Product { m, n, k, .. } = self;
        let micro = MicroKernels::of(isa);
        let ([a_block, b_block, staging], _) = carve(scratch, scratch_parts(micro, m, n, k));
        for first in (0..k).step_by(DEPTH) {
            let depth = DEPTH.min(k - first);
            let add = self.add || first > 0;
            let panels = Panels::new(depth, micro.cols);
            // SAFETY: the caller's promise. Each block is a part of the product, with `b` packed.
            unsafe {
                let (a, a_step) = self.strips(isa, micro, first, depth, a_block, staging);
                for left in (0..n).step_by(WIDTH) {
                    let (n, b, c) =
                        (WIDTH.min(n - left), self.b.at(first, left), self.c.at(0, left));
                    panels.pack(isa, b, n, b_block, staging);
                    Product { m, n, k: depth, a, b, c, add }.run_tiles(micro, a_step, b_block);
                }
            }
        }
    }

    /// Multiplies each strip of `a`, which are `a_step` floats apart, by each of the `panels` of `b`.
    ///
    /// # Safety
    /// As for [`Product::run_blocked`], with `a` as [`Product::strips`] returns it.
    unsafe fn run_tiles(self, micro: MicroKernels, a_step: usize, panels: &[f32]) {
        let Product { m, n, k, mut a, c, add, .. } = self;
        let cached = m * (k + n) <= CACHED_FLOATS;
        let strip_bytes = if cached { 0 } else { micro.rows * k * size_of::<f32>() };
        // Each tile of a strip prefetches an equal share of the next strip.
        let share = (strip_bytes / n.div_ceil(micro.cols)).next_multiple_of(CACHE_LINE);
        for row in (0..m).step_by(micro.rows) {
            let next = a.address.plus(a_step * size_of::<f32>());
            for (index, col) in (0..n).step_by(micro.cols).enumerate() {
                let (rows, cols) = (micro.rows.min(m - row), micro.cols.min(n - col));
                let (tile, ahead) = (c.at(row, col), (next.plus(index * share), share));
                // A panel has `k` floats for each of its columns, so this one starts at `col * k`.
                // SAFETY: the tile lies in `c`, and the strip has as many rows.
                unsafe { micro.multiply([rows, cols, k], a, &panels[col * k..], tile, add, ahead) };
            }
            a.address = next;
        }
    }

    /// Readies `depth` columns of `a` for the micro-kernels, which take a strip of rows at a time.
    /// Returns the first strip, and the floats from one strip to the next.
    ///
    /// # Safety
    /// `a` exists and nothing writes it.
    unsafe fn strips(
        &self,
        isa: Isa,
        micro: MicroKernels,
        first: usize,
        depth: usize,
        block: &mut [f32],
        staging: &mut [f32],
    ) -> (View, usize) {
        let a = self.a.at(0, first);
        let compact = a.pitch <= DEPTH;
        if a.dtype == DType::F32 && (compact || !a.transposed && self.n <= WIDTH) {
            (a, micro.rows * a.strides().0)
        } else if a.transposed {
            let panels = Panels::new(depth, micro.rows);
            // SAFETY: the caller's promise.
            unsafe { panels.pack(isa, a.transpose(), self.m, block, staging) };
            (View::of(block, panels.pitch).transpose(), panels.stride())
        } else {
            for (row, to) in block.chunks_exact_mut(depth).take(self.m).enumerate() {
                // SAFETY: the caller's promise.
                unsafe { a.read_into(isa, row, to) };
            }
            (View::of(block, depth), micro.rows * depth)
        }
    }
}
