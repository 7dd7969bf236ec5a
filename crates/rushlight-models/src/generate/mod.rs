//! Continues prompts, a token at a time.

mod answers;
mod cache;
mod engine;
mod limits;
mod pages;
mod pass;
mod reading;
mod request;
mod sampler;
mod scheduler;
mod states;

use std::ops::ControlFlow;

use rushlight::{DType, Device, Error, Result};

use self::answers::Answers;
pub(crate) use self::cache::{CacheView, CachedKeys};
use self::engine::Engine;
use self::pass::Next;
pub use self::reading::KvCache;
use self::request::Request;
use self::scheduler::Scheduler;
use crate::CausalLm;
use crate::random::random;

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
    /// A seed for each of the first prompts of [`CausalLm::generate_all`], so that its text does not
    /// depend on its place among them.
    pub seeds: Vec<u64>,
    /// The type to compute in. By default, the one that the device prefers.
    pub dtype: Option<DType>,
    /// The most prompts that [`CausalLm::generate_all`] continues at once, where memory allows. 256 by default.
    pub batch: usize,
    /// The bytes that the cache and the passes may take. By default, what is free on the device, which
    /// may then decide how prompts share passes, and so the rounding. `u64::MAX` plans nothing.
    pub memory: Option<u64>,
}

impl GenerateSettings {
    fn seed_of(&self, prompt: usize) -> u64 {
        self.seeds.get(prompt).copied().unwrap_or_else(|| random(self.seed, prompt as u64))
    }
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
            seeds: Vec::new(),
            dtype: None,
            batch: 256,
            memory: None,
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
    /// The stop token, if the model chose one.
    pub stop_token: Option<u32>,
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
        let mut result = None;
        let take = |_, generated| {
            result = Some(generated);
            Ok(())
        };
        self.generate_all(&[prompt], settings, |_, token| on_token(token), take)?;
        Ok(result.expect("each prompt has a result"))
    }

    /// Continues many prompts side by side, and hands `take` each one's number and result, in order.
    /// `on_token` gets each token with its prompt's number, and may end that prompt's text.
    ///
    /// A prompt's random numbers follow from the seed and its number, and not from its neighbours.
    /// Where the model's output is not finite, the error comes in that prompt's turn. Errors count
    /// the prompts from 1.
    pub fn generate_all(
        &self,
        prompts: &[impl AsRef<[u32]>],
        settings: &GenerateSettings,
        mut on_token: impl FnMut(usize, u32) -> ControlFlow<()>,
        mut take: impl FnMut(usize, Generated) -> Result<()>,
    ) -> Result<()> {
        let prompts = Vec::from_iter(prompts.iter().map(AsRef::as_ref));
        self.continue_all(&prompts, settings, &mut on_token, &mut take)
    }

    /// What [`generate_all`](Self::generate_all) takes of `device` beside the weights, for prompts of up
    /// to these `lengths`: the least [`memory`](GenerateSettings::memory) that will do, and the most
    /// that it has a use for. The model may be on the device's stand-in.
    pub fn generating_bytes(
        &self,
        lengths: &[usize],
        settings: &GenerateSettings,
        device: &Device,
    ) -> Result<[u64; 2]> {
        let ids = vec![0; lengths.iter().copied().max().unwrap_or(0)];
        let mut answers = Answers::new(self.config());
        let mut requests = Vec::new();
        for &length in lengths {
            requests.extend(answers.expect(&ids[..length], settings.max_tokens)?);
        }
        Ok(Engine::new(self, settings, &requests)?.needs(&requests, device)?.map(|it| it as u64))
    }

    fn continue_all(
        &self,
        prompts: &[&[u32]],
        settings: &GenerateSettings,
        on_token: &mut dyn FnMut(usize, u32) -> ControlFlow<()>,
        take: &mut dyn FnMut(usize, Generated) -> Result<()>,
    ) -> Result<()> {
        let mut answers = Answers::new(self.config());
        let about = |number: usize, error: Error| match prompts.len() {
            1 => error,
            _ => Error::new(error.kind(), format!("prompt {}: {error}", number + 1)),
        };
        let mut requests = Vec::new();
        for (number, prompt) in prompts.iter().enumerate() {
            requests.extend(
                answers
                    .expect(prompt, settings.max_tokens)
                    .map_err(|error| about(number, error))?,
            );
        }
        let mut take = |number, result: Result<Generated>| {
            take(number, result.map_err(|error| about(number, error))?)
        };
        self.serve(requests, settings, &mut answers, on_token, &mut take)?;

        let unfinished = answers.unfinished();
        if unfinished.is_empty() {
            return Ok(());
        }
        let again = unfinished.iter().map(|(number, prompt, most_tokens)| Request {
            number: *number,
            prompt,
            most_tokens: *most_tokens,
        });
        // Their draws are counted from 0 again.
        let anew = |&seed: &u64| random(seed, u64::MAX);
        let (seed, seeds) = (anew(&settings.seed), settings.seeds.iter().map(anew).collect());
        let settings = GenerateSettings { seed, seeds, ..settings.clone() };
        self.serve(again.collect(), &settings, &mut answers, on_token, &mut take)
    }

    fn serve(
        &self,
        requests: Vec<Request<'_>>,
        settings: &GenerateSettings,
        answers: &mut Answers<'_>,
        on_token: &mut dyn FnMut(usize, u32) -> ControlFlow<()>,
        take: &mut dyn FnMut(usize, Result<Generated>) -> Result<()>,
    ) -> Result<()> {
        let mut engine = Engine::new(self, settings, &requests)?;
        engine.take_cache(&requests)?;
        let mut scheduler = Scheduler::new(requests, engine.limits);
        // A GPU always has the next pass queued while the host looks at the tokens of the one before.
        let runs_ahead = self.device().info().backend() != "cpu";
        let mut queued = None;
        loop {
            let (pieces, pages) = scheduler.next_pass();
            let drawing = Vec::from_iter(
                pieces.iter().map(|it| matches!(it.next, Next::Draw(_)).then_some(it.number)),
            );
            let mut due = None;
            if !pieces.is_empty() {
                due = Some((drawing, engine.submit(&pieces, pages)?));
            }
            let is_last = due.is_none();
            if runs_ahead {
                std::mem::swap(&mut due, &mut queued);
            }
            if let Some((drawing, tokens)) = due {
                for (number, token) in drawing.into_iter().zip(tokens.to_vec::<i32>()?) {
                    let Some(number) = number else { continue };
                    match answers.add(number, token, on_token) {
                        Some(token) => scheduler.note(number, token),
                        None => scheduler.stop(number),
                    }
                }
            }
            while let Some((number, generated)) = answers.take_first() {
                take(number, generated)?;
            }
            if is_last {
                return Ok(());
            }
        }
    }

    fn generating_dtype(&self, settings: &GenerateSettings) -> DType {
        match self.config().weights_dtype {
            DType::F32 => settings.dtype.unwrap_or_else(|| self.device().info().preferred_dtype()),
            narrow => narrow,
        }
    }
}
