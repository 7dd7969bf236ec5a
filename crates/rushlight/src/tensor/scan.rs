//! Running sums and products.

use crate::{DType, Dim, Tensor};

/// Each element of a running sum adds up a block of this many, and then the blocks before it.
const BLOCK: usize = 16;

impl Tensor {
    /// The running sum along `dim`. Floats are summed in f32, and integers and booleans in `i64`.
    #[track_caller]
    pub fn cumsum(&self, dim: impl Dim) -> Tensor {
        let (wide, dtype) = self.accumulated();
        wide.running_sum(self.axis(dim)).to(dtype)
    }

    /// The running product along `dim`, in the types of [`Tensor::cumsum`].
    #[track_caller]
    pub fn cumprod(&self, dim: impl Dim) -> Tensor {
        let (axis, size) = (self.axis(dim), self.size(dim));
        let (mut products, dtype) = self.accumulated();
        let mut reach = 1;
        while reach < size {
            let parts = products.split(&[reach, size - reach], axis);
            let longer = &parts[1] * products.fixed_slice(axis, 0, size - reach);
            products = Tensor::cat(&[&parts[0], &longer], axis);
            reach *= 2;
        }
        products.to(dtype)
    }

    /// The product along `dim`, which stays as 1 if `keepdim`, in the types of [`Tensor::cumsum`].
    #[track_caller]
    pub fn prod_dim(&self, dim: impl Dim, keepdim: bool) -> Tensor {
        let axis = self.axis(dim);
        let (mut factors, dtype) = self.accumulated();
        while factors.size(axis) != 1 {
            let size = factors.size(axis);
            let halves =
                factors.extended(axis, size.max(1).next_multiple_of(2), 1.0).chunk(2, axis);
            factors = &halves[0] * &halves[1];
        }
        factors.to(dtype).keep_or_squeeze(&[axis], keepdim)
    }

    /// The product of all elements.
    #[track_caller]
    pub fn prod(&self) -> Tensor {
        self.reshape([self.numel()]).prod_dim(0, false)
    }

    /// This tensor in the type that it is accumulated in, and the type of the result.
    #[track_caller]
    fn accumulated(&self) -> (Tensor, DType) {
        if self.dtype().is_float() {
            (self.to(DType::F32), self.dtype())
        } else {
            (self.to(DType::I64), DType::I64)
        }
    }

    /// Recurses once for each power of [`BLOCK`] in the size.
    #[track_caller]
    fn running_sum(&self, axis: usize) -> Tensor {
        let size = self.size(axis);
        if size <= BLOCK {
            let terms = self.unsqueeze(axis);
            let ends = terms.lay_along(axis, &Tensor::arange(size, self.device()));
            // Not a product with a triangle of ones, which would turn an infinity into NaN.
            let counts = terms.positions_along(axis + 1).le(ends);
            return counts.select(terms, self.constant(0.0)).sum_dim(axis + 1, false);
        }
        let count = size.div_ceil(BLOCK);
        let blocks = self.extended(axis, count * BLOCK, 0.0).unflatten(axis, [count, BLOCK]);
        let totals = blocks.sum_dim(axis + 1, true).fixed_slice(axis, 0, count - 1);
        let nothing = self.constant(0.0).expand(totals.shape_with(axis, 1));
        let before = Tensor::cat(&[nothing, totals.running_sum(axis)], axis);
        (blocks.running_sum(axis + 1) + before).flatten(axis, axis + 1).fixed_slice(axis, 0, size)
    }

    /// This tensor, filled up to `size` along `axis` with `value`.
    #[track_caller]
    fn extended(&self, axis: usize, size: usize, value: f64) -> Tensor {
        let rest = self.constant(value).expand(self.shape_with(axis, size - self.size(axis)));
        Tensor::cat(&[self, &rest], axis)
    }
}
