//! Finds the fastest way in which a run fits its device, before any weight is read.

mod choice;
mod estimate;
mod ladder;
mod report;
#[cfg(test)]
mod sharded_tests;
#[cfg(test)]
mod tests;

use rushlight::comm::Launch;
use rushlight::{Device, PlannedStep, Result};
use rushlight_models::{ModelConfig, Room};
use serde::{Deserialize, Serialize};

pub(crate) use self::choice::Choice;
use self::estimate::{Estimate, Extent, Sketch};
use self::ladder::Ladder;
use self::report::Shortage;
use crate::Unit;
use crate::memory_plan::MemoryPlan;
use crate::passes::{Division, Packer, Share};
use crate::settings::{Sharded, Stepping};
use crate::step::OptimizerOnHost;
use crate::task::{Model, Set};

const ASSUMED_BYTES: u64 = rushlight::ASSUMED_MEMORY_BYTES as u64;
/// One part in so many of the host's free memory is left to the rest of the system.
const HOST_MARGIN: u64 = 10;
/// The least memory is named with one part in so many more, for what only the weights will tell.
const LEEWAY: u64 = 50;
/// How often the number of blocks to spare is guessed.
const GUESSES: usize = 3;

/// A run, as far as its memory goes.
#[derive(Clone, Copy)]
pub(crate) struct Demand<'a> {
    pub config: &'a ModelConfig,
    pub has_lora: bool,
    /// Whether the weights start at random.
    pub is_drawn: bool,
    pub stepping: Stepping,
    pub training: &'a Set,
    pub packer: &'a dyn Fn(Division) -> Packer,
    pub validation: Option<&'a Set>,
    /// `--batch`, and the rows of a step, over all ranks.
    pub batch: usize,
    pub rows: usize,
    pub recompute: Option<bool>,
    pub limit: Option<u64>,
    pub share: Share,
    pub sharded: Sharded,
    pub saves_checkpoints: bool,
    pub saves_model: bool,
    pub keeps_best: bool,
    /// For a grader, which sharded weights rule out.
    pub writes_answers: bool,
    /// That of the run that is resumed, which is kept if it can be.
    pub stored: Option<Division>,
    /// What the model's files take on the device beyond what its config tells.
    pub unforeseen: u64,
}

/// The memory that a run may take.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub(crate) struct Budget {
    /// For tensors and plans.
    pub room: u64,
    /// What the process has besides.
    taken: u64,
    /// The part of that which is no buffer. It is read once, since on the CPU planning adds to it.
    overhead: u64,
    /// `--memory`, if it is less than the device has.
    limit: Option<u64>,
    is_by_limit: bool,
    /// Whether the device may well have more.
    is_assumed: bool,
}

impl Budget {
    pub fn of(limit: Option<u64>, device: &Device) -> Self {
        let free = device.room_bytes();
        let overhead = device.overhead_bytes();
        let taken = overhead + device.stats().live_bytes();
        let limit = limit.filter(|&it| device.info().memory_bytes().is_none_or(|all| it < all));
        let allowed = limit.map(|limit| limit.saturating_sub(taken));
        let room = free.into_iter().chain(allowed).min();
        Self {
            room: room.unwrap_or(ASSUMED_BYTES.saturating_sub(taken)),
            taken,
            overhead,
            limit,
            is_by_limit: allowed.is_some() && room == allowed,
            is_assumed: room.is_none(),
        }
    }

    fn bytes(self) -> u64 {
        match self.limit {
            Some(limit) if self.is_by_limit => limit,
            _ => self.room + self.taken,
        }
    }

    /// About that, in a way that other programs' small changes leave alone.
    fn coarse_bytes(self) -> u64 {
        if self.is_by_limit { self.bytes() } else { 1 << self.bytes().max(1).ilog2() }
    }
}

/// A choice that fits, with what follows from it.
pub(crate) struct Planned {
    pub choice: Choice,
    pub packer: Packer,
    pub report: MemoryPlan,
    steps: Vec<(Option<Room>, PlannedStep)>,
    budget: Budget,
    model_bytes: u64,
    spare_bytes: u64,
}

