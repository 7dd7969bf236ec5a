//! The keys and values of the tokens that a model has already read.

use rushlight::{DType, Device, Result, Tensor, Variable};

use crate::Sizes;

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
    pub(crate) fn advance(&mut self, count: usize) -> CacheView<'_> {
        let (start, capacity) = (self.length, self.capacity);
        assert!(
            start + count <= capacity,
            "a KV cache for {capacity} tokens holds {start}, so it cannot take {count} more"
        );
        self.length += count;
        CacheView { layers: self.layers.iter(), start }
    }
}

/// The cache as one forward pass sees it.
pub(crate) struct CacheView<'a> {
    /// Those that the pass has not reached.
    layers: std::slice::Iter<'a, [Variable; 2]>,
    /// The position of the pass's first token.
    pub start: usize,
}

/// All of a layer's cache, and the range of it that each new token sees.
pub(crate) struct Stored {
    pub keys: Tensor,
    pub values: Tensor,
    pub starts: Tensor,
    pub ends: Tensor,
}

impl CacheView<'_> {
    /// Adds to the next layer. A prompt sees only itself, so nothing is returned for it.
    #[track_caller]
    pub fn extend(
        &mut self,
        key: &Tensor,
        value: &Tensor,
        window: Option<usize>,
    ) -> Option<Stored> {
        let [keys, values] =
            self.layers.next().expect("the model attends more often than its sizes have layers");
        let store = |buffer: &Variable, new: &Tensor| {
            let all = buffer.tensor().slice_scatter(&new.to(buffer.dtype()), 2, self.start);
            buffer.assign(&all);
            all.to(new.dtype())
        };
        let (keys, values) = (store(keys, key), store(values, value));
        (self.start > 0).then(|| {
            let ends = Tensor::arange(key.size(2), key.device()) + (self.start + 1);
            let starts = &ends - window.unwrap_or(keys.size(2));
            Stored { keys, values, starts, ends }
        })
    }
}
