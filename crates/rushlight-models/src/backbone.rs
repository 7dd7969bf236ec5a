//! What a network of tokens implements, and the state of one pass through it.

use rushlight::nn::Module;
use rushlight::{AttentionOptions, Tensor};

use crate::Tokens;
use crate::generate::CacheView;
use crate::heads::Head;
use crate::layers::Recompute;
use crate::layers::attention::in_entries;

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
    pub(crate) recompute: Recompute,
    pub(crate) cache: Option<CacheView<'a>>,
}

impl Pass<'_> {
    /// Runs one block. Under [`ModelConfig::recompute`](crate::ModelConfig::recompute), the backward
    /// pass computes it again.
    pub fn block(&mut self, forward: impl FnOnce(&mut Self) -> Tensor) -> Tensor {
        self.recompute.block(|| forward(self))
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
        let [query, mut key, mut value] = parts.map(|part| in_entries(&part, tokens));
        let stored = self.cache.as_mut().and_then(|cache| cache.extend(&key, &value, window));
        let options = match (stored, window) {
            (Some(stored), _) => {
                (key, value) = (stored.keys, stored.values);
                options.ranges(&stored.starts, &stored.ends)
            }
            (None, Some(size)) => tokens.within_rows(options.causal(true).window(size), false),
            (None, None) => tokens.within_rows(options.causal(true), false),
        };
        let mixed = query.attention(&key, &value, &options).transpose(1, 2);
        mixed.reshape([tokens.count(), query.size(1) * query.size(3)])
    }
}
