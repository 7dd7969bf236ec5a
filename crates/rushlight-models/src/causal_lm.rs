//! A language model of any supported architecture.

use rushlight::{DType, Device, IGNORED_LABEL, Result, Tensor, no_grad};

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
        self.tempered_log_probs(tokens, 1.0)
    }

    /// The same for a model that draws its tokens at this `temperature`.
    #[track_caller]
    pub fn tempered_log_probs(&self, tokens: &Tokens, temperature: f64) -> Tensor {
        self.through_head(tokens, |mut head, states| {
            head.temperature = (temperature != 1.0).then_some(temperature);
            head.token_log_probs(states, &tokens.targets())
        })
    }

    /// `[scored]` in f32: KL(teacher ‖ self) of the two models' next tokens, or 0 where there is no
    /// target. The `teacher` gets no gradient, and only one chunk of each model's logits exists at a time.
    ///
    /// The two must number their tokens alike. Rows that only one table has are taken for padding.
    #[track_caller]
    pub fn token_divergences(&self, teacher: &CausalLm, tokens: &Tokens) -> Tensor {
        let shared = self.config().vocabulary_size().min(teacher.config().vocabulary_size());
        let log_probs = |logits: Tensor| {
            let unpadded = match logits.size(1) - shared {
                0 => logits,
                padding => logits.split(&[shared, padding], 1).swap_remove(0),
            };
            unpadded.to(DType::F32).log_softmax(1)
        };
        let taught = no_grad(|| teacher.states(tokens, None));
        let all = self.through_head(tokens, |head, states| {
            head.by_chunks([states, &taught], 2, |logits, taught| {
                let aim = no_grad(|| log_probs(teacher.compute(|| teacher.head().logits(taught))));
                (aim.exp() * (&aim - log_probs(logits))).sum_dim(1, false)
            })
        });
        tokens.targets().ne(IGNORED_LABEL).select(all, 0.0)
    }

    /// Minus the sum of [`token_log_probs`](Self::token_log_probs), which is faster to train on.
    ///
    /// If the config asks for a balancing loss and a gradient is tracked, that is added once for each target.
    #[track_caller]
    pub fn summed_loss(&self, tokens: &Tokens) -> Tensor {
        let (states, balance) = self.states_and_balance(tokens, None);
        let targets = tokens.targets();
        let loss = self.compute(|| self.head().summed_loss(&states, &targets));
        match balance {
            Some(balance) if loss.requires_grad() => {
                loss + balance.loss() * targets.ne(IGNORED_LABEL).to(DType::F32).sum()
            }
            _ => loss,
        }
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
