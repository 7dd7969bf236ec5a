//! The keys and values of the tokens that a model has already read.

use std::sync::Arc;

use rushlight::{DType, Device, Padding, Result, Tensor, Variable};

use crate::{Sizes, Tokens};

/// The attention keys and values of one sequence, from [`CausalLm::kv_cache`](crate::CausalLm::kv_cache).
///
/// Its buffers have a fixed size and its length is a run-time value, so reading one more token
/// replays the same plan each time.
pub struct KvCache {
    /// Keys and values for each layer, as `[rows, heads, capacity, head_size]`.
    layers: Vec<[Variable; 2]>,
    /// In a batch, the columns before each row's first token, so that all rows end in one column.
    pads: Option<(Arc<[usize]>, Tensor)>,
    capacity: usize,
    length: usize,
}

impl KvCache {
    /// It has a row for each of `pads`.
    pub(crate) fn new(
        sizes: Sizes,
        pads: &[usize],
        capacity: usize,
        dtype: DType,
        device: &Device,
    ) -> Result<Self> {
        let shape = [pads.len(), sizes.key_value_heads, capacity, sizes.head_size];
        let buffer = || Variable::new(&Tensor::zeros(shape, dtype, device));
        let layers =
            (0..sizes.layers).map(|_| Ok([buffer()?, buffer()?])).collect::<Result<_>>()?;
        let columns = Vec::from_iter(pads.iter().map(|&pad| pad as i64));
        let pads = (pads != [0])
            .then(|| (pads.into(), Tensor::from_vec(columns, [pads.len(), 1], device)));
        Ok(Self { layers, pads, capacity, length: 0 })
    }

    /// What each token of a row takes.
    pub(crate) fn token_bytes(sizes: Sizes, dtype: DType) -> usize {
        2 * sizes.layers * sizes.key_value_heads * sizes.head_size * dtype.size()
    }

    pub(crate) fn is_full(&self) -> bool {
        self.length == self.capacity
    }

    /// Keeps what it holds in buffers of a larger `capacity`.
    pub(crate) fn grow(&mut self, capacity: usize) -> Result<()> {
        let widths = [[0, 0], [0, capacity - self.capacity]];
        for buffer in self.layers.as_flattened_mut() {
            *buffer = Variable::new(&buffer.tensor().pad(&widths, Padding::Constant(0.0)))?;
        }
        self.capacity = capacity;
        Ok(())
    }

    /// Takes the next positions for `ids`, which is `[rows, positions]`, in a model of this `context`.
    #[track_caller]
    pub(crate) fn advance(&mut self, ids: &Tensor, context: usize) -> (Tokens, CacheView<'_>) {
        let (start, capacity, count) = (self.length, self.capacity, ids.size(1));
        assert!(
            start + count <= capacity,
            "a KV cache for {capacity} tokens holds {start}, so it cannot take {count} more"
        );
        self.length += count;
        let tokens = match &self.pads {
            Some((pads, _)) => Tokens::aligned(ids, pads.clone(), start, context),
            None => Tokens::continuing(ids, start),
        };
        let pads = self.pads.as_ref().map(|(_, pads)| pads);
        (tokens, CacheView { layers: self.layers.iter(), pads, start })
    }
}

/// The cache as one forward pass sees it.
pub(crate) struct CacheView<'a> {
    /// Those that the pass has not reached.
    layers: std::slice::Iter<'a, [Variable; 2]>,
    /// `[rows, 1]`.
    pads: Option<&'a Tensor>,
    /// The column of the pass's first token.
    start: usize,
}

/// A layer's keys and values, and the range of them that each new token sees.
pub(crate) struct Stored {
    pub keys: Tensor,
    pub values: Tensor,
    pub starts: Tensor,
    pub ends: Tensor,
}

impl CacheView<'_> {
    /// Adds to the next layer. A lone prompt sees only itself, so nothing is returned for it.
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
        let (keys, values) = match (self.start, self.pads) {
            (0, None) => return None,
            (0, _) => (key.clone(), value.clone()),
            _ => (keys, values),
        };
        let ends = Tensor::arange(key.size(2), key.device()) + (self.start + 1);
        let mut starts = &ends - window.unwrap_or(keys.size(2));
        if let Some(pads) = self.pads {
            starts = starts.maximum(pads).minimum(&ends);
        }
        Some(Stored { keys, values, starts, ends })
    }
}
