//! A language model of any supported architecture.

use rushlight::{DType, Device, Result, Tensor};

use crate::heads::LanguageHead;
use crate::model::wraps_model;
use crate::{KvCache, Model, ModelConfig, ModelFiles, ModelKind, Tokens};

/// A model that predicts each next token, such as GPT-2, Llama, Mistral, Qwen2 or Qwen3.
pub struct CausalLm {
    model: Model,
}

wraps_model!(CausalLm, ModelKind::CausalLm);

impl CausalLm {
    /// The logits `[batch, positions, vocabulary]` of the token after each of `ids`, which is
    /// `[batch, positions]`. Rows may be padded on the right with any id.
    pub fn forward(&self, ids: &Tensor) -> Tensor {
        let logits = self.logits(&Tokens::even(ids, None));
        logits.reshape([ids.size(0), ids.size(1), logits.size(1)])
    }

    /// The logits `[scored, vocabulary]` of the token after each scored one.
    #[track_caller]
    pub fn logits(&self, tokens: &Tokens) -> Tensor {
        self.through_head(tokens, |head, states| head.logits(states))
    }

    /// `[scored]`: the log-probability of each target, or 0 where there is none. Any loss can be
    /// made of these without the logits ever existing whole.
    #[track_caller]
    pub fn token_log_probs(&self, tokens: &Tokens) -> Tensor {
        self.through_head(tokens, |head, states| head.token_log_probs(states, &tokens.targets()))
    }

    /// Minus the sum of [`token_log_probs`](Self::token_log_probs), which is faster to train on.
    #[track_caller]
    pub fn summed_loss(&self, tokens: &Tokens) -> Tensor {
        self.through_head(tokens, |head, states| head.summed_loss(states, &tokens.targets()))
    }

    /// An empty cache in `dtype`, for one sequence of up to `capacity` tokens.
    pub fn kv_cache(&self, capacity: usize, dtype: DType) -> Result<KvCache> {
        KvCache::new(self.config().architecture.sizes(), &[0], capacity, dtype, self.device())
    }

    /// Reads `ids`, which is `[1, positions]`, after what `cache` holds, and returns the logits
    /// `[1, vocabulary]` of the token that follows them.
    ///
    /// # Panics
    ///
    /// If the cache or the model's context has no room for them.
    #[track_caller]
    pub fn next_logits(&self, ids: &Tensor, cache: &mut KvCache) -> Tensor {
        let (tokens, cache) = cache.advance(ids, self.config().context_length());
        let (rows, count) = (ids.size(0), ids.size(1));
        let states = self.states(&tokens, Some(cache));
        let last = states.reshape([rows, count, states.size(1)]).narrow(1, count - 1, 1);
        self.compute(|| self.head().logits(&last.squeeze(1)))
    }

    #[track_caller]
    fn through_head(
        &self,
        tokens: &Tokens,
        finish: impl FnOnce(LanguageHead<'_>, &Tensor) -> Tensor,
    ) -> Tensor {
        let states = self.states(tokens, None);
        self.compute(|| finish(self.head(), &states))
    }

    fn head(&self) -> LanguageHead<'_> {
        self.language_head().expect("its kind was checked")
    }
}
