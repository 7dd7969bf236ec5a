//! What a network of tokens implements, and the state of one pass through it.

use rushlight::nn::Module;
use rushlight::{AttentionOptions, Tensor, recompute, recompute_around_attention};

use crate::generate::CacheView;
use crate::heads::Head;
use crate::layers::attention::in_entries;
use crate::{ModelConfig, Savings, Tokens};

/// More would save little, beside what attention needs for the whole pass.
const MOST_TILES: usize = 16;
/// Multiples of this many rows keep a GPU's own tiles full.
const TILE_ROWS: usize = 128;

/// A network that turns tokens into states, with parameters under the names that its files have.
///
/// An [`Architecture`](crate::Architecture) builds one. Loading, saving, LoRA, packing, generation
/// and the trainer then work on it as on a built-in model.
pub trait Backbone: Module + Send + Sync {
    /// The states `[scored, width]` of the tokens that [`Tokens::scored`] picks.
    fn states(&self, tokens: &Tokens, pass: &mut Pass<'_>) -> Tensor;

    /// What turns those states into logits.
    fn head(&self) -> Head<'_>;
}

/// What the blocks of one forward pass share besides their tokens.
pub struct Pass<'a> {
    savings: Savings,
    /// How many of the coming blocks are recomputed.
    recomputed_blocks: usize,
    is_in_recomputed_block: bool,
    cache: Option<CacheView<'a>>,
}

impl<'a> Pass<'a> {
    pub(crate) fn new(config: &ModelConfig, tokens: &Tokens, cache: Option<CacheView<'a>>) -> Self {
        let savings = config.savings;
        // A network may have more blocks than attention layers.
        let blocks = if savings.spared_tokens == 0 { usize::MAX } else { config.blocks() };
        let recomputed_blocks = savings.recomputed_blocks(blocks, tokens.count());
        Pass { savings, recomputed_blocks, is_in_recomputed_block: false, cache }
    }

    /// Runs one block. Under the config's [`Savings`], the backward pass may compute it again.
    pub fn block(&mut self, forward: impl FnOnce(&mut Self) -> Tensor) -> Tensor {
        if self.recomputed_blocks == 0 {
            return forward(self);
        }
        self.recomputed_blocks -= 1;
        let was_inside = std::mem::replace(&mut self.is_in_recomputed_block, true);
        let result = if self.savings.keeps_attention {
            recompute_around_attention(|| forward(self))
        } else {
            recompute(|| forward(self))
        };
        self.is_in_recomputed_block = was_inside;
        result
    }

    /// Runs the part of a block that takes each token of `x` alone, through states that are `inner`
    /// wide. Under the config's [`Savings`], a long pass goes through it in tiles.
    pub fn by_tiles(
        &self,
        x: &Tensor,
        inner: usize,
        forward: impl Fn(&Tensor) -> Tensor,
    ) -> Tensor {
        let (count, most) = (x.size(0), self.savings.tile_elements.unwrap_or(usize::MAX));
        let tiles = count.saturating_mul(inner).div_ceil(most.max(1)).clamp(1, MOST_TILES);
        let rows = count.div_ceil(tiles).next_multiple_of(TILE_ROWS);
        if rows >= count {
            return forward(x);
        }
        let sizes = Vec::from_iter((0..count).step_by(rows).map(|at| rows.min(count - at)));
        let of_tile = |tile: &Tensor| {
            if self.is_in_recomputed_block { recompute(|| forward(tile)) } else { forward(tile) }
        };
        Tensor::cat(&Vec::from_iter(x.split(&sizes, 0).iter().map(of_tile)), 0)
    }

    /// Attention of each token to itself and to those before it in its row, at most `window` in all.
    ///
    /// Queries, keys and values are `[count, heads, head size]`, and the result is
    /// `[count, heads × head size]`. In generation, each call keeps its keys and values in the cache's
    /// next layer, and sees the earlier ones there.
    #[track_caller]
    pub fn attend_causally(
        &mut self,
        tokens: &Tokens,
        parts: [Tensor; 3],
        options: AttentionOptions,
        window: Option<usize>,
    ) -> Tensor {
        if let Some(cache) = &mut self.cache {
            return cache.attend(parts, options, window).flatten(1, 2);
        }
        let [query, key, value] = parts.map(|part| in_entries(&part, tokens));
        let options = options.causal(true).window(window.unwrap_or(usize::MAX));
        let options = tokens.within_rows(options, false);
        let mixed = query.attention(&key, &value, &options).transpose(1, 2);
        mixed.reshape([tokens.count(), query.size(1) * query.size(3)])
    }
}
