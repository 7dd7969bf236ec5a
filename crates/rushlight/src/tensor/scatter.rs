//! Writing and adding at positions that are known only when the step runs.
//!
//! Nothing here depends on the order in which threads run.

use rushlight_ir::graph::Op;

use super::operand::sealed::Value;
use crate::{DType, Dim, Operand, Result, Tensor};

impl Tensor {
    /// This tensor with each element of `source` at its place in `indices` along `dim`: the reverse
    /// of [`Tensor::gather`]. Of equal indices the last one wins, and alone gets a gradient.
    ///
    /// `source` broadcasts to the shape of `indices`. An index out of range fails the next read.
    #[track_caller]
    pub fn scatter(&self, dim: impl Dim, indices: &Tensor, source: impl Operand) -> Tensor {
        let axis = self.axis(dim);
        let (indices, source) = self.scattered("scatter", axis, indices, source);
        if indices.numel() == 0 {
            return self.clone();
        }
        let (sorted, order) = indices.sort(axis, false);
        let positions = self.positions_along(axis).expand(self.shape());
        let reached = sorted.count_before(axis, &positions, true);
        let last = (&reached - reached.constant(1.0)).maximum(reached.constant(0.0));
        let is_hit = sorted.pick(axis, &last).eq(positions);
        is_hit.select(source.pick(axis, &order.pick(axis, &last)), self)
    }

    /// Like [`Tensor::scatter`], but adds each element of `source` to what is there.
    #[track_caller]
    pub fn scatter_add(&self, dim: impl Dim, indices: &Tensor, source: impl Operand) -> Tensor {
        let axis = self.axis(dim);
        let (indices, source) = self.scattered("scatter_add", axis, indices, source);
        self.add_at(axis, &indices, &source)
    }

    /// This tensor with each slice of `source` along `dim` added to the slice that the
    /// one-dimensional `indices` name. An index out of range fails the next read.
    #[track_caller]
    pub fn index_add(&self, dim: impl Dim, indices: &Tensor, source: &Tensor) -> Tensor {
        let axis = self.axis(dim);
        let fits = indices.rank() == 1
            && *source.shape() == *self.shape_with(axis, indices.numel())
            && source.dtype() == self.dtype();
        assert!(fits, "cannot add {source:?} to {self:?} along {dim} at the indices {indices:?}");
        self.add_at(axis, &self.lay_along(axis, &self.checked_indices(axis, indices)), source)
    }

    /// This matrix with each row of `rows` in the place that the one-dimensional `indices` name.
    /// Assigned to the [`Variable`](crate::Variable) that it came from, it writes only those rows.
    ///
    /// A negative index puts nothing, and one past the end fails the next read. Equal indices must
    /// come with equal rows.
    #[track_caller]
    pub fn put_rows(&self, indices: &Tensor, rows: &Tensor) -> Tensor {
        let fits = (self.rank(), indices.rank()) == (2, 1)
            && self.size(0) > 0
            && rows.shape() == [indices.numel(), self.size(1)]
            && rows.dtype() == self.dtype();
        assert!(fits, "cannot put {rows:?} into {self:?} at the indices {indices:?}");
        let args = [self, &indices.narrow_indices(), rows];
        Tensor::record(Op::PutRows, &args, self.own_shape(), self.dtype())
    }

    /// These integers as `i32`. One that is too large for that stays too large for an index.
    #[track_caller]
    pub(super) fn narrow_indices(&self) -> Tensor {
        assert!(self.dtype().is_integer(), "indices must be integers, not {self:?}");
        if self.dtype() == DType::I32 {
            return self.clone();
        }
        let wide = self.to(DType::I64);
        let [least, most] = [i32::MIN, i32::MAX].map(|bound| wide.constant(bound.into()));
        wide.maximum(least).minimum(most).to(DType::I32)
    }

    /// A new last dimension of `classes` `i64` zeros, with a one at each of these indices. An index
    /// out of range fails the next read.
    #[track_caller]
    pub fn one_hot(&self, classes: usize) -> Tensor {
        let all = Tensor::arange(classes, self.device());
        all.checked_indices(0, self).unsqueeze(-1).eq(all).to(DType::I64)
    }

