//! The keys, values and ids of the tokens that a model has read, in pages that are written in place.

use rushlight::{AttentionOptions, DType, Device, Result, Tensor, Variable};

use super::pages::PAGE_SIZE;
use super::pass::Lists;
use crate::Sizes;

pub(super) struct Cache {
    /// For each layer, `[slots, 2 × key heads × head size]`.
    layers: Vec<Variable>,
    /// `[slots, 1]`.
    pub ids: Variable,
}

impl Cache {
    pub fn new(sizes: Sizes, pages: usize, dtype: DType, device: &Device) -> Result<Self> {
        let buffer =
            |width, dtype| Variable::new(&Tensor::zeros([pages * PAGE_SIZE, width], dtype, device));
        let layers = (0..sizes.layers).map(|_| buffer(token_size(sizes), dtype));
        Ok(Self { layers: layers.collect::<Result<_>>()?, ids: buffer(1, DType::I32)? })
    }

    /// What a page takes in one layer.
    pub fn page_bytes(sizes: Sizes, dtype: DType) -> usize {
        PAGE_SIZE * token_size(sizes) * dtype.size()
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
        CacheView { layers: self.layers.iter(), lists }
    }
}

fn token_size(sizes: Sizes) -> usize {
    2 * sizes.key_value_heads * sizes.head_size
}

/// The cache as one pass sees it.
pub(crate) struct CacheView<'a> {
    /// Those that the pass has not reached.
    layers: std::slice::Iter<'a, Variable>,
    lists: &'a Lists<Tensor>,
}

impl CacheView<'_> {
    /// Adds the keys and values to the next layer, and attends to that. All is `[count, heads, head size]`.
    #[track_caller]
    pub fn attend(
        &mut self,
        parts: [Tensor; 3],
        options: AttentionOptions,
        window: Option<usize>,
    ) -> Tensor {
        let layer =
            self.layers.next().expect("the model attends more often than its sizes have layers");
        let Lists { slots, starts, ends, key_slots, lengths, pages, .. } = self.lists;
        let [query, key, value] = parts.map(|part| part.to(layer.dtype()));
        let (heads, size) = (key.size(1), key.size(2));
        let new = Tensor::cat(&[key, value].map(|part| part.flatten(1, 2)), 1);
        layer.assign(&layer.tensor().put_rows(slots, &new));
        let all = layer.tensor();
        if key_slots.numel() == 0 {
            let all = all.reshape([all.size(0) / PAGE_SIZE, PAGE_SIZE, 2, heads, size]);
            return query.paged_attention(
                &all,
                pages,
                lengths,
                &options.window(window.unwrap_or(usize::MAX)),
            );
        }
        // Many queries share each key of a prompt, so collecting the keys costs little beside
        // what the kernels of training gain.
        let seen = all.index_select(0, key_slots).reshape([key_slots.numel(), 2, heads, size]);
        let seen = seen.permute([1, 2, 0, 3]).chunk(2, 0);
        let starts = match window {
            Some(window) => starts.maximum(ends - window.min(key_slots.numel())),
            None => starts.clone(),
        };
        let query = query.transpose(0, 1).unsqueeze(0);
        query
            .attention(&seen[0], &seen[1], &options.ranges(&starts, ends))
            .squeeze(0)
            .transpose(0, 1)
    }
}
