//! What linear attention keeps of each text in generation, in the place of keys and values.

use rushlight::{DType, DeltaRule, Device, Result, Tensor, Variable};

use super::pass::Lists;

/// f32 `[texts, size]` for each of the [sizes](crate::Architecture::state_sizes).
pub(super) struct States(Vec<Variable>);

impl States {
    pub fn new(sizes: &[usize], texts: usize, device: &Device) -> Result<Self> {
        let buffer = |&size| Variable::new(&Tensor::zeros([texts, size], DType::F32, device));
        sizes.iter().map(buffer).collect::<Result<_>>().map(Self)
    }

    /// What a text takes in all layers, and in the largest.
    pub fn text_bytes(sizes: &[usize]) -> [usize; 2] {
        [sizes.iter().sum(), sizes.iter().copied().max().unwrap_or(0)]
            .map(|size| size * DType::F32.size())
    }

    pub fn view<'a>(&'a self, lists: &'a Lists<Tensor>) -> StatesView<'a> {
        StatesView { layers: self.0.iter(), lists }
    }
}

/// The states as one pass sees them.
pub(crate) struct StatesView<'a> {
    /// Those that the pass has not reached.
    layers: std::slice::Iter<'a, Variable>,
    lists: &'a Lists<Tensor>,
}

impl<'a> StatesView<'a> {
    #[track_caller]
    fn next(&mut self, size: usize) -> &'a Variable {
        let layer = self.layers.next().filter(|layer| layer.shape()[1] == size);
        layer.expect("the model keeps other things than its state_sizes list")
    }

    #[track_caller]
    pub fn delta_rule(&mut self, rule: &DeltaRule) -> Tensor {
        let Lists { lasts, old_states, new_states, .. } = self.lists;
        let layer = self.next(rule.values.size(1) * rule.keys.size(2) * rule.values.size(2));
        let [output, states] = rule.continued(&layer.tensor(), &(lasts + 1), old_states);
        layer.assign(&layer.tensor().put_rows(new_states, &states));
        output
    }

    /// Returns what `x` had from 1 to `reach` tokens earlier, and keeps the last `reach` of each text.
    /// Before a text's start, that is anything.
    #[track_caller]
    pub fn recent(&mut self, x: &Tensor, reach: usize) -> Vec<Tensor> {
        let Lists { lasts, owners, offsets, old_states, new_states, .. } = self.lists;
        let (layer, rows, width) = (self.next(reach * x.size(1)), lasts.numel(), x.size(1));
        let kept =
            layer.tensor().index_select(0, &old_states.maximum(0)).reshape([rows * reach, width]);
        let all = Tensor::cat(&[kept.to(x.dtype()), x.clone()], 0);
        let own = Tensor::arange(x.size(0), x.device()).to(DType::I32) + rows * reach;
        // A token's place in `all`, or the one that it would have if its piece followed what was kept.
        let places = |distance: usize| {
            offsets.ge(distance).select(&own, (owners + 1) * reach + offsets) - distance
        };
        let of_last = Vec::from_iter(
            (0..reach).rev().map(|distance| places(distance).index_select(0, lasts)),
        );
        let latest = all
            .index_select(0, &Tensor::stack(&of_last, 1).flatten(0, 1))
            .reshape([rows, reach * width]);
        layer.assign(&layer.tensor().put_rows(new_states, &latest.to(DType::F32)));
        (1..=reach).map(|distance| all.index_select(0, &places(distance))).collect()
    }
}