impl Demand<'_> {
    /// The fastest choice that fits `device`, or an error that says what would.
    pub fn plan(&self, device: &Device) -> Result<Planned> {
        self.plan_within(Budget::of(self.limit, device), device)
    }

    /// The number of ranks that each weight is divided among.
    fn holders(&self) -> usize {
        if self.sharded == Sharded::Weights { self.share.ranks } else { 1 }
    }

    /// What follows from another rank's `choice`.
    pub fn adopt(&self, choice: Choice, budget: Budget, device: &Device) -> Result<Planned> {
        Search { demand: self, budget, device, tried: Vec::new(), on_host: None }
            .whatever_it_takes(choice)
    }

    fn can_shard(&self) -> bool {
        self.training.has_loss() && !self.writes_answers
    }

    /// This rank's part of what is free on its host.
    fn free_on_host(&self) -> Result<u64> {
        let launch = Launch::from_env().ok().flatten();
        let on_host = launch.map_or(usize::MAX, |it| it.local_size()).clamp(1, self.share.ranks);
        let free = Device::cpu()?.room_bytes();
        Ok(free.map_or(u64::MAX, |free| (free - free / HOST_MARGIN) / on_host as u64))
    }

    /// Whether it would fit with `--shard-weights`, if it could have that and has not.
    fn fits_if_sharded(&self, budget: Budget, device: &Device) -> Option<bool> {
        if self.share.ranks == 1 || self.sharded == Sharded::Weights || !self.can_shard() {
            return None;
        }
        let share = Share { in_step: true, ..self.share };
        let sharded = Demand { share, sharded: Sharded::Weights, stored: None, ..*self };
        Some(sharded.plan_within(budget, device).is_ok())
    }

    pub fn plan_within(&self, budget: Budget, device: &Device) -> Result<Planned> {
        let usual_tokens = (self.packer)(Division::default()).usual_tokens();
        let ladder =
            Ladder { demand: self, budget, can_offload: device.can_offload(), usual_tokens };
        let mut search = Search { demand: self, budget, device, tried: Vec::new(), on_host: None };
        // A model that is far too large even in four bits is not built, which might never end.
        let least = (self.config.parameter_estimate() / 2.0 / self.holders() as f64) as u64;
        let elsewhere = if ladder.can_offload { self.free_on_host()? } else { 0 };
        if !budget.is_assumed
            && least / 16 > budget.room.saturating_add(elsewhere).max(ASSUMED_BYTES)
        {
            return Err(Shortage::Device(least).error(self, budget, None, device));
        }
        let kept = self.stored.map(|division| ladder.within(division)).unwrap_or_default();
        let mut rungs = kept.into_iter().chain(ladder.all());
        if let Some(fit) = search.first_that_fits(rungs.by_ref().take(2))? {
            return search.spare_blocks(fit);
        }
        // If none of these fits, there is no need to climb.
        let leanest = ladder.leanest();
        if search.any_may_fit(&leanest)?
            && let Some(fit) = search.first_that_fits(rungs)?
        {
            return search.spare_blocks(fit);
        }
        if budget.is_assumed {
            return search
                .whatever_it_takes(ladder.within(ladder.undivided()).pop().expect("it has rungs"));
        }
        let batch = if ladder.may_divide() { None } else { search.smaller_batch(leanest[0])? };
        let shortage = match search.on_host {
            Some((needed, free)) => Shortage::Host { needed, free },
            None => {
                let least = search.least_need(&leanest)?;
                Shortage::Device(least.saturating_add(least / LEEWAY))
            }
        };
        Err(shortage.error(self, budget, batch, device))
    }
}

/// What answers that take from the `least` to the `most` bytes are limited to, where so many are `free`.
/// An `earlier` limit stays if it can, since the limit changes the rounding.
fn answer_bytes(earlier: Option<u64>, [least, most]: [u64; 2], free: u64) -> Option<u64> {
    // Three bits of it, so that other programs' small changes leave it alone.
    let dropped = free.max(1).ilog2().saturating_sub(2);
    let limit = (most > free).then(|| (free >> dropped << dropped).max(least));
    earlier.filter(|bytes| (least..=free).contains(bytes)).or(limit)
}

/// That of a usual number of the largest passes. The update is the second of the `steps`, or part of the first.
fn traffic_of_a_step(steps: &[(Option<Room>, PlannedStep)], packer: &Packer) -> u64 {
    let of = |number: usize| steps.get(number).map_or(0, |(_, step)| step.traffic_bytes());
    let apart = packer.usual_passes() - usize::from(!packer.updates_apart());
    if packer.adds_up() { apart as u64 * of(0) + of(1) } else { of(0) }
}

