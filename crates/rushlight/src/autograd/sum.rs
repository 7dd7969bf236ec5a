//! Adding up the gradients that reach one tensor.

use rushlight_ir::layout::Shape;
use rushlight_ir::ops::ReduceOp;
use smallvec::smallvec;

use crate::Tensor;

#[derive(Default)]
pub(super) struct GradientSum {
    whole: Option<Tensor>,
    /// Kept apart, so that the parts of a split are joined rather than each padded and added.
    slices: Vec<Slice>,
}

struct Slice {
    axis: usize,
    start: usize,
    gradient: Tensor,
}

impl GradientSum {
    pub fn add(&mut self, gradient: Tensor) {
        self.whole = Some(match self.whole.take() {
            Some(earlier) => earlier + gradient,
            None => gradient,
        });
    }

    pub fn add_slice(&mut self, axis: usize, start: usize, gradient: Tensor) {
        self.slices.push(Slice { axis, start, gradient });
    }

    /// The gradient of `tensor`.
    pub fn total(mut self, tensor: &Tensor) -> Option<Tensor> {
        let mut slices = std::mem::take(&mut self.slices);
        slices.sort_by_key(|slice| (slice.axis, slice.start));
        while let Some(&Slice { axis, .. }) = slices.first() {
            let zeros = |size| {
                Tensor::zeros(tensor.shape_with(axis, size), tensor.dtype(), tensor.device())
            };
            let (mut parts, mut end) = (Vec::new(), 0);
            slices.retain(|slice| {
                let overlaps = slice.axis != axis || slice.start < end;
                if !overlaps {
                    parts.extend([zeros(slice.start - end), slice.gradient.clone()]);
                    end = slice.start + slice.gradient.size(axis);
                }
                overlaps
            });
            parts.push(zeros(tensor.size(axis) - end));
            self.add(Tensor::cat(&parts, axis));
        }
        self.whole
    }
}

/// Sums `gradient` over the dimensions that broadcasting added to `shape`.
pub(super) fn sum_to(gradient: &Tensor, shape: &[usize]) -> Tensor {
    let mut padded: Shape = smallvec![1; gradient.rank() - shape.len()];
    padded.extend_from_slice(shape);
    if padded[..] == *gradient.shape() {
        return gradient.reshape(shape);
    }
    gradient.reduce(ReduceOp::Sum, padded).reshape(shape)
}
