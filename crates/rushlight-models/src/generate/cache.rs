//! The keys, values and ids of the tokens that a model has read, in pages that are written in place.

use rushlight::{AttentionOptions, DType, Device, Result, Tensor, Variable};

use super::pages::PAGE_SIZE;
use super::pass::Lists;
use super::states::{States, StatesView};
use crate::Architecture;
use crate::layers::attending::attend_in_ranges;

pub(super) struct Cache {
    /// `[slots, width]` for each of the [widths](crate::Architecture::cache_widths).
    layers: Vec<Variable>,
    /// `[slots, 1]`.
    pub ids: Variable,
    states: States,
}

impl Cache {
    pub fn new(
        model: &dyn Architecture,
        [pages, texts]: [usize; 2],
        dtype: DType,
        device: &Device,
    ) -> Result<Self> {
        let buffer =
            |width, dtype| Variable::new(&Tensor::zeros([pages * PAGE_SIZE, width], dtype, device));
        let layers = model.cache_widths().into_iter().map(|width| buffer(width, dtype));
        let states = States::new(&model.state_sizes(), texts, device)?;
        Ok(Self { layers: layers.collect::<Result<_>>()?, ids: buffer(1, DType::I32)?, states })
    }

    /// What a page takes in all layers, and in the widest.
    pub fn page_bytes(widths: &[usize], dtype: DType) -> [usize; 2] {
        let widest = widths.iter().copied().max().unwrap_or(0);
        [widths.iter().sum(), widest].map(|width| PAGE_SIZE * width * dtype.size())
    }

    pub fn pages(&self) -> usize {
        self.ids.shape()[0] / PAGE_SIZE
    }

    /// Keeps what it holds in more `pages`.
    pub fn grow(&self, pages: usize) -> Result<()> {
        let (added, device) = ((pages - self.pages()) * PAGE_SIZE, self.ids.device());
        for buffer in self.layers.iter().chain([&self.ids]) {
            let zeros = || Tensor::zeros([added, buffer.shape()[1]], buffer.dtype(), &device);
            buffer.replace(&Tensor::cat(&[buffer.tensor(), zeros()], 0))?;
            // The old buffer goes once the new one is filled.
            device.step(|| buffer.tensor())?;
        }
        Ok(())
    }

    pub fn view<'a>(&'a self, lists: &'a Lists<Tensor>) -> CacheView<'a> {
        CacheView { layers: self.layers.iter(), lists, states: self.states.view(lists) }
    }
}

/// The cache as one pass sees it.
pub(crate) struct CacheView<'a> {
    /// Those that the pass has not reached.
    layers: std::slice::Iter<'a, Variable>,
    lists: &'a Lists<Tensor>,
    pub states: StatesView<'a>,
}

/// One layer's keys and values, with what each of the pass's tokens sees of them.
pub(crate) enum CachedKeys {
    /// In decoding, they are read where they lie.
    Paged { all: Tensor, pages: Tensor, lengths: Tensor },
    /// Many queries share each key of a prompt, so collecting the keys costs little beside what the
    /// kernels of training gain.
    Collected { parts: Vec<Tensor>, ranges: [Tensor; 2] },
}

impl CacheView<'_> {
    /// Writes `[count, width]` into the next layer, and returns all of that.
    #[track_caller]
    fn keep(&mut self, new: &Tensor) -> Tensor {
        let layer = self.layers.next().filter(|layer| layer.shape()[1] == new.size(1));
        let layer = layer.expect("the model keeps other things than its cache_widths list");
        layer.assign(&layer.tensor().put_rows(&self.lists.slots, &new.to(layer.dtype())));
        layer.tensor()
    }

    /// Each part is `[count, heads, head size]`.
    #[track_caller]
    pub fn keep_keys(&mut self, parts: [Tensor; 2]) -> CachedKeys {
        let Lists { starts, ends, key_slots, lengths, pages, .. } = self.lists;
        let (heads, size) = (parts[0].size(1), parts[0].size(2));
        let dtype = self.layers.as_slice().first().map_or(DType::F32, Variable::dtype);
        let all = self.keep(&Tensor::cat(&parts.map(|part| part.to(dtype).flatten(1, 2)), 1));
        if key_slots.numel() == 0 {
            let all = all.reshape([all.size(0) / PAGE_SIZE, PAGE_SIZE, 2, heads, size]);
            return CachedKeys::Paged { all, pages: pages.clone(), lengths: lengths.clone() };
        }
        let seen = all.index_select(0, key_slots).reshape([key_slots.numel(), 2, heads, size]);
        let parts = seen.permute([1, 2, 0, 3]).chunk(2, 0);
        CachedKeys::Collected { parts, ranges: [starts.clone(), ends.clone()] }
    }

    /// Keeps `x`, and returns what was kept from 1 to `reach` tokens earlier. Before a text's start, that
    /// is any token's.
    #[track_caller]
    pub fn earlier(&mut self, x: &Tensor, reach: usize) -> Vec<Tensor> {
        let (all, Lists { positions, ends, key_slots, pages, .. }) = (self.keep(x), self.lists);
        let slots = |distance: usize| {
            if key_slots.numel() > 0 {
                return key_slots.index_select(0, &(ends - (distance + 1)).maximum(0));
            }
            let position = (positions - distance).maximum(0);
            let page = pages.gather(1, &position.floor_divide(PAGE_SIZE).unsqueeze(1)).squeeze(1);
            page * PAGE_SIZE + position.remainder(PAGE_SIZE)
        };
        (1..=reach).map(|distance| all.index_select(0, &slots(distance)).to(x.dtype())).collect()
    }
}

impl CachedKeys {
    /// Maps `[queries, heads, head size]` to `[queries, heads × head size]`. `pick` takes the queries'
    /// entries from those of all tokens of a pass of prompts.
    #[track_caller]
    pub fn attend(
        &self,
        query: &Tensor,
        pick: impl Fn(&Tensor) -> Tensor,
        options: AttentionOptions,
        window: Option<usize>,
    ) -> Tensor {
        match self {
            Self::Paged { all, pages, lengths } => {
                let options = options.window(window.unwrap_or(usize::MAX));
                query.to(all.dtype()).paged_attention(all, pages, lengths, &options).flatten(1, 2)
            }
            Self::Collected { parts, ranges } => {
                let (query, ranges) = (query.to(parts[0].dtype()), ranges.each_ref().map(pick));
                attend_in_ranges(&query, [&parts[0], &parts[1]], ranges, options, window)
            }
        }
    }
}
