//! The micro-kernels of the `gemm` crates, which keep a small tile of the result in registers.
//!
//! Only these are used, not the driver around them: that one picks its blocks of `k` by shape and
//! cache size, so its sums would change with the way a matmul is shared among threads.

use gemm_common::microkernel::MicroKernelFn;
use gemm_f32::microkernel as kernels;

use super::view::View;
use crate::isa::{Family, Isa};

/// The kernels for one instruction set, by the vectors in a row of their tile and then by its rows.
#[derive(Clone, Copy)]
pub struct MicroKernels {
    table: &'static [MicroKernelFn<f32>],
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
            Family::Avx2 => MicroKernels::new(&kernels::fma::f32::UKR, 8),
            #[cfg(target_arch = "x86_64")]
            Family::Avx512 => MicroKernels::new(&kernels::avx512f::f32::UKR, 16),
        }
    }

    fn new<const ROWS: usize>(table: &'static [[MicroKernelFn<f32>; ROWS]], lanes: usize) -> Self {
        MicroKernels { table: table.as_flattened(), lanes, rows: ROWS, cols: table.len() * lanes }
    }

    /// Sets one tile `c` to `a * panel`, or adds that to it.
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
    ) {
        assert!(m <= self.rows && k * self.cols <= panel.len());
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
