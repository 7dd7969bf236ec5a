//! The layouts that a matmul can read and write, and the addends that are worth taking in.

use crate::layout::{Axis, Layout};

/// A [`crate::plan::Matrix`] without its address.
#[derive(Clone, Copy)]
pub(super) struct MatrixStrides {
    pub transposed: bool,
    pub pitch: usize,
    pub batch_stride: usize,
}

impl MatrixStrides {
    /// The strides of `layout` as `[batch, rows, columns]`, if a matmul can take it.
    pub fn of(layout: &Layout, shape: [usize; 3]) -> Option<MatrixStrides> {
        let axes = layout.reshaped(&shape)?.axes;
        let lines = |transposed, outer: Axis, inner: Axis| {
            let pitch = if outer.size == 1 { inner.size } else { outer.stride };
            let batch_stride = if shape[0] == 1 { outer.size * pitch } else { axes[0].stride };
            let fits = (inner.size == 1 || inner.stride == 1) && pitch >= inner.size;
            fits.then_some(MatrixStrides { transposed, pitch, batch_stride })
        };
        lines(false, axes[1], axes[2]).or_else(|| lines(true, axes[2], axes[1]))
    }
}

/// Whether a product of `terms` terms is slight beside one of `other`, as an adapter's is beside
/// its layer's. The larger one then has the time to read the slight one's result, and adds it.
pub(super) fn is_slight_sum(terms: usize, other: usize) -> bool {
    4 * terms <= other
}
