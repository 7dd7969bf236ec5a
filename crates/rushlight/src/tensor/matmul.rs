//! Matrix products, and the casts that autocast puts before them.

use rushlight_ir::graph::Op;
use rushlight_ir::layout::{Shape, broadcast_shapes};

use crate::engine::node::{Kind, Recipe, Tracking};
use crate::scope::Scope;
use crate::{DType, Tensor};

impl Tensor {
    /// The matrix product over the last two dimensions, summed in f32. Leading dimensions
    /// broadcast, and a vector stands for a row on the left and a column on the right.
    #[track_caller]
    pub fn matmul(&self, other: &Tensor) -> Tensor {
        let (a, b) = (self.autocast(), other.autocast());
        a.check_float("matmul");
        assert!(a.dtype() == b.dtype(), "matmul mixes types: {a:?} and {b:?}");
        let Some(shape) = product_shape(a.shape(), b.shape()) else {
            panic!("matmul: cannot multiply {:?} by {:?}", a.shape(), b.shape());
        };
        let b = if b.rank() == 1 { b.unsqueeze(1) } else { b };
        let a = if a.rank() == 1 { a.unsqueeze(0) } else { a };
        // One large product is faster than a batch, and so is the gradient of the shared matrix.
        let a = if b.rank() == 2 { a.flatten(0, -2) } else { a };
        let batch = broadcast_shapes(leading(a.shape()), leading(b.shape())).unwrap_or_default();
        let of = |rows, cols| -> Shape { batch.iter().copied().chain([rows, cols]).collect() };
        let (m, k, n) = (a.size(-2), a.size(-1), b.size(-1));
        let args = [&a.expand(of(m, k)), &b.expand(of(k, n))];
        Tensor::record(Op::Matmul, &args, of(m, n), a.dtype()).reshape(shape)
    }

    /// `self * weightᵀ + bias`, for a weight of `[outputs, inputs]` and a bias of `[outputs]`.
    #[track_caller]
    pub fn linear(&self, weight: &Tensor, bias: Option<&Tensor>) -> Tensor {
        let fits = weight.rank() == 2 && self.shape().last() == weight.shape().last();
        assert!(fits, "linear: the input is {:?}, the weight {:?}", self.shape(), weight.shape());
        let product = self.matmul(&weight.autocast().t());
        let Some(bias) = bias else { return product };
        let fits = bias.shape() == &weight.shape()[..1];
        assert!(fits, "linear: the bias is {:?}, the weight {:?}", bias.shape(), weight.shape());
        product + bias.autocast()
    }

    /// This tensor in the type that [`autocast`](crate::autocast) has set, if any.
    #[track_caller]
    pub fn autocast(&self) -> Tensor {
        let dtype = Scope::current().autocast;
        if dtype == DType::F32 || dtype == self.dtype() || !self.dtype().is_float() {
            return self.clone();
        }
        match self.through_narrow_copy(dtype) {
            Some(copy) => copy,
            None => self.to(dtype),
        }
    }

    /// If this is a view of a parameter, the same view of the parameter's copy in `dtype`.
    #[track_caller]
    fn through_narrow_copy(&self, dtype: DType) -> Option<Tensor> {
        let mut views = Vec::new();
        let mut tensor = self.clone();
        let mut tracking = Tracking::Tracked;
        let mut copy = loop {
            let state = tensor.0.state();
            let (Recipe { kind, args }, own_tracking) = (state.recipe.clone()?, state.tracking);
            drop(state);
            if own_tracking == Tracking::Spent {
                return None;
            }
            tracking = tracking.min(own_tracking);
            match kind {
                Kind::Op(op @ (Op::Reshape | Op::Permute(_) | Op::Slice { .. })) => {
                    views.push((op, tensor.own_shape()));
                    tensor = args[0].clone();
                }
                Kind::Parameter(parameter) => {
                    let copy = parameter.upgrade()?.narrow_copy_of(&args[0], dtype)?;
                    break copy.alias(Kind::Parameter(parameter), tracking);
                }
                _ => return None,
            }
        };
        for (op, shape) in views.into_iter().rev() {
            copy = Tensor::record(op, &[&copy], shape, dtype);
        }
        Some(copy)
    }
}

fn leading(shape: &[usize]) -> &[usize] {
    &shape[..shape.len().saturating_sub(2)]
}

fn product_shape(a: &[usize], b: &[usize]) -> Option<Shape> {
    let inner = b.get(b.len().saturating_sub(2))?;
    if a.last() != Some(inner) {
        return None;
    }
    let mut shape = broadcast_shapes(leading(a), leading(b))?;
    if let [.., rows, _] = a {
        shape.push(*rows);
    }
    if let [.., _, cols] = b {
        shape.push(*cols);
    }
    Some(shape)
}
