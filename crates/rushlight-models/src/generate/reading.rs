//! One pass of a model over tokens that continue what a cache holds.

use rushlight::{DType, Result, Tensor};

use super::cache::Cache;
use super::pages::PAGE_SIZE;
use super::pass::{Lists, Next, PassSizes, Piece, pack, unpack};
use crate::tokens::{Span, Spans};
use crate::{CausalLm, Tokens};

/// The attention keys and values of one sequence, from [`CausalLm::kv_cache`].
pub struct KvCache {
    cache: Cache,
    length: usize,
}

impl CausalLm {
    /// An empty cache in `dtype`, for one sequence of up to `capacity` tokens.
    pub fn kv_cache(&self, capacity: usize, dtype: DType) -> Result<KvCache> {
        let (model, pages) = (&*self.config().architecture, capacity.div_ceil(PAGE_SIZE));
        Ok(KvCache { cache: Cache::new(model, [pages, 1], dtype, self.device())?, length: 0 })
    }

    /// Reads `ids` after what `cache` holds, as [`generate`](Self::generate) would, and returns the
    /// logits `[1, vocabulary]` of the token that follows them. A single id needs no new plan.
    ///
    /// # Panics
    ///
    /// If there is no id, or the cache or the model's context has no room for them.
    #[track_caller]
    pub fn next_logits(&self, ids: &[u32], cache: &mut KvCache) -> Tensor {
        let (start, end, width) = (cache.length, cache.length + ids.len(), cache.cache.pages());
        let fits = start < end && end <= self.config().context_length().min(width * PAGE_SIZE);
        assert!(fits, "a KV cache that holds {start} tokens cannot take {} more", ids.len());
        cache.length = end;
        let (ids, pages) = (Some(ids), &Vec::from_iter(0..width as u32));
        let pieces = [Piece {
            number: 0,
            positions: start..end,
            ids,
            text_length: end,
            next: Next::MoreOfPrompt,
            pages,
            state: 0,
        }];
        let keys = if end - start == 1 { 0 } else { end };
        let sizes = PassSizes { tokens: end - start, keys, rows: 1, width };
        let lists = unpack(&pack(&pieces, sizes, |_| 0, self.device()), sizes);
        self.read(&cache.cache, &lists, &pieces)
    }

    /// The logits `[rows, vocabulary]` after each piece. In decoding, nothing depends on `pieces`.
    #[track_caller]
    pub(super) fn read(
        &self,
        cache: &Cache,
        lists: &Lists<Tensor>,
        pieces: &[Piece<'_>],
    ) -> Tensor {
        let tokens = if lists.key_slots.numel() == 0 {
            let drawn = cache.ids.tensor().index_select(0, &lists.slots.maximum(0)).squeeze(1);
            let below = (lists.pages.size(1) * PAGE_SIZE).min(self.config().context_length());
            let ids = lists.ids.lt(0).select(drawn, &lists.ids);
            Tokens::continuing(&ids, &lists.positions, Spans::LastBelow(below), None)
        } else {
            cache.ids.assign(&cache.ids.tensor().put_rows(&lists.slots, &lists.ids.unsqueeze(1)));
            let span = |it: &Piece<'_>| Span {
                positions: it.positions.clone(),
                text_length: it.text_length,
            };
            let spans = Spans::Listed(pieces.iter().map(span).collect());
            Tokens::continuing(&lists.ids, &lists.positions, spans, Some(&lists.lasts))
        };
        let states = self.states(&tokens, Some(cache.view(lists)));
        self.compute(|| self.head().logits(&states))
    }
}
