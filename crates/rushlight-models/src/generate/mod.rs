//! Continues a prompt, a token at a time.

mod cache;
mod sampler;

use std::ops::ControlFlow;

use rushlight::{DType, Error, ErrorKind, Result, Tensor};

pub(crate) use self::cache::CacheView;
pub use self::cache::KvCache;
use self::sampler::Sampler;
use crate::CausalLm;

/// Caches come in multiples of this, so that texts of much the same length share a plan.
const CACHE_STEP: usize = 64;

/// How [`CausalLm::generate`] continues a prompt.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct GenerateSettings {
    /// The most new tokens. 64 by default.
    pub max_tokens: usize,
    /// What the logits are divided by; 0 always takes the likeliest token. 0.7 by default.
    pub temperature: f64,
    /// Draws only from this many of the likeliest tokens; 0 is all. By default, what the model's
    /// `generation_config.json` says, or else all.
    pub top_k: Option<usize>,
    /// Draws only from the fewest likeliest tokens whose probabilities add up to this; 1 is all.
    /// By default, what the model says, or else all.
    pub top_p: Option<f64>,
    /// Above 1, holds back the tokens that are in the text already. By default, what the model
    /// says, or else 1.
    pub repetition_penalty: Option<f64>,
    /// The same seed gives the same text.
    pub seed: u64,
    /// The type to compute in. By default, the one that the device prefers.
    pub dtype: Option<DType>,
}

impl Default for GenerateSettings {
    fn default() -> Self {
        Self {
            max_tokens: 64,
            temperature: 0.7,
            top_k: None,
            top_p: None,
            repetition_penalty: None,
            seed: 0,
            dtype: None,
        }
    }
}

/// A prompt's continuation.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Generated {
    /// The new tokens, without the stop token.
    pub tokens: Vec<u32>,
    /// Why there are no more.
    pub stop: Stop,
}

/// Why generation ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stop {
    /// The model chose one of its end-of-text tokens.
    EndToken,
    /// [`GenerateSettings::max_tokens`] was reached.
    MaxTokens,
    /// The model cannot read a longer text.
    ContextFull,
    /// The caller of [`CausalLm::generate_streaming`] asked to stop.
    Interrupted,
}

impl CausalLm {
    /// Continues `prompt`, or the model's start token if it is empty. The model's mode and the
    /// device's random state are left as they were.
    pub fn generate(&self, prompt: &[u32], settings: &GenerateSettings) -> Result<Generated> {
        self.generate_streaming(prompt, settings, |_| ControlFlow::Continue(()))
    }

    /// [`generate`](Self::generate), with each token passed to `on_token` as soon as it is chosen.
    /// A [`TextStream`](crate::TextStream) turns them into text.
    pub fn generate_streaming(
        &self,
        prompt: &[u32],
        settings: &GenerateSettings,
        mut on_token: impl FnMut(u32) -> ControlFlow<()>,
    ) -> Result<Generated> {
        let config = self.config();
        let prompt = if prompt.is_empty() { config.generation.start.as_slice() } else { prompt };
        let (length, context) = (prompt.len(), config.context_length());
        let refuse = |message: String| Err(Error::new(ErrorKind::Invalid, message));
        if length == 0 {
            return refuse(
                "the prompt is empty and the model has no start token; give some text".into(),
            );
        }
        if length > context {
            return refuse(format!(
                "the prompt has {length} tokens, but the model reads at most {context}; shorten it"
            ));
        }
        let in_draws = config.generation.lacking_in_draws.filter(|_| settings.temperature > 0.0);
        if let Some(setting) = config.generation.lacking.or(in_draws) {
            let message = format!(
                "the model's generation config sets {setting}, which is not supported; remove it"
            );
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        config.check_tokens(prompt)?;
        let sampler = Sampler::new(settings, config, prompt)?;
        let dtype = match config.weights_dtype {
            DType::F32 => settings.dtype.unwrap_or_else(|| self.device().info().preferred_dtype()),
            narrow => narrow,
        };
        let limit = settings.max_tokens;
        self.inference(dtype, || self.decode(prompt, limit, sampler, dtype, &mut on_token))
    }

    fn decode(
        &self,
        prompt: &[u32],
        max_tokens: usize,
        mut sampler: Sampler,
        dtype: DType,
        on_token: &mut dyn FnMut(u32) -> ControlFlow<()>,
    ) -> Result<Generated> {
        // The last new token is never read, so it needs no position.
        let limit = max_tokens.min(self.config().context_length() + 1 - prompt.len());
        let capacity = prompt.len() + limit.saturating_sub(1);
        let mut cache = self.kv_cache(capacity.next_multiple_of(CACHE_STEP), dtype)?;
        let mut tokens = Vec::new();
        let mut unread: Vec<i64> = prompt.iter().map(|&id| id.into()).collect();
        while tokens.len() < limit {
            let logits = self.device().step(|| {
                let shape = [1, unread.len()];
                let ids = Tensor::from_vec(unread, shape, self.device());
                self.next_logits(&ids, &mut cache).to(DType::F32)
            })?;
            let token = sampler.choose(logits.to_vec()?)?;
            if self.config().generation.stop.contains(&token) {
                return Ok(Generated { tokens, stop: Stop::EndToken });
            }
            tokens.push(token);
            if on_token(token).is_break() {
                return Ok(Generated { tokens, stop: Stop::Interrupted });
            }
            unread = vec![token.into()];
        }
        let stop = if limit < max_tokens { Stop::ContextFull } else { Stop::MaxTokens };
        Ok(Generated { tokens, stop })
    }
}
