//! What a network of tokens implements, and the state of one pass through it.

use rushlight::nn::Module;
use rushlight::{AttentionOptions, DeltaRule, Tensor, recompute, recompute_around_attention};

use crate::generate::{CacheView, CachedKeys};
use crate::heads::Head;
use crate::layers::Balance;
use crate::layers::attending::{attend_in_ranges, in_entries};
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
    pub(crate) balance: Option<Balance>,
}

/// The keys and values that a layer's queries see, from [`Pass::keep_keys`].
pub struct Keys(Held);

enum Held {
    /// Each is `[entries, heads, positions, head size]`.
    InPass([Tensor; 2]),
    Cached(CachedKeys),
}

impl<'a> Pass<'a> {
    pub(crate) fn new(config: &ModelConfig, tokens: &Tokens, cache: Option<CacheView<'a>>) -> Self {
        let savings = config.savings;
        // A network may have more blocks than its sizes tell.
        let blocks = if savings.spared_tokens == 0 { usize::MAX } else { config.blocks() };
        let recomputed_blocks = savings.recomputed_blocks(blocks, tokens.count());
        Pass { savings, recomputed_blocks, is_in_recomputed_block: false, cache, balance: None }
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
        self.by_tiles_of([x], inner, |[x]| forward(x))
    }

    /// The same with several tensors that have a row for each token.
    pub fn by_tiles_of<const N: usize>(
        &self,
        all: [&Tensor; N],
        inner: usize,
        forward: impl Fn([&Tensor; N]) -> Tensor,
    ) -> Tensor {
        let (count, most) = (all[0].size(0), self.savings.tile_elements.unwrap_or(usize::MAX));
        let tiles = count.saturating_mul(inner).div_ceil(most.max(1)).clamp(1, MOST_TILES);
        let rows = count.div_ceil(tiles).next_multiple_of(TILE_ROWS);
        if rows >= count {
            return forward(all);
        }
        let sizes = Vec::from_iter((0..count).step_by(rows).map(|at| rows.min(count - at)));
        let all = all.map(|x| x.split(&sizes, 0));
        let of_tile = |number: usize| {
            let tile = all.each_ref().map(|tiles| &tiles[number]);
            if self.is_in_recomputed_block { recompute(|| forward(tile)) } else { forward(tile) }
        };
        Tensor::cat(&Vec::from_iter((0..sizes.len()).map(of_tile)), 0)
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
        [query, key, value]: [Tensor; 3],
        options: AttentionOptions,
        window: Option<usize>,
    ) -> Tensor {
        let keys = self.keep_keys(tokens, [key, value]);
        self.attend(tokens, &query, &keys, options, window)
    }

    /// The first half of [`attend_causally`](Self::attend_causally), for keys and values that several layers share.
    #[track_caller]
    pub fn keep_keys(&mut self, tokens: &Tokens, parts: [Tensor; 2]) -> Keys {
        Keys(match &mut self.cache {
            Some(cache) => Held::Cached(cache.keep_keys(parts)),
            None => Held::InPass(parts.map(|part| in_entries(&part, tokens))),
        })
    }

    /// Its second half.
    #[track_caller]
    pub fn attend(
        &self,
        tokens: &Tokens,
        query: &Tensor,
        keys: &Keys,
        options: AttentionOptions,
        window: Option<usize>,
    ) -> Tensor {
        let [key, value] = match &keys.0 {
            Held::Cached(keys) => return keys.attend(query, Tensor::clone, options, window),
            Held::InPass(parts) => parts,
        };
        let options = options.causal(true).window(window.unwrap_or(usize::MAX));
        let mixed =
            in_entries(query, tokens).attention(key, value, &tokens.within_rows(options, false));
        mixed.transpose(1, 2).reshape([tokens.count(), query.size(1) * query.size(2)])
    }

    /// The same for the queries of the [scored](Tokens::scored) tokens alone. Once no later layer makes
    /// keys, no result depends on the others.
    #[track_caller]
    pub fn attend_from_scored(
        &self,
        tokens: &Tokens,
        query: &Tensor,
        keys: &Keys,
        options: AttentionOptions,
        window: Option<usize>,
    ) -> Tensor {
        let ([key, value], places) = match (&keys.0, tokens.places()) {
            (_, None) => return self.attend(tokens, query, keys, options, window),
            (Held::Cached(keys), _) => {
                return keys.attend(query, |all| tokens.scored(all), options, window);
            }
            (Held::InPass(parts), Some(places)) => (parts, places),
        };
        let [starts, ends] = tokens.row_bounds().map(|bound| tokens.scored(&bound));
        let ranges = [starts, ends.minimum(places + 1)];
        attend_in_ranges(query, [key, value], ranges, options, window)
    }

    /// For each distance from 1 to `reach`, the `[count, width]` that `x` has so many tokens earlier in
    /// each token's row, or zeros before its start. In generation, `x` goes into the cache's next layer.
    #[track_caller]
    pub fn earlier(&mut self, tokens: &Tokens, x: &Tensor, reach: usize) -> Vec<Tensor> {
        within_rows(self.cache.as_mut().map(|cache| cache.earlier(x, reach)), tokens, x, reach)
    }

    /// The same, but generation keeps only each text's last `reach` tokens, as its next state.
    #[track_caller]
    pub fn recent(&mut self, tokens: &Tokens, x: &Tensor, reach: usize) -> Vec<Tensor> {
        within_rows(
            self.cache.as_mut().map(|cache| cache.states.recent(x, reach)),
            tokens,
            x,
            reach,
        )
    }

    /// The output of `rule`, which starts afresh in each row. In generation, it keeps each text's next state.
    #[track_caller]
    pub fn delta_rule(&mut self, tokens: &Tokens, rule: &DeltaRule) -> Tensor {
        match &mut self.cache {
            Some(cache) => cache.states.delta_rule(rule),
            None => rule.scan(&tokens.positions().eq(0)),
        }
    }
}

/// What `x` has from 1 to `reach` tokens earlier in each token's row. A cache may have `found` those tokens.
#[track_caller]
fn within_rows(
    found: Option<Vec<Tensor>>,
    tokens: &Tokens,
    x: &Tensor,
    reach: usize,
) -> Vec<Tensor> {
    let shifted = found.unwrap_or_else(|| {
        let before = Tensor::zeros([reach, x.size(1)], x.dtype(), x.device());
        let padded = Tensor::cat(&[before, x.clone()], 0);
        let shifted =
            |distance| padded.split(&[reach - distance, x.size(0), distance], 0).swap_remove(1);
        (1..=reach).map(shifted).collect()
    });
    let positions = tokens.positions().unsqueeze(1);
    let within_row =
        |(distance, shifted): (usize, Tensor)| positions.ge(distance).select(shifted, 0.0);
    (1..).zip(shifted).map(within_row).collect()
}
