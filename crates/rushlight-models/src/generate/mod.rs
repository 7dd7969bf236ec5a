//! Continues prompts, a token at a time.

mod batch;
mod cache;
mod sampler;

use std::ops::ControlFlow;

use rushlight::{DType, Result};

use self::batch::Sequence;
pub(crate) use self::cache::CacheView;
pub use self::cache::KvCache;
use crate::CausalLm;
use crate::random::random;

/// So many batches of prompts are sorted by length together. Their results wait for each other.
const SORTED_BATCHES: usize = 8;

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
    /// Draws only from the tokens that are at least this share as likely as the likeliest. By default,
    /// what the model says, or else 0.
    pub min_p: Option<f64>,
    /// Above 1, holds back the tokens that are in the text already. By default, what the model
    /// says, or else 1.
    pub repetition_penalty: Option<f64>,
    /// The same seed gives the same text.
    pub seed: u64,
    /// The type to compute in. By default, the one that the device prefers.
    pub dtype: Option<DType>,
    /// The most prompts that [`CausalLm::generate_all`] continues at once. 32 by default.
    pub batch: usize,
}

impl Default for GenerateSettings {
    fn default() -> Self {
        Self {
            max_tokens: 64,
            temperature: 0.7,
            top_k: None,
            top_p: None,
            min_p: None,
            repetition_penalty: None,
            seed: 0,
            dtype: None,
            batch: 32,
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
        let mut rows = [Sequence::new(self, 0, prompt, settings, settings.seed)?];
        self.decode(&mut rows, self.generating_dtype(settings), &mut |_, token| on_token(token))?;
        let [row] = rows;
        Ok(row.finish().1)
    }

    /// Continues many prompts in batches, and hands `take` each one's number and result, in order.
    /// `on_token` gets each token with its prompt's number, and may end that prompt's text.
    ///
    /// A prompt's random numbers follow from the seed and its number, and not from its neighbours.
    pub fn generate_all(
        &self,
        prompts: &[impl AsRef<[u32]>],
        settings: &GenerateSettings,
        mut on_token: impl FnMut(usize, u32) -> ControlFlow<()>,
        mut take: impl FnMut(usize, Generated) -> Result<()>,
    ) -> Result<()> {
        let (dtype, batch) = (self.generating_dtype(settings), settings.batch.max(1));
        let size = batch.saturating_mul(SORTED_BATCHES);
        for (group, first) in prompts.chunks(size).zip((0..).step_by(size)) {
            let rows = group.iter().zip(first..).map(|(prompt, number)| {
                let seed = random(settings.seed, number as u64);
                Sequence::new(self, number, prompt.as_ref(), settings, seed)
            });
            let mut rows = rows.collect::<Result<Vec<_>>>()?;
            rows.sort_by_key(|row| std::cmp::Reverse(row.prompt.len()));
            let mut waiting = &mut rows[..];
            while let Some(longest) = waiting.first() {
                let count = self.rows_that_fit(longest, dtype).min(batch).min(waiting.len());
                let rows = waiting.split_off_mut(..count).expect("it has that many");
                self.decode(rows, dtype, &mut on_token)?;
            }
            let mut results = Vec::from_iter(rows.into_iter().map(Sequence::finish));
            results.sort_by_key(|&(number, _)| number);
            results.into_iter().try_for_each(|(number, result)| take(number, result))?;
        }
        Ok(())
    }

    fn generating_dtype(&self, settings: &GenerateSettings) -> DType {
        match self.config().weights_dtype {
            DType::F32 => settings.dtype.unwrap_or_else(|| self.device().info().preferred_dtype()),
            narrow => narrow,
        }
    }
}
