//! Queues the passes of many sequences on a device, within its memory.

use std::collections::HashMap;

use rushlight::{DType, Device, Error, ErrorKind, Readback, RepeatedStep, Result, Tensor};

use super::cache::Cache;
use super::limits::Limits;
use super::pages::PAGE_SIZE;
use super::pass::{PassSizes, Piece, pack, unpack};
use super::request::Request;
use super::sampler::Sampler;
use super::states::States;
use crate::{CausalLm, GenerateSettings};

/// The cache starts with room for this many new tokens in each row, since most answers are no longer.
const FIRST_ROOM: usize = 512;
/// Short texts all share one size of cache, and so their plans.
const FEWEST_PAGES: usize = 16;
/// Each size of cache needs plans, so it grows in few steps.
const GROWTH: usize = 4;
/// One prompt of up to this many tokens leaves nothing to plan.
const SHORT_PROMPT: usize = 256;
/// What a lookup can reach under WebGPU's default limits.
const LARGEST_WGPU_LAYER: usize = 512 << 20;
/// The states of linear attention may take one part in so many of the room.
const STATES_SHARE: usize = 3;
/// What a device of unknown size is taken to have free.
const ASSUMED_ROOM: usize = 2_000_000_000;

pub(super) struct Engine<'a> {
    model: &'a CausalLm,
    settings: &'a GenerateSettings,
    sampler: Sampler,
    dtype: DType,
    pub limits: Limits,
    cache: Cache,
    decoding: HashMap<PassSizes, RepeatedStep>,
}