struct Search<'a> {
    demand: &'a Demand<'a>,
    budget: Budget,
    device: &'a Device,
    /// Each choice with its sizes in the place of their bound, since many bounds give the same.
    tried: Vec<(Choice, Vec<Room>)>,
    /// The least that a choice which fits the device needs on the host, if more than is free there, and that.
    on_host: Option<(u64, u64)>,
}

impl Search<'_> {
    fn first_that_fits(&mut self, rungs: impl Iterator<Item = Choice>) -> Result<Option<Planned>> {
        for choice in rungs {
            if let Some(fit) = self.attempt(choice)? {
                return Ok(Some(fit));
            }
        }
        Ok(None)
    }

    fn any_may_fit(&self, choices: &[Choice]) -> Result<bool> {
        for &choice in choices {
            if self.weigh(choice, Extent::Largest, self.budget.room)?.is_some() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn least_need(&self, choices: &[Choice]) -> Result<u64> {
        choices.iter().try_fold(u64::MAX, |least, &choice| {
            Ok(least.min(self.whatever_it_takes(choice)?.report.device_bytes))
        })
    }

    fn attempt(&mut self, choice: Choice) -> Result<Option<Planned>> {
        let division = Division { pass_tokens: None, ..choice.division };
        let sizes = (self.demand.packer)(choice.division).sizes().to_vec();
        let has_one_size = sizes.len() == 1;
        let key = (Choice { division, ..choice }, sizes);
        if self.tried.contains(&key) {
            return Ok(None);
        }
        self.tried.push(key);
        let is_likely = self.tried.len() == 1 || choice.savings.spared_tokens > 0 || has_one_size;
        if !is_likely && self.weigh(choice, Extent::Largest, self.budget.room)?.is_none() {
            return Ok(None);
        }
        let Some(fit) = self.weigh(choice, Extent::All, self.budget.room)? else { return Ok(None) };
        let offloads = choice.offloads_activations
            || choice.savings.offloaded_share > 0.0
            || choice.optimizer != OptimizerOnHost::Nothing;
        if offloads
            && let (needed, free) = (fit.report.host_bytes, self.demand.free_on_host()?)
            && needed > free
        {
            let least = self.on_host.map_or(needed, |(earlier, _)| earlier.min(needed));
            self.on_host = Some((least, free));
            return Ok(None);
        }
        Ok(Some(fit))
    }

    fn whatever_it_takes(&self, choice: Choice) -> Result<Planned> {
        Ok(self.weigh(choice, Extent::All, u64::MAX)?.expect("all fits so much"))
    }

    /// What follows from `choice`, if it fits `room`.
    fn weigh(&self, mut choice: Choice, extent: Extent, room: u64) -> Result<Option<Planned>> {
        let (demand, budget) = (self.demand, self.budget);
        let packer = (demand.packer)(choice.division);
        let sketch = Sketch::of(demand, &choice, &packer, extent, self.device)?;
        if sketch.resident > room {
            return Ok(None);
        }
        let model_bytes = sketch.model_bytes;
        let Estimate { steps, device_bytes, host_bytes, beside_answers, answering, .. } =
            sketch.estimate(self.device, room)?;
        log::debug!("{device_bytes} bytes of {room} under {choice:?}");
        let free =
            if budget.is_assumed { u64::MAX } else { budget.room.saturating_sub(beside_answers) };
        let allowed = answer_bytes(choice.division.answer_bytes, answering, free);
        choice.division.answer_bytes = allowed;
        let most = device_bytes.max(beside_answers + allowed.unwrap_or(answering[1]));
        let bytes = [most.saturating_add(budget.taken), budget.bytes(), host_bytes];
        let mut report = MemoryPlan::new(bytes, demand, &choice, &packer);
        report.traffic_bytes = traffic_of_a_step(&steps, &packer);
        let spare_bytes = budget.room.saturating_sub(device_bytes);
        let planned = Planned { choice, packer, report, steps, budget, model_bytes, spare_bytes };
        Ok((device_bytes <= room).then_some(planned))
    }

    /// Spends the memory that `fit` leaves on blocks that need not be recomputed.
    fn spare_blocks(&mut self, fit: Planned) -> Result<Planned> {
        let demand = self.demand;
        if !fit.choice.savings.recomputes
            || demand.recompute.is_some()
            || demand.training.unit() != Unit::Tokens
        {
            return Ok(fit);
        }
        let mut choice = fit.choice;
        (choice.savings.recomputes, choice.offloads_activations) = (false, false);
        let whole = Sketch::of(demand, &choice, &fit.packer, Extent::Largest, self.device)?
            .estimate(self.device, 0)?;
        let growth = whole.scratch_bytes.saturating_sub(fit.steps[0].1.scratch_bytes());
        let all = demand.config.blocks() * fit.report.pass_tokens;
        let for_a_token = growth.max(1) as f64 / all.max(1) as f64;
        let (mut best, mut too_many) = (fit, all + 1);
        for _ in 0..GUESSES {
            let (mut choice, spared) = (best.choice, best.choice.savings.spared_tokens);
            let guess = spared + (best.spare_bytes as f64 / for_a_token) as usize;
            let guess = if guess < too_many { guess } else { spared + (too_many - spared) * 3 / 4 };
            if guess - spared < best.packer.usual_tokens().max(best.packer.sizes()[0].tokens) {
                break;
            }
            choice.savings.spared_tokens = guess;
            match self.attempt(choice)? {
                Some(faster) => best = faster,
                None => too_many = guess,
            }
        }
        Ok(best)
    }

    /// A `--batch` under which `choice` would fit, and the `--accumulate` that keeps the step.
    fn smaller_batch(&self, mut choice: Choice) -> Result<Option<(usize, usize)>> {
        let Demand { batch, rows, share, training, .. } = *self.demand;
        let (batch, ranks) = (share.capacity(batch), share.ranks);
        let usual_tokens = (self.demand.packer)(choice.division).usual_tokens();
        let smaller = |&batch: &usize| (1..=batch / 2).rfind(|&it| rows.is_multiple_of(it * ranks));
        for own in std::iter::successors(smaller(&batch), smaller) {
            let in_a_row = training.even_need().map_or(usual_tokens / batch, |need| need.tokens);
            choice.division.pass_tokens = Some(own * in_a_row);
            if self.weigh(choice, Extent::All, self.budget.room)?.is_some() {
                return Ok(Some((own * ranks, rows / (own * ranks))));
            }
        }
        Ok(None)
    }
}

impl Planned {
    /// Has `device` compile the steps in the background, and meanwhile `build` make the model of
    /// `config` as planned. Passes of the sizes that are not `wanted` are left out.
    pub fn build(
        &mut self,
        demand: &Demand<'_>,
        config: &ModelConfig,
        wanted: impl Fn(Room) -> bool,
        device: &Device,
        build: impl FnOnce(&ModelConfig) -> Result<Model>,
    ) -> Result<Model> {
        if let Some(limit) = demand.limit {
            device.limit_buffers(limit.saturating_sub(self.budget.overhead));
        }
        let config = self.choice.apply(config, device);
        self.compile_ahead(wanted, device);
        let model = build(&config)?;
        device.release_scratch();
        Ok(model)
    }

    /// The same for a device with another `budget` than it was made for, and no less room.
    pub fn within(self, budget: Budget) -> Planned {
        Planned { budget, ..self }
    }

    pub fn compile_ahead(&mut self, wanted: impl Fn(Room) -> bool, device: &Device) {
        let steps = self.steps.drain(..).filter(|(size, _)| size.is_none_or(&wanted));
        device.compile_ahead(steps.map(|(_, step)| step).collect());
    }

    /// Whether a model that takes `bytes` on the device leaves the room that was planned with.
    pub fn has_room_for(&self, bytes: u64) -> bool {
        bytes.saturating_sub(self.model_bytes) <= self.spare_bytes || self.budget.is_assumed
    }

    /// The same choice for the model as it has loaded, which is that of `demand` and takes `bytes`, and
    /// whether it still fits. `demand` learns what that has beyond its config.
    pub fn confirm(
        &self,
        demand: &mut Demand<'_>,
        bytes: u64,
        device: &Device,
    ) -> Result<(Planned, bool)> {
        let planned = demand.adopt(self.choice, self.budget, device)?;
        demand.unforeseen = bytes.saturating_sub(planned.model_bytes);
        let fits =
            planned.report.device_bytes + demand.unforeseen <= self.budget.room + self.budget.taken;
        Ok((planned, fits || self.budget.is_assumed))
    }
}