    /// The elements where the boolean `mask`, which broadcasts to this tensor's shape, is true.
    ///
    /// The result's size depends on the mask, so this waits for it, and each size needs a plan.
    #[track_caller]
    pub fn masked_select(&self, mask: &Tensor) -> Result<Tensor> {
        let fits = mask.dtype() == DType::Bool && mask.expands_to(self.shape());
        assert!(
            fits,
            "masked_select: the mask must be bool and fit {:?}, not {mask:?}",
            self.shape()
        );
        let chosen = (0i64..).zip(mask.expand(self.shape()).to_vec::<bool>()?);
        let positions = Vec::from_iter(chosen.filter_map(|(at, is_set)| is_set.then_some(at)));
        let count = positions.len();
        Ok(self
            .reshape([self.numel()])
            .pick(0, &Tensor::from_vec(positions, [count], self.device())))
    }

    /// The `f32` sums of `values` at `indices` along `axis`, in this tensor's shape. The indices are
    /// in range, and have either the values' shape or one element in every other dimension.
    #[track_caller]
    pub(crate) fn sums_at(&self, axis: usize, indices: &Tensor, values: &Tensor) -> Tensor {
        let (target, indices) = (self.axis_first(axis), indices.axis_first(axis));
        let values = values.to(DType::F32).axis_first(axis);
        let width = target.shape()[1..].iter().product();
        let (rows, indices, values) = if indices.shape()[1..].iter().all(|&size| size == 1) {
            (target.size(0), indices, values.reshape([values.size(0), width]))
        } else {
            let within_row = Tensor::arange(width, self.device()).reshape(target.shape_with(0, 1));
            let positions = &indices * indices.constant(width as f64) + within_row;
            (target.numel(), positions, values.reshape([values.numel(), 1]))
        };
        let zeros = Tensor::zeros([rows, values.size(1)], DType::F32, self.device());
        let args = [&zeros, &indices.reshape([values.size(0)]), &values];
        let sums = Tensor::record(Op::IndexAdd, &args, zeros.own_shape(), DType::F32);
        sums.reshape(target.shape()).axis_first(axis)
    }

    #[track_caller]
    fn axis_first(&self, axis: usize) -> Tensor {
        if axis == 0 { self.clone() } else { self.transpose(0, axis) }
    }

    #[track_caller]
    fn add_at(&self, axis: usize, indices: &Tensor, source: &Tensor) -> Tensor {
        self.check_number("adding at indices");
        if self.dtype().is_float() {
            return (self.to(DType::F32) + self.sums_at(axis, indices, source)).to(self.dtype());
        }
        // Integers must stay exact, so each sum is a difference of two running totals.
        let (sorted, order) = indices.expand(source.shape()).sort(axis, false);
        let zero = Tensor::zeros(self.shape_with(axis, 1), DType::I64, self.device());
        let totals = Tensor::cat(&[zero, source.pick(axis, &order).cumsum(axis)], axis);
        let positions = self.positions_along(axis).expand(self.shape());
        let before = totals.pick(axis, &sorted.count_before(axis, &positions, false));
        let through = totals.pick(axis, &sorted.count_before(axis, &positions, true));
        (self.to(DType::I64) + through - before).to(self.dtype())
    }

    /// The checked indices, and the source in their shape.
    #[track_caller]
    fn scattered(
        &self,
        name: &str,
        axis: usize,
        indices: &Tensor,
        source: impl Operand,
    ) -> (Tensor, Tensor) {
        let fits = indices.rank() == self.rank()
            && indices.shape_with(axis, 0) == self.shape_with(axis, 0);
        assert!(fits, "{name}: the indices {indices:?} do not fit {self:?} along dimension {axis}");
        let source = match source.value() {
            Value::Tensor(source) => {
                let fits = source.dtype() == self.dtype() && source.expands_to(indices.shape());
                assert!(
                    fits,
                    "{name}: {source:?} does not fit {self:?} and the indices {indices:?}"
                );
                source
            }
            Value::Float(number) => Tensor::full([], number, self.dtype(), self.device()),
            Value::Int(number) => Tensor::full([], number, self.dtype(), self.device()),
        };
        (self.checked_indices(axis, indices), source.expand(indices.shape()))
    }
}
