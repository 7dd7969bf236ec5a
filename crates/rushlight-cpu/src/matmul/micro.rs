//! The micro-kernels of the `gemm` crates, which keep a small tile of the result in registers.
//!
//! Only these are used, not the driver around them: that one picks its blocks of `k` by shape and
//! cache size, so its sums would change with the way a matmul is shared among threads.

use gemm_common::microkernel::MicroKernelFn;
use gemm_f32::microkernel as kernels;

use super::view::View;
use crate::isa::{Family, Isa};
use crate::memory::Address;

/// The kernels for one instruction set, by the vectors in a row of their tile and then by its rows.
#[derive(Clone, Copy)]
pub struct MicroKernels {
    table: &'static [MicroKernelFn<f32>],
    #[cfg(target_arch = "x86_64")]
    is_avx2: bool,
    /// A power of two.
    lanes: usize,
    /// The size of the largest tile.
    pub rows: usize,
    pub cols: usize,
}

impl MicroKernels {
    pub fn of(isa: Isa) -> MicroKernels {
        match isa.family() {
            #[cfg(target_arch = "aarch64")]
            Family::Baseline => MicroKernels::new(&kernels::neon::f32::UKR, 4),
            #[cfg(all(target_arch = "wasm32", target_feature = "simd128"))]
            Family::Baseline => MicroKernels::new(&kernels::simd128::f32::UKR, 4),
            #[cfg(not(any(
                target_arch = "aarch64",
                all(target_arch = "wasm32", target_feature = "simd128")
            )))]
            Family::Baseline => MicroKernels::new(&kernels::scalar::f32::UKR, 1),
            #[cfg(target_arch = "x86_64")]
            Family::Avx2 => {
                MicroKernels { is_avx2: true, ..MicroKernels::new(&kernels::fma::f32::UKR, 8) }
            }
            #[cfg(target_arch = "x86_64")]
            Family::Avx512 => MicroKernels::new(&kernels::avx512f::f32::UKR, 16),
        }
    }

    fn new<const ROWS: usize>(table: &'static [[MicroKernelFn<f32>; ROWS]], lanes: usize) -> Self {
        MicroKernels {
            table: table.as_flattened(),
            #[cfg(target_arch = "x86_64")]
            is_avx2: false,
            lanes,
            rows: ROWS,
            cols: table.len() * lanes,
        }
    }

    /// Sets one tile `c` to `a * panel`, or adds that to it. Meanwhile the tile and about `bytes`
    /// from `ahead` come into the cache. With 0, both are taken to be there.
    ///
    /// # Safety
    /// `a` is f32 `[m, k]` and `c` is f32 `[m, n]`, not transposed, and in use by nothing else.
    #[inline(always)]
    pub unsafe fn multiply(
        &self,
        [m, n, k]: [usize; 3],
        a: View,
        panel: &[f32],
        c: View,
        add: bool,
        (ahead, bytes): (Address, usize),
    ) {
        assert!(m <= self.rows && k * self.cols <= panel.len());
        #[cfg(target_arch = "x86_64")]
        if self.is_avx2 && super::avx2::suits(m, n, a) {
            // SAFETY: the processor has AVX2, and the caller promises the rest.
            return unsafe { super::avx2::multiply(k, a, panel, c, add, (ahead, bytes)) };
        }
        if bytes > 0 {
            // These arrive while the kernel works: it touches its tile only at the end.
            (0..m).for_each(|line| c.prefetch(line, n + 1));
            ahead.prefetch(bytes);
        }
        // This is `n.div_ceil(lanes)` without a division. The table starts at one vector and one
        // row.
        let vectors = (n + self.lanes - 1) >> self.lanes.trailing_zeros();
        let kernel = self.table[(vectors - 1) * self.rows + m - 1];
        let (row_stride, depth_stride) = a.strides();
        let (a, panel) = (a.address.0.cast(), panel.as_ptr());
        // The kernels are written for columns, so they are given the transposed problem.
        let [c_pitch, width, depth_stride, row_stride] =
            [c.pitch, self.cols, depth_stride, row_stride].map(|stride| stride as isize);
        // SAFETY: the processor has the kernel's instructions, the panel has `k` whole rows, and
        // the caller promises the rest.
        unsafe {
            #[rustfmt::skip]
            kernel(
                n, m, k, c.address.0.cast(), panel, a, c_pitch, 1, width, depth_stride, row_stride,
                1.0, 1.0, u8::from(add), false, false, false, panel,
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Which rows share a tile depends on the number of threads.
    #[test]
    fn a_whole_tile_has_the_bits_of_its_single_rows() {
        let values = |count| Vec::from_iter((0..count).map(|i| (i as f32).sin()));
        for micro in Isa::available().into_iter().map(MicroKernels::of) {
            let MicroKernels { rows, cols, .. } = micro;
            let packed = rows.next_power_of_two();
            for (k, add) in [(1, false), (7, true), (32, false), (101, false), (384, true)] {
                let (mut factors, panel) = (values(packed * (k + 3)), values(k * cols));
                let straight = View::of(&mut factors, k + 3);
                for a in [straight, View { pitch: packed, ..straight.transpose() }] {
                    let [whole, by_row] = [rows, 1].map(|m| {
                        let mut sums = values(rows * (cols + 1));
                        let c = View::of(&mut sums, cols + 1);
                        for row in (0..rows).step_by(m) {
                            let (a, c) = (a.at(row, 0), c.at(row, 0));
                            // SAFETY: both views lie within their vectors.
                            unsafe {
                                micro.multiply([m, cols, k], a, &panel, c, add, (a.address, 0))
                            };
                        }
                        Vec::from_iter(sums.into_iter().map(f32::to_bits))
                    });
                    assert_eq!(whole, by_row, "{k} terms in a tile of {rows} x {cols}");
                }
            }
        }
    }
}
