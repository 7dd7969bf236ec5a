//! Reductions that are formulas over the primitive ones.

use super::formula::Formula;
use crate::{DType, Dims, Tensor};

impl Tensor {
    /// The unbiased variance of all elements.
    #[track_caller]
    pub fn var(&self) -> Tensor {
        self.reshape([self.numel()]).var_dim(0, 1, false)
    }

    /// The square root of [`Tensor::var`].
    #[track_caller]
    pub fn std(&self) -> Tensor {
        self.reshape([self.numel()]).std_dim(0, 1, false)
    }

    /// The variance along `dims`, whose divisor is the count less `correction`.
    #[track_caller]
    pub fn var_dim(&self, dims: impl Dims, correction: usize, keepdim: bool) -> Tensor {
        let (formula, x) = Formula::of("var", self);
        let count: usize = dims.axes(self).iter().map(|&axis| self.size(axis)).product();
        // A second pass, since the mean of squares cancels when the mean is large.
        let squares = (&x - x.mean_dim(dims, true)).square().sum_dim(dims, keepdim);
        formula.gives(squares / x.constant(count.saturating_sub(correction) as f64))
    }

    /// The square root of [`Tensor::var_dim`]. Where it is 0, so is its gradient.
    #[track_caller]
    pub fn std_dim(&self, dims: impl Dims, correction: usize, keepdim: bool) -> Tensor {
        let (formula, x) = Formula::of("std", self);
        formula.gives(x.var_dim(dims, correction, keepdim).root_with_flat_zero())
    }

    /// The Euclidean length of all elements.
    #[track_caller]
    pub fn norm(&self) -> Tensor {
        self.reshape([self.numel()]).norm_dim(0, false)
    }

    /// The Euclidean length along `dims`. Where it is 0, so is its gradient.
    #[track_caller]
    pub fn norm_dim(&self, dims: impl Dims, keepdim: bool) -> Tensor {
        let (formula, x) = Formula::of("norm", self);
        formula.gives(x.square().sum_dim(dims, keepdim).root_with_flat_zero())
    }

    /// The tensor divided by its length along `dims`, or by `eps` if that is greater.
    #[track_caller]
    pub fn normalize(&self, dims: impl Dims, eps: f64) -> Tensor {
        let (formula, x) = Formula::of("normalize", self);
        formula.gives(&x / x.norm_dim(dims, true).maximum(eps))
    }

    /// The logarithm of the sum of the exponentials along `dims`, without overflow.
    #[track_caller]
    pub fn logsumexp(&self, dims: impl Dims, keepdim: bool) -> Tensor {
        let (formula, x) = Formula::of("logsumexp", self);
        let mut shift = x.constant(0.0);
        if self.numel() > 0 {
            let max = x.detach().max_dim(dims, true);
            shift = max.is_finite().select(max, shift);
        }
        let result = (x - &shift).exp().sum_dim(dims, true).log() + shift;
        formula.gives(result.keep_or_squeeze(&dims.axes(self), keepdim))
    }

    /// Whether any element is true, or not zero.
    #[track_caller]
    pub fn any(&self) -> Tensor {
        self.reshape([self.numel()]).any_dim(0, false)
    }

    /// [`Tensor::any`] along `dims`.
    #[track_caller]
    pub fn any_dim(&self, dims: impl Dims, keepdim: bool) -> Tensor {
        self.to(DType::Bool).sum_dim(dims, keepdim).to(DType::Bool)
    }

    /// Whether every element is true, or not zero.
    #[track_caller]
    pub fn all(&self) -> Tensor {
        self.reshape([self.numel()]).all_dim(0, false)
    }

    /// [`Tensor::all`] along `dims`.
    #[track_caller]
    pub fn all_dim(&self, dims: impl Dims, keepdim: bool) -> Tensor {
        !(!self.to(DType::Bool)).any_dim(dims, keepdim)
    }

    /// The square root, without its infinite slope at 0.
    #[track_caller]
    fn root_with_flat_zero(&self) -> Tensor {
        let is_zero = self.eq(self.constant(0.0));
        is_zero.select(self.constant(0.0), is_zero.select(self.constant(1.0), self).sqrt())
    }
}
