//! Queues the passes of many sequences on a device, within its memory.

use std::collections::HashMap;

use rushlight::{DType, Readback, RepeatedStep, Result, Tensor};

use super::cache::Cache;
use super::limits::Limits;
use super::pages::PAGE_SIZE;
use super::pass::{PassSizes, Piece, pack, unpack};
use super::sampler::Sampler;
use super::scheduler::Request;
use crate::CausalLm;

/// The cache starts with room for this many new tokens in each row, since most answers are no longer.
const FIRST_ROOM: usize = 512;
/// Short texts all share one size of cache, and so their plans.
const FEWEST_PAGES: usize = 16;
/// Each size of cache needs plans, so it grows in few steps.
const GROWTH: usize = 4;
/// One prompt of up to this many tokens leaves nothing to plan.
const SHORT_PROMPT: usize = 256;
/// What a device of unknown size is taken to have free.
const ASSUMED_ROOM: usize = 2_000_000_000;

pub(super) struct Engine<'a> {
    model: &'a CausalLm,
    sampler: Sampler,
    dtype: DType,
    pub limits: Limits,
    cache: Cache,
    decoding: HashMap<PassSizes, RepeatedStep>,
}

impl<'a> Engine<'a> {
    pub fn new(
        model: &'a CausalLm,
        sampler: Sampler,
        dtype: DType,
        requests: &[Request<'_>],
        batch: usize,
    ) -> Result<Self> {
        let (device, sizes) = (model.device(), model.config().architecture.sizes());
        // The sampler counts through all logits with 32 bits.
        let batch = batch.min(i32::MAX as usize / model.config().vocabulary_size());
        let (limits, cache) =
            (Limits::widest(requests, batch, device), Cache::new(sizes, 1, dtype, device)?);
        let mut engine = Self { model, sampler, dtype, limits, cache, decoding: HashMap::new() };
        let scratch = engine.fit_passes(requests)?;
        let fitting = engine.room().saturating_sub(scratch) / Cache::page_bytes(sizes, dtype);
        engine.limits.pages = leading_bits(fitting.min(i32::MAX as usize / PAGE_SIZE) / 16 * 15);

        let at_first = |it: &Request<'_>| {
            Request { most_tokens: it.most_tokens.min(FIRST_ROOM), ..*it }.most_pages()
        };
        let pages: usize = requests.iter().take(engine.limits.rows).map(at_first).sum();
        // Later prompts may be longer than the first.
        let pages = if requests.len() > engine.limits.rows { pages + pages / 4 } else { pages };
        let pages = pages.next_power_of_two().max(FEWEST_PAGES).min(engine.limits.pages).max(1);
        engine.cache = Cache::new(sizes, pages, dtype, device)?;
        Ok(engine)
    }

    /// Queues a pass, for which the cache needs `pages`. The result has a token for each piece, or -1
    /// where the logits are not finite.
    pub fn submit(
        &mut self,
        pieces: &[Piece<'_>],
        pages: usize,
        key: impl Fn(&Piece<'_>) -> u64,
    ) -> Result<Readback> {
        if pages > self.cache.pages() {
            self.decoding.clear();
            let usual = (GROWTH * self.cache.pages()).max(pages).min(self.limits.pages);
            self.cache.grow(if pages <= usual { usual } else { pages + pages / 8 })?;
        }
        let (device, sizes) = (self.model.device(), self.limits.sizes_for(pieces));
        let lists = pack(pieces, sizes, key, device);
        if sizes.keys > 0 {
            return device.step(|| self.record(&lists, sizes, pieces))?.read();
        }
        let mut step = self.decoding.remove(&sizes).unwrap_or_default();
        let tokens = step.run(&lists, |lists| self.record(lists, sizes, &[]))?;
        self.decoding.insert(sizes, step);
        tokens.read()
    }

    fn record(&self, lists: &Tensor, sizes: PassSizes, pieces: &[Piece<'_>]) -> Tensor {
        let (lists, ids) = (unpack(lists, sizes), &self.cache.ids);
        let logits =
            self.model.inference(self.dtype, || self.model.read(&self.cache, &lists, pieces));
        let tokens = self.sampler.choose(&logits, &lists, &ids.tensor());
        ids.assign(&ids.tensor().put_rows(&lists.next_slots, &tokens.maximum(0).unsqueeze(1)));
        tokens
    }

    fn room(&self) -> usize {
        let room = self.model.device().room_bytes();
        room.map_or(ASSUMED_ROOM, |bytes| usize::try_from(bytes).unwrap_or(usize::MAX))
    }

    /// Shrinks the passes until their plans leave half of the room to the cache, and returns what they need.
    fn fit_passes(&mut self, requests: &[Request<'_>]) -> Result<usize> {
        let half = self.room() / 2;
        let prompt = requests.iter().map(|request| request.prompt.len()).max().unwrap_or(0);
        let text = requests.iter().map(Request::positions).max().unwrap_or(0);
        if requests.len() <= 1 && prompt <= SHORT_PROMPT {
            return Ok(half);
        }
        let of_decoding = loop {
            let bytes = self.scratch_bytes(self.limits.of_decoding(self.limits.rows, text))?;
            if bytes <= half || self.limits.rows == 1 {
                break bytes;
            }
            self.limits.rows = self.limits.rows.next_power_of_two() / 2;
        };
        loop {
            let Limits { prompt_tokens, prompt_keys, .. } = self.limits;
            let bytes =
                self.scratch_bytes(self.limits.of_prompts(prompt_tokens, prompt_keys, prompt))?;
            if bytes <= half || prompt_tokens <= PAGE_SIZE {
                return Ok(bytes.max(of_decoding));
            }
            self.limits.prompt_tokens /= 2;
            self.limits.prompt_keys = (prompt_keys / 2).max(prompt);
        }
    }

    fn scratch_bytes(&self, sizes: PassSizes) -> Result<usize> {
        let device = self.model.device();
        let draft = device.draft(|| self.record(&pack(&[], sizes, |_| 0, device), sizes, &[]))?;
        let step = device.plan(draft)?;
        // Two passes are under way, and a device may keep a copy of what each is given.
        Ok(usize::try_from(step.scratch_bytes() + 4 * step.passing_bytes()).unwrap_or(usize::MAX))
    }
}

/// Rounds down to three bits, so that a little more or less room changes neither plans nor rounding.
fn leading_bits(count: usize) -> usize {
    let dropped = count.max(1).ilog2().saturating_sub(2);
    count >> dropped << dropped
}
