//! Prompts that are continued together, each padded on the left so that all write one column of the cache.

use std::ops::ControlFlow;

use rushlight::{DType, Error, ErrorKind, Result, Tensor};

use super::sampler::Sampler;
use super::{GenerateSettings, Generated, KvCache, Stop};
use crate::CausalLm;

/// Caches come in multiples of this, so that texts of much the same length share a plan.
const CACHE_STEP: usize = 64;
/// A cache starts with room for this many new tokens, since most answers are short.
const FIRST_ROOM: usize = 128;
/// Each size of cache needs a plan, so it grows in few steps.
const GROWTH: usize = 4;
/// The prompts of a batch are padded to a multiple of this, so that batches share plans.
const PROMPT_STEP: usize = 16;
const MOST_PROMPT_TOKENS: usize = 8192;

/// A prompt, and what has been written after it.
pub(super) struct Sequence<'a> {
    number: usize,
    pub prompt: &'a [u32],
    sampler: Sampler,
    tokens: Vec<u32>,
    /// The most new tokens, and what it means to reach them.
    limit: (usize, Stop),
    stop: Option<Stop>,
}

impl<'a> Sequence<'a> {
    pub fn new(
        model: &'a CausalLm,
        number: usize,
        prompt: &'a [u32],
        settings: &GenerateSettings,
        seed: u64,
    ) -> Result<Self> {
        let config = model.config();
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
        let sampler = Sampler::new(&GenerateSettings { seed, ..settings.clone() }, config, prompt)?;
        // The last new token is never read, so it needs no position.
        let limit = match context + 1 - length {
            room if room < settings.max_tokens => (room, Stop::ContextFull),
            _ => (settings.max_tokens, Stop::MaxTokens),
        };
        let stop = (limit.0 == 0).then_some(limit.1);
        Ok(Self { number, prompt, sampler, tokens: Vec::new(), limit, stop })
    }

    fn write(
        &mut self,
        logits: &mut [f32],
        ends: &[u32],
        on_token: &mut dyn FnMut(usize, u32) -> ControlFlow<()>,
    ) -> Result<()> {
        let token = self.sampler.choose(logits)?;
        if ends.contains(&token) {
            self.stop = Some(Stop::EndToken);
            return Ok(());
        }
        self.tokens.push(token);
        if on_token(self.number, token).is_break() {
            self.stop = Some(Stop::Interrupted);
        } else if self.tokens.len() == self.limit.0 {
            self.stop = Some(self.limit.1);
        }
        Ok(())
    }

    pub fn finish(self) -> (usize, Generated) {
        (self.number, Generated { tokens: self.tokens, stop: self.stop.expect("it was decoded") })
    }
}

impl CausalLm {
    /// How many rows may go with `longest`. Their cache leaves half of the device's room to the rest.
    pub(super) fn rows_that_fit(&self, longest: &Sequence<'_>, dtype: DType) -> usize {
        let width = longest.prompt.len().next_multiple_of(PROMPT_STEP);
        let capacity = (width + longest.limit.0).next_multiple_of(CACHE_STEP);
        let bytes = capacity * KvCache::token_bytes(self.config().architecture.sizes(), dtype);
        let room = self.device().room_bytes().map_or(usize::MAX, |room| room as usize / 2);
        // A power of two, so that a little more or less room changes neither the plans nor the rounding.
        1 << (room / bytes.max(1)).min(MOST_PROMPT_TOKENS / width).max(1).ilog2()
    }

    /// Writes until each of `rows` has stopped.
    pub(super) fn decode(
        &self,
        rows: &mut [Sequence<'_>],
        dtype: DType,
        on_token: &mut dyn FnMut(usize, u32) -> ControlFlow<()>,
    ) -> Result<()> {
        let (config, device) = (self.config(), self.device());
        let longest = rows.iter().map(|row| row.prompt.len()).max().unwrap_or(0);
        let width = if rows.len() == 1 { longest } else { longest.next_multiple_of(PROMPT_STEP) };
        let pads = Vec::from_iter(rows.iter().map(|row| width - row.prompt.len()));
        let padded =
            rows.iter().zip(&pads).flat_map(|(row, &pad)| [&vec![0; pad], row.prompt].concat());
        let mut unread = Vec::from_iter(padded.map(i64::from));

        let most = rows.iter().map(|row| row.limit.0).max().unwrap_or(0).saturating_sub(1);
        let capacity = |room: usize| (width + room.min(most)).next_multiple_of(CACHE_STEP);
        let mut cache =
            KvCache::new(config.architecture.sizes(), &pads, capacity(FIRST_ROOM), dtype, device)?;
        for written in 0.. {
            if rows.iter().all(|row| row.stop.is_some()) {
                break;
            }
            if cache.is_full() {
                cache.grow(capacity(GROWTH * written))?;
            }
            let shape = [rows.len(), unread.len() / rows.len()];
            let logits = device.step(|| {
                let ids = Tensor::from_vec(unread, shape, device);
                self.inference(dtype, || self.next_logits(&ids, &mut cache).to(DType::F32))
            })?;
            let mut logits = logits.to_vec::<f32>()?;
            let size = logits.len() / rows.len();
            for (row, logits) in rows.iter_mut().zip(logits.chunks_mut(size)) {
                if row.stop.is_none() {
                    row.write(logits, &config.generation.stop, on_token)?;
                }
            }
            // A row that has stopped reads on, and nothing is made of it.
            unread = rows.iter().map(|row| row.tokens.last().map_or(0, |&id| id.into())).collect();
        }
        Ok(())
    }
}
