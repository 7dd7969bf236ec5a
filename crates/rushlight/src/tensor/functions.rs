//! The functions of neural networks: norms, softmax, dropout and losses.

use rushlight_ir::Literal;
use rushlight_ir::graph::{self, Composite, Op};
use smallvec::smallvec;

use super::formula::Formula;
use crate::{DType, Dim, Tensor};

/// The label that cross-entropy leaves out, as in PyTorch.
pub const IGNORED_LABEL: i64 = graph::IGNORED_LABEL;

impl Tensor {
    /// Exponentials that sum to 1 along `dim`.
    #[track_caller]
    pub fn softmax(&self, dim: impl Dim) -> Tensor {
        self.formula("softmax", Composite::Softmax(self.axis(dim)), &[self])
    }

    /// The logarithm of [`Tensor::softmax`], without its underflow.
    #[track_caller]
    pub fn log_softmax(&self, dim: impl Dim) -> Tensor {
        self.formula("log_softmax", Composite::LogSoftmax(self.axis(dim)), &[self])
    }

    /// The last dimension brought to mean 0 and variance 1, then scaled and shifted.
    #[track_caller]
    pub fn layer_norm(&self, weight: Option<&Tensor>, bias: Option<&Tensor>, eps: f64) -> Tensor {
        if weight.is_none() && bias.is_some() {
            let ones = Tensor::ones([self.size(-1)], DType::F32, self.device());
            return self.layer_norm(Some(&ones), bias, eps);
        }
        self.normed("layer_norm", true, [weight, bias], eps)
    }

    /// The last dimension divided by its root mean square, then scaled.
    #[track_caller]
    pub fn rms_norm(&self, weight: Option<&Tensor>, eps: f64) -> Tensor {
        self.normed("rms_norm", false, [weight, None], eps)
    }

    /// Each of the `groups` of channels of `[batch, channels, ..]` brought to mean 0 and variance 1
    /// in each sample, then each channel scaled and shifted.
    #[track_caller]
    pub fn group_norm(
        &self,
        groups: usize,
        weight: Option<&Tensor>,
        bias: Option<&Tensor>,
        eps: f64,
    ) -> Tensor {
        let shape = self.shape();
        let fits = self.rank() >= 2 && groups > 0 && shape[1].is_multiple_of(groups);
        assert!(fits, "group_norm: the channels of {shape:?} do not make {groups} equal groups");
        for vector in [weight, bias].into_iter().flatten() {
            let fits = vector.shape() == [shape[1]];
            assert!(fits, "group_norm: the input is {shape:?}, a weight {:?}", vector.shape());
        }
        let (formula, x) = Formula::of("group_norm", self);
        let per_group = shape[1..].iter().product::<usize>() / groups;
        let mut y =
            x.reshape([shape[0], groups, per_group]).layer_norm(None, None, eps).reshape(shape);
        if let Some(weight) = weight {
            y = y * self.lay_along(1, weight);
        }
        if let Some(bias) = bias {
            y = y + self.lay_along(1, bias);
        }
        formula.gives(y)
    }

    /// Zeroes each element with probability `rate` and scales the rest to keep the mean.
    #[track_caller]
    pub fn dropout(&self, rate: f64) -> Tensor {
        self.check_float("dropout");
        assert!((0.0..=1.0).contains(&rate), "the dropout rate {rate} is not between 0 and 1");
        let scale = if rate < 1.0 { 1.0 / (1.0 - rate) } else { 0.0 };
        let kept = Tensor::rand(self.shape(), self.device()).ge(rate);
        kept.select(self * scale, self.constant(0.0))
    }

    /// The mean `f32` loss of logits `[.., classes]` against integer `labels` `[..]`.
    ///
    /// Labels equal to [`IGNORED_LABEL`] do not count; if all are, the loss is NaN and the gradient
    /// is 0. Any other label out of range fails the next read.
    #[track_caller]
    pub fn cross_entropy(&self, labels: &Tensor) -> Tensor {
        let losses = self.cross_entropy_per_label(labels);
        losses.sum() / labels.to(DType::I64).is_scored().sum().to(DType::F32)
    }

    /// The `f32` loss at each label, which is 0 where the label is [`IGNORED_LABEL`].
    #[track_caller]
    pub fn cross_entropy_per_label(&self, labels: &Tensor) -> Tensor {
        self.check_labels("cross_entropy", labels);
        let rows = labels.numel();
        let args =
            [&self.reshape([rows, self.size(-1)]), &labels.to(DType::I64).reshape([rows, 1])];
        let op = Op::Composite(Composite::CrossEntropy);
        Tensor::record(op, &args, smallvec![rows, 1], DType::F32).reshape(labels.shape())
    }

    #[track_caller]
    pub(super) fn check_labels(&self, name: &str, labels: &Tensor) {
        self.check_float(name);
        assert!(labels.dtype().is_integer(), "labels must be integers, not {labels:?}");
        let fits = self.shape().split_last().is_some_and(|(&classes, rest)| {
            (1..=i32::MAX as usize).contains(&classes) && rest == labels.shape()
        });
        assert!(fits, "{name}: logits {:?}, labels {:?}", self.shape(), labels.shape());
    }

    /// Where these `i64` labels count.
    #[track_caller]
    pub(crate) fn is_scored(&self) -> Tensor {
        self.ne(self.constant(IGNORED_LABEL as f64))
    }

    /// `self * decay - step * m / (sqrt(v) * correction + eps)`, as one node.
    #[track_caller]
    pub(crate) fn adam_update(
        &self,
        m: &Tensor,
        v: &Tensor,
        decay: &Tensor,
        step: &Tensor,
        correction: &Tensor,
        eps: &Tensor,
    ) -> Tensor {
        let args = [self, m, v, decay, step, correction, eps];
        Tensor::map_over("adam_update", Op::Composite(Composite::AdamUpdate), &args, self.dtype())
    }

    #[track_caller]
    fn normed(&self, name: &str, centered: bool, affine: [Option<&Tensor>; 2], eps: f64) -> Tensor {
        let width = self.size(-1);
        let eps = Tensor::slot(Literal::float(eps as f32), self.device());
        let mut args = vec![self, &eps];
        for vector in affine.into_iter().flatten() {
            let fits = vector.shape() == [width];
            assert!(fits, "{name}: the input is {:?}, a weight {:?}", self.shape(), vector.shape());
            args.push(vector);
        }
        self.formula(name, Composite::Norm { centered }, &args)
    }

    /// Records a composite of floats that has this tensor's shape and type.
    #[track_caller]
    fn formula(&self, name: &str, composite: Composite, args: &[&Tensor]) -> Tensor {
        for arg in args {
            arg.check_float(name);
        }
        Tensor::record(Op::Composite(composite), args, self.own_shape(), self.dtype())
    }
}