impl<'a> Engine<'a> {
    /// It has no cache to speak of until it [takes one](Self::take_cache).
    pub fn new(
        model: &'a CausalLm,
        settings: &'a GenerateSettings,
        requests: &[Request<'_>],
    ) -> Result<Self> {
        let sampler = Sampler::new(settings, model.config())?;
        let dtype = model.generating_dtype(settings);
        let (device, architecture) = (model.device(), &*model.config().architecture);
        // The sampler counts through all logits with 32 bits.
        let batch = settings.batch.min(i32::MAX as usize / model.config().vocabulary_size());
        let shares_prompts = architecture.state_sizes().is_empty();
        let limits = Limits { shares_prompts, ..Limits::widest(requests, batch, device) };
        let cache = Cache::new(architecture, [1, 1], dtype, device)?;
        Ok(Self { model, settings, sampler, dtype, limits, cache, decoding: HashMap::new() })
    }

    /// Fits the limits to the memory, and makes the cache that `requests` start with.
    pub fn take_cache(&mut self, requests: &[Request<'_>]) -> Result<()> {
        self.limits.pages = self.fit_cache(requests)?.min(self.useful_pages(requests));
        let at_first = |request: &Request<'_>| request.pages_for(FIRST_ROOM);
        let pages: usize = requests.iter().take(self.limits.rows).map(at_first).sum();
        // Later prompts may be longer than the first.
        let pages = if requests.len() > self.limits.rows { pages + pages / 4 } else { pages };
        let pages = pages.next_power_of_two().max(FEWEST_PAGES).min(self.limits.pages).max(1);
        let architecture = &*self.model.config().architecture;
        self.cache =
            Cache::new(architecture, [pages, self.limits.rows], self.dtype, self.model.device())?;
        Ok(())
    }

    /// With so many pages, no sequence waits for any.
    fn useful_pages(&self, requests: &[Request<'_>]) -> usize {
        let mut needs = Vec::from_iter(requests.iter().map(|it| it.pages_for(it.most_tokens)));
        needs.sort_unstable();
        let most: usize = needs.iter().rev().take(self.limits.rows).sum();
        most.next_power_of_two().max(FEWEST_PAGES)
    }

    /// The least memory in which `requests` are served on `planner`, and the most that they take there.
    pub fn needs(&self, requests: &[Request<'_>], planner: &Device) -> Result<[usize; 2]> {
        let widths = self.model.config().architecture.cache_widths();
        let page: usize = Cache::page_bytes(&widths, self.dtype).iter().sum();
        let prompt = requests.iter().map(|it| it.prompt.len()).max().unwrap_or(1);
        let text = requests.iter().map(Request::positions).max().unwrap_or(1);
        let scratch = |limits: Limits| -> Result<usize> {
            let reading = limits.of_prompts(limits.prompt_tokens, limits.prompt_keys, prompt);
            let decoding = limits.of_decoding(limits.rows, text);
            Ok(self.scratch_bytes(reading, planner)?.max(self.scratch_bytes(decoding, planner)?))
        };
        let prompt_tokens = PAGE_SIZE.min(self.limits.prompt_tokens);
        let narrowest = Limits { rows: 1, prompt_tokens, prompt_keys: prompt, ..self.limits };
        // The passes may take half, and a sequence that runs alone has the cache grow by an eighth.
        let [state, _] = self.state_bytes();
        let least = 2 * scratch(narrowest)?.max(state + text.div_ceil(PAGE_SIZE) * page * 9 / 8);
        let most = scratch(self.limits)?
            + self.useful_pages(requests) * page
            + STATES_SHARE * state * self.limits.rows;
        Ok([least.min(most), most])
    }

    /// Queues a pass, for which the cache needs `pages`. The result has a token for each piece, or -1
    /// where the logits are not finite.
    pub fn submit(&mut self, pieces: &[Piece<'_>], pages: usize) -> Result<Readback> {
        if pages > self.cache.pages() {
            let usual = (GROWTH * self.cache.pages()).max(pages).min(self.limits.pages);
            self.cache.grow(if pages <= usual { usual } else { pages + pages / 8 })?;
        }
        let (device, sizes) = (self.model.device(), self.limits.sizes_for(pieces));
        let lists = pack(pieces, sizes, |number| self.settings.seed_of(number), device);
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
        let kept = lists.known.lt(0).select(tokens.maximum(0), &lists.known);
        ids.assign(&ids.tensor().put_rows(&lists.next_slots, &kept.unsqueeze(1)));
        tokens
    }

    fn state_bytes(&self) -> [usize; 2] {
        States::text_bytes(&self.model.config().architecture.state_sizes())
    }

    fn known_room(&self) -> Option<u64> {
        self.settings.memory.or_else(|| self.model.device().room_bytes())
    }

    fn room(&self) -> usize {
        let room = self.known_room();
        room.map_or(ASSUMED_ROOM, |bytes| usize::try_from(bytes).unwrap_or(usize::MAX))
    }

    /// The pages that there is room for beside the passes. A prompt that needs more is refused.
    fn fit_cache(&mut self, requests: &[Request<'_>]) -> Result<usize> {
        let longest = requests.iter().max_by_key(|request| request.prompt.len());
        let widths = self.model.config().architecture.cache_widths();
        let [of_all, of_layer] = Cache::page_bytes(&widths, self.dtype);
        let (mut room, [state, state_of_layer]) = (self.room() / 2, self.state_bytes());
        let is_wgpu = self.model.device().info().backend() == "wgpu";
        let in_layer =
            |bytes: usize| if is_wgpu { LARGEST_WGPU_LAYER / bytes.max(1) } else { usize::MAX };
        if let Some(texts) = (self.room() / STATES_SHARE).checked_div(state) {
            self.limits.rows =
                self.limits.rows.min(leading_bits(texts.min(in_layer(state_of_layer)))).max(1);
        }
        if let Some(longest) =
            longest.filter(|it| requests.len() > 1 || it.prompt.len() > SHORT_PROMPT)
            && self.settings.memory != Some(u64::MAX)
        {
            let (scratch, free) = (self.fit_passes(requests, longest.prompt.len())?, self.room());
            let needed = (longest.pages_for(1) * of_all + state).saturating_add(scratch);
            if needed > free && self.known_room().is_some() {
                let (number, tokens) = (longest.number + 1, longest.prompt.len());
                let [needed, free] = [needed, free].map(|bytes| bytes as f64 / 1e6);
                let message = format!(
                    "prompt {number} has {tokens} tokens, which take {needed:.1} MB to read, but {free:.1} MB are free"
                );
                return Err(Error::new(ErrorKind::OutOfMemory, message));
            }
            room = free.saturating_sub(scratch);
        }
        // While the cache grows, one layer exists twice.
        let pages =
            room.saturating_sub(self.limits.rows * state) / (of_all + of_layer).max(1) / 16 * 15;
        Ok(leading_bits(pages.min(in_layer(of_layer)).min(i32::MAX as usize / PAGE_SIZE)))
    }

    /// Shrinks the passes until their plans leave half of the room to the cache, and returns what they need.
    fn fit_passes(&mut self, requests: &[Request<'_>], prompt: usize) -> Result<usize> {
        let (half, device) = (self.room() / 2, self.model.device());
        // A list of pages for the whole limit would take room that mostly goes unused.
        let text =
            requests.iter().map(|it| it.pages_for(FIRST_ROOM) * PAGE_SIZE).max().unwrap_or(0);
        let of_decoding = loop {
            let bytes =
                self.scratch_bytes(self.limits.of_decoding(self.limits.rows, text), device)?;
            if bytes <= half || self.limits.rows == 1 {
                break bytes;
            }
            self.limits.rows = self.limits.rows.next_power_of_two() / 2;
        };
        loop {
            let Limits { prompt_tokens, prompt_keys, .. } = self.limits;
            let bytes = self.scratch_bytes(
                self.limits.of_prompts(prompt_tokens, prompt_keys, prompt),
                device,
            )?;
            if bytes <= half || prompt_tokens <= PAGE_SIZE {
                return Ok(bytes.max(of_decoding));
            }
            self.limits.prompt_tokens /= 2;
            self.limits.prompt_keys = (prompt_keys / 2).max(prompt);
        }
    }

    fn scratch_bytes(&self, sizes: PassSizes, planner: &Device) -> Result<usize> {
        let device = self.model.device();
        let draft = device.draft(|| self.record(&pack(&[], sizes, |_| 0, device), sizes, &[]))?;
        let step = planner.plan(draft)?;
        // Two passes are under way, and a device may keep a copy of what each is given.
        Ok(usize::try_from(step.scratch_bytes() + 4 * step.passing_bytes()).unwrap_or(usize::MAX))
    }
}

/// Rounds down to three bits, so that a little more or less room changes neither plans nor rounding.
fn leading_bits(count: usize) -> usize {
    let dropped = count.max(1).ilog2().saturating_sub(2);
    count >> dropped << dropped
}
