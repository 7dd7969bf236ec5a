//! Recognises cross-entropy and its gradient in a kernel, as `expand` and the gradient's rule write them.

use smallvec::smallvec;

use super::remains::Remains;
use crate::kernel::{Access, Instr, Kernel, Operand, Store, StoreKind, Value};
use crate::layout::{Axes, Axis};
use crate::ops::{BinaryOp, ReduceOp, UnaryOp};
use crate::plan::{Action, FusedMatmul, Matmul, Matrix, Place};
use crate::{Class, DType, Literal};

/// A kernel that needs some logits only for their loss, for its gradient, or for both.
pub(super) struct Formula {
    whole: Remains,
    label: Value,
    loss: Option<Value>,
    gradient: Option<Gradient>,
}

#[derive(Clone, Copy)]
struct Gradient {
    /// Its position among the kernel's stores.
    store: usize,
    matrix: Matrix,
    /// What the loss of a row is weighted by.
    weight: Value,
}

impl Formula {
    /// That of `action`, if the result of `matmul` is its logits.
    pub fn of(action: &Action, matmul: &Matmul) -> Option<Formula> {
        use BinaryOp::{Add, Div, Eq, Mul, Sub};
        use Instr::{Binary, Reduce, Select, Unary};

        let Action::Kernel { kernel, places } = action else { return None };
        let Matmul { m, n, output, output_dtype, .. } = *matmul;
        if kernel.rows_per_block.is_some() {
            return None;
        }
        let find = |instr: Instr| kernel.find(&instr);
        let classes = || smallvec![Axis { size: n, stride: 1 }];
        let pitch_of = |operand: usize| {
            let Operand { dtype, access: Access { rows, cols }, .. } = &kernel.operands[operand];
            let [Axis { size, stride }] = rows[..] else { return None };
            (*dtype == output_dtype && size == m && *cols == classes()).then_some(stride)
        };
        let operand = places.iter().position(|&place| place == output.place)?;
        pitch_of(operand).filter(|&pitch| pitch == output.pitch)?;

        let logit = find(Instr::Load(operand))?;
        let access = Access { rows: Axes::new(), cols: classes() };
        let class = find(Instr::Index { offset: 0, access })?;
        let label = kernel.body.iter().find_map(|(_, instr)| match *instr {
            Binary(Eq, left, right) if left == class => Some(right),
            _ => None,
        })?;
        let Instr::Convert(checked, DType::I32) = kernel.body[label].1 else { return None };
        let Instr::CheckIndex { limit, .. } = kernel.body[checked].1 else { return None };
        let is_label = find(Binary(Eq, class, label))?;
        let max = find(Reduce(ReduceOp::Max, logit))?;
        let exponential = find(Unary(UnaryOp::Exp, find(Binary(Sub, logit, max))?))?;
        let sum = find(Reduce(ReduceOp::Sum, exponential))?;

        let loss = || {
            let zero = find(Instr::Const(Literal::float(0.0)))?;
            let picked = find(Reduce(ReduceOp::Sum, find(Select(is_label, logit, zero))?))?;
            find(Binary(Add, find(Binary(Sub, max, picked))?, find(Unary(UnaryOp::Log, sum))?))
        };
        let varies = kernel.varies_by_column();
        let gradient_of = |(number, store): (usize, &Store)| {
            let Select(_, at_label, _) = kernel.body[store.value].1 else { return None };
            let Binary(Sub, _, weight) = kernel.body[at_label].1 else { return None };
            let scaled = find(Binary(Mul, exponential, find(Binary(Div, weight, sum))?))?;
            let expected = find(Select(is_label, find(Binary(Sub, scaled, weight))?, scaled))?;
            let (place, pitch) = (places[store.operand], pitch_of(store.operand)?);
            let gradient =
                Gradient { store: number, matrix: Matrix { place, pitch, ..output }, weight };
            let is_gradient = store.kind == StoreKind::Element && store.value == expected;
            (is_gradient && !varies[weight]).then_some(gradient)
        };
        let gradient = kernel.stores.iter().enumerate().find_map(gradient_of);

        let whole = Remains { kernel: Kernel::clone(kernel), places: places.clone() };
        let formula = Formula { whole, label, loss: loss(), gradient };
        let nowhere = FusedMatmul::NOWHERE;
        let (labels, rest) = (formula.labels(nowhere), formula.rest([nowhere; 2], nowhere));
        let is_valid =
            labels.kernel.rows == 1 && (rest.kernel.rows == 1 || rest.kernel.reduces_rows());
        (limit == n && is_valid && !rest.places.contains(&output.place)).then_some(formula)
    }

    pub fn gradient(&self) -> Option<Matrix> {
        self.gradient.map(|gradient| gradient.matrix)
    }

    /// The kernel that stores each row's label `to` that place.
    pub fn labels(&self, to: Place) -> Remains {
        let mut labels = self.whole.clone();
        let operand = labels.add_column(DType::I32, to);
        labels.kernel.stores = vec![Store { kind: StoreKind::Row, operand, value: self.label }];
        labels.pruned()
    }

    /// The kernel that does all else, given the rows' losses and factors. In place of the gradient,
    /// it stores each factor times its row's weight.
    pub fn rest(&self, [losses, factors]: [Place; 2], weighted_factors: Place) -> Remains {
        let mut rest = self.whole.clone();
        let [losses, factors, operand] =
            [losses, factors, weighted_factors].map(|place| rest.add_column(DType::F32, place));
        let Kernel { body, stores, .. } = &mut rest.kernel;
        if let Some(loss) = self.loss {
            body[loss].1 = Instr::Load(losses);
        }
        if let Some(Gradient { store, weight, .. }) = self.gradient {
            let weighted = Instr::Binary(BinaryOp::Mul, weight, body.len());
            body.extend([(Class::F32, Instr::Load(factors)), (Class::F32, weighted)]);
            stores[store] = Store { kind: StoreKind::Row, operand, value: body.len() - 1 };
        }
        rest.pruned()
    }
}
