//! The keys and values of the tokens that a model has already read.

use rushlight::{AttentionOptions, DType, Device, Result, Tensor, Variable};

use crate::decoder::Sizes;

/// The attention keys and values of one sequence, from [`CausalLm::kv_cache`](crate::CausalLm::kv_cache).
///
/// Its buffers have a fixed size and its length is a run-time value, so reading one more token
/// replays the same plan each time.
pub struct KvCache {
    /// Keys and values for each layer, as `[1, heads, capacity, head_size]`.
    layers: Vec<[Variable; 2]>,
    capacity: usize,
    length: usize,
}

impl KvCache {
    pub(crate) fn new(
        sizes: Sizes,
        capacity: usize,
        dtype: DType,
        device: &Device,
    ) -> Result<Self> {
        let shape = [1, sizes.key_value_heads, capacity, sizes.head_size];
        let buffer = || Variable::new(&Tensor::zeros(shape, dtype, device));
        let layers =
            (0..sizes.layers).map(|_| Ok([buffer()?, buffer()?])).collect::<Result<_>>()?;
        Ok(Self { layers, capacity, length: 0 })
    }

    /// Takes the next `count` positions.
    #[track_caller]
    pub(crate) fn advance(&mut self, count: usize, device: &Device) -> CacheView<'_> {
        let (start, capacity) = (self.length, self.capacity);
        assert!(
            start + count <= capacity,
            "a KV cache for {capacity} tokens holds {start}, so it cannot take {count} more"
        );
        self.length += count;
        let queries = Tensor::arange(count, device).unsqueeze(1) + start as i64;
        let visible = Tensor::arange(capacity, device).le(&queries);
        CacheView { layers: &self.layers, start, visible }
    }
}

/// The cache as one forward pass sees it.
pub(crate) struct CacheView<'a> {
    layers: &'a [[Variable; 2]],
    start: usize,
    visible: Tensor,
}

impl CacheView<'_> {
    /// The position of the pass's first token.
    pub fn start(&self) -> usize {
        self.start
    }

    /// Stores `key` and `value`, and attends causally to all that the layer has stored.
    pub fn attend(
        &self,
        layer: usize,
        query: &Tensor,
        key: &Tensor,
        value: &Tensor,
        options: AttentionOptions,
    ) -> Tensor {
        let store = |buffer: &Variable, new: &Tensor| {
            let all = buffer.tensor().slice_scatter(&new.to(buffer.dtype()), 2, self.start);
            buffer.assign(&all);
            all.to(query.dtype())
        };
        let [keys, values] = &self.layers[layer];
        query.attention(&store(keys, key), &store(values, value), &options.mask(&self.visible))
    }
}
