//! A language model of any supported architecture.

use rushlight::{Device, Result, Tensor};

use crate::heads::LanguageHead;
use crate::model::wraps_model;
use crate::{Model, ModelConfig, ModelFiles, ModelKind, Tokens};

/// A model that predicts each next token, such as Llama, Qwen3 or Gemma.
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

    #[track_caller]
    fn through_head(
        &self,
        tokens: &Tokens,
        finish: impl FnOnce(LanguageHead<'_>, &Tensor) -> Tensor,
    ) -> Tensor {
        let states = self.states(tokens, None);
        self.compute(|| finish(self.head(), &states))
    }

    pub(crate) fn head(&self) -> LanguageHead<'_> {
        self.language_head().expect("its kind was checked")
    }
}
