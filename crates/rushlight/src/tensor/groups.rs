//! Tokens that are sorted by the experts that they chose, and the products on them.

use rushlight_ir::graph::Op;
use rushlight_ir::library::{FourBits, GroupedProduct};

use crate::{DType, Tensor, custom_gradient};

/// A row for each choice of each token, in the order of the groups that were chosen.
///
/// No token is dropped, and the sizes of the groups stay on the device, so one plan serves all choices.
///
/// ```
/// use rushlight::{Groups, prelude::*};
///
/// let device = Device::cpu()?;
/// let (x, scores) = (Tensor::randn([5, 8], &device), Tensor::randn([5, 4], &device));
/// let groups = Groups::new(&scores.topk(2, 1, true).1, 4);
/// let experts = Tensor::randn([4, 3, 8], &device);
/// let rows = groups.spread(&x).grouped_linear(&experts, &groups);
/// assert_eq!(groups.combine(&(rows * groups.pick(&scores))).shape(), [5, 3]);
/// # Ok::<(), rushlight::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Groups {
    /// `[tokens, choices]`: each choice, and the row that it has.
    choices: Tensor,
    places: Tensor,
    /// `[rows, 1]`.
    tokens: Tensor,
    groups: Tensor,
    ends: Tensor,
}

impl Groups {
    /// From integers `[tokens, choices]`. One that is not below `count` fails the next read.
    ///
    /// # Panics
    /// If `choices` has another type or rank, or is empty.
    #[track_caller]
    pub fn new(choices: &Tensor, count: usize) -> Groups {
        let fits = choices.rank() == 2 && choices.dtype().is_integer();
        let rows = choices.numel();
        assert!(
            fits && count > 0 && (1..1 << 31).contains(&rows),
            "{choices:?} cannot choose among {count} groups"
        );
        let (choices, device) = (choices.checked_below(count), choices.device());
        let (groups, order) = choices.reshape([rows]).sort(0, false);
        let numbers = Tensor::arange(rows, device).unsqueeze(1);
        Groups {
            places: numbers.zeros_like().put_rows(&order, &numbers).reshape(choices.shape()),
            tokens: order.floor_divide(choices.size(1)).unsqueeze(1),
            ends: groups.searchsorted(&Tensor::arange(count, device), true).to(DType::I32),
            groups: groups.unsqueeze(1),
            choices,
        }
    }

    /// Maps `[tokens, width]` to `[rows, width]`: each row gets its token's vector.
    #[track_caller]
    pub fn spread(&self, x: &Tensor) -> Tensor {
        let tokens = self.choices.size(0);
        assert!(x.rank() == 2 && x.size(0) == tokens, "{x:?} is not of {tokens} tokens");
        let own = self.clone();
        custom_gradient([x], |[x]| x.pick(0, &self.tokens), move |_, _, g| [Some(own.combine(g))])
    }

    /// Maps `[rows, width]` to `[tokens, width]`: the sum of each token's rows, in f32 and in the order of its choices.
    #[track_caller]
    pub fn combine(&self, rows: &Tensor) -> Tensor {
        self.check_rows(rows);
        let own = self.clone();
        let sum = |[rows]: [&Tensor; 1]| {
            self.sum_over_choices(|choice| rows.pick(0, &self.places.fixed_slice(1, choice, 1)))
                .to(rows.dtype())
        };
        custom_gradient([rows], sum, move |_, _, g| [Some(own.spread(g))])
    }

    /// Maps `[tokens, groups]` to `[rows, 1]`: each row gets the entry of its token and its group.
    #[track_caller]
    pub fn pick(&self, table: &Tensor) -> Tensor {
        let shape = [self.choices.size(0), self.ends.numel()];
        assert!(table.shape() == shape, "{table:?} is not {shape:?}");
        let (own, places) =
            (self.clone(), &self.tokens * self.tokens.constant(shape[1] as f64) + &self.groups);
        // Each entry finds its own rows, which is far quicker than to scatter them.
        let by_table = move |[table]: [&Tensor; 1], _: &Tensor, g: &Tensor| {
            [Some(own.sum_over_choices(|choice| {
                let is_chosen = own.choices.fixed_slice(1, choice, 1).eq(table.positions_along(1));
                is_chosen.select(g.pick(0, &own.places.fixed_slice(1, choice, 1)), g.constant(0.0))
            }))]
        };
        custom_gradient(
            [table],
            |[table]| table.reshape([table.numel(), 1]).pick(0, &places),
            by_table,
        )
    }

    /// Maps `[groups, width]` to `[rows, width]`: each row gets its group's vector.
    #[track_caller]
    pub fn of_each_row(&self, table: &Tensor) -> Tensor {
        let count = self.ends.numel();
        assert!(table.rank() == 2 && table.size(0) == count, "{table:?} is not of {count} groups");
        table.pick(0, &self.groups)
    }

    #[track_caller]
    fn sum_over_choices(&self, term: impl Fn(usize) -> Tensor) -> Tensor {
        (1..self.choices.size(1))
            .fold(term(0).to(DType::F32), |sum, choice| sum + term(choice).to(DType::F32))
    }

    #[track_caller]
    fn check_rows(&self, x: &Tensor) {
        let rows = self.choices.numel();
        assert!(x.rank() == 2 && x.size(0) == rows, "{x:?} is not the {rows} rows of its groups");
    }

    /// `x` times a weight of this `shape`, whose operands are `parts`.
    #[track_caller]
    pub(crate) fn multiply(
        &self,
        x: &Tensor,
        shape: &[usize],
        four_bits: Option<FourBits>,
        parts: &[Tensor],
    ) -> Tensor {
        self.check_rows(x);
        x.check_float("a grouped product");
        let (rows, groups, inputs) = (x.size(0), self.ends.numel(), x.size(1));
        let fits =
            matches!(*shape, [count, (1..), width @ (1..)] if (count, width) == (groups, inputs));
        assert!(fits, "{groups} groups of {x:?} cannot be multiplied by {shape:?}");
        let (outputs, dtype) = (shape[1], x.dtype().ir());
        let op = GroupedProduct {
            rows,
            groups,
            inputs,
            outputs,
            dtype,
            is_turned: false,
            four_bits,
            further_inputs: 0,
        };
        Tensor::grouped_product(op, &self.ends, x, parts)
    }
}

impl Tensor {
    /// Multiplies each of the rows `[rows, inputs]` by the transposed matrix of its group, from a
    /// `weight` of `[groups, outputs, inputs]`.
    #[track_caller]
    pub fn grouped_linear(&self, weight: &Tensor, groups: &Groups) -> Tensor {
        let x = self.autocast();
        groups.multiply(&x, weight.shape(), None, &[weight.autocast().to(x.dtype())])
    }

    /// Records `op` on groups that stop at `ends`. The weight is one tensor, or its parts in four bits.
    #[track_caller]
    pub(crate) fn grouped_product(
        op: GroupedProduct,
        ends: &Tensor,
        x: &Tensor,
        weight: &[Tensor],
    ) -> Tensor {
        let args = Vec::from_iter([ends, x].into_iter().chain(weight));
        let shape = [op.rows, op.outputs][..].into();
        Tensor::record(Op::GroupedProduct(Box::new(op)), &args, shape, x.dtype())
    }
}
