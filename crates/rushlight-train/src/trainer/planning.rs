//! Plans a run's memory, and loads its model as planned.

use std::collections::BTreeSet;

use rushlight::{Device, Result, sharded};
use rushlight_models::{ModelConfig, ModelFiles, Room};

use super::ranks::Ranks;
use super::stored::StoredRun;
use crate::memory::{Budget, Choice, Demand, Planned};
use crate::order::Order;
use crate::passes::{Bounds, Division, Packer, Share};
use crate::settings::{Sharded, Stepping};
use crate::task::{Model, Setup, check_fp8};
use crate::{Event, MemoryPlan, Select, TrainSettings};

/// A longer run is taken to use every size.
const FORESEEN_STEPS: usize = 1024;

/// The plan that the first of so many `ranks` would have.
pub(crate) fn plan_ahead(
    setup: &Setup,
    settings: &TrainSettings,
    ranks: usize,
    device: &Device,
) -> Result<MemoryPlan> {
    check_fp8(settings.computing.is_fp8(), setup.dtype, device)?;
    let stored = StoredRun::to_resume(settings, None)?;
    let share =
        Share { rank: 0, ranks, in_step: settings.habits.sharded(ranks) == Sharded::Weights };
    let planning = Planning { setup, settings, stored: stored.as_ref(), ranks: Ranks(None), share };
    let config = setup.config.as_ref().expect("it was read for a Hugging Face model");
    Ok(planning.demand(config, &|division| planning.packer(division)).plan(device)?.report)
}

pub(super) struct Planning<'a> {
    pub setup: &'a Setup,
    pub settings: &'a TrainSettings,
    pub stored: Option<&'a StoredRun>,
    pub ranks: Ranks<'a>,
    pub share: Share,
}

/// A run's model, and how its steps fit the device.
pub(super) struct Loaded {
    pub model: Model,
    pub choice: Choice,
    pub packer: Packer,
    /// Those of the packer's sizes that the run's steps have.
    pub sizes: BTreeSet<Room>,
}

impl Planning<'_> {
    pub fn load(
        &self,
        files: Option<&ModelFiles>,
        device: &Device,
        on_event: &mut dyn FnMut(Event<'_>),
    ) -> Result<Loaded> {
        if let Some(config) = &self.setup.config {
            let (model, Planned { choice, packer, .. }, sizes) =
                self.load_planned(config, files, device, on_event)?;
            return Ok(Loaded { model, choice, packer, sizes });
        }
        // A model of the user's own has none of the savings that a plan chooses among.
        if let Some(bytes) = self.settings.computing.memory_bytes() {
            device.limit_memory(bytes);
        }
        let packer = self.packer(Division::default());
        Ok(Loaded {
            model: self.build(None, None, device)?,
            choice: Choice::default(),
            sizes: self.sizes(&packer),
            packer,
        })
    }

    fn build(
        &self,
        config: Option<&ModelConfig>,
        files: Option<&ModelFiles>,
        device: &Device,
    ) -> Result<Model> {
        let shaping = &self.settings.shaping;
        device.seed(shaping.seed());
        let Setup { training, dtype, .. } = self.setup;
        let files = if shaping.from_scratch { None } else { files };
        sharded(self.ranks.sharding(&self.settings.habits), || {
            Model::new(&training.objective, config, files, *dtype, device)
        })
    }

    /// Ranks that take their passes in step all follow the choice of rank 0, which is made for the one with the least room.
    fn plan(&self, demand: &Demand<'_>, device: &Device) -> Result<Planned> {
        if !self.share.in_step {
            return demand.plan(device);
        }
        let own = Budget::of(demand.limit, device);
        let least = self.ranks.exchange(own)?.into_iter().min_by_key(|it| it.room).unwrap_or(own);
        let mut planned = None;
        let choice = self
            .ranks
            .on_first(|| Ok(planned.insert(demand.plan_within(least, device)?).choice))?;
        match planned {
            Some(planned) => Ok(planned.within(own)),
            None => demand.adopt(choice, own, device),
        }
    }

    /// Whether this `holds`, and where ranks follow one choice, on all of them.
    fn for_all(&self, holds: bool) -> Result<bool> {
        Ok(if self.share.in_step { !self.ranks.exchange(holds)?.contains(&false) } else { holds })
    }

    fn load_planned(
        &self,
        config: &ModelConfig,
        files: Option<&ModelFiles>,
        device: &Device,
        on_event: &mut dyn FnMut(Event<'_>),
    ) -> Result<(Model, Planned, BTreeSet<Room>)> {
        let (packer, before) = (|division| self.packer(division), device.stats().live_bytes());
        let mut attempt = |demand: &Demand<'_>| {
            let mut planned = self.plan(demand, device)?;
            on_event(Event::Planned { plan: &planned.report });
            let sizes = self.sizes(&planned.packer);
            let model = planned.build(
                demand,
                config,
                |size| sizes.contains(&size),
                device,
                |config| self.build(Some(config), files, device),
            )?;
            Ok((model, planned, sizes))
        };
        let (model, planned, sizes) = attempt(&self.demand(config, &packer))?;
        // Only the files tell which tokens are untrained, which layers a continued adapter has, and
        // which bitsandbytes has left wide.
        let (loaded, bytes) = (
            model.config().unwrap_or(config).clone(),
            device.stats().live_bytes().saturating_sub(before),
        );
        if self.for_all(loaded.describe() == config.describe() && planned.has_room_for(bytes))? {
            return Ok((model, planned, sizes));
        }
        let mut demand = self.demand(&loaded, &packer);
        let (mut planned, fits) = planned.confirm(&mut demand, bytes, device)?;
        if self.for_all(fits)? {
            planned.compile_ahead(|size| sizes.contains(&size), device);
            return Ok((model, planned, sizes));
        }
        drop(model);
        attempt(&demand)
    }

    fn demand<'a>(
        &'a self,
        config: &'a ModelConfig,
        packer: &'a dyn Fn(Division) -> Packer,
    ) -> Demand<'a> {
        let (Setup { training, validation, recipe, dtype, .. }, settings) =
            (self.setup, self.settings);
        let saves = self.share.rank == 0 || self.share.in_step;
        Demand {
            config,
            has_lora: settings.fitting.lora.is_some(),
            is_drawn: settings.shaping.from_scratch,
            stepping: Stepping::of(settings, *dtype),
            training,
            packer,
            validation: validation.as_ref(),
            batch: recipe.batch,
            rows: recipe.rows,
            recompute: settings.fitting.recomputes(),
            limit: settings.computing.memory_bytes(),
            share: self.share,
            sharded: settings.habits.sharded(self.share.ranks),
            saves_checkpoints: saves,
            saves_model: saves && !settings.habits.no_merge,
            keeps_best: validation.is_some() && settings.habits.select() == Select::Best,
            stored: self.stored.map(|run| run.description.division),
            writes_answers: settings.grading.is_on(),
            unforeseen: 0,
        }
    }

    fn order(&self) -> Order {
        Order::of(self.setup.training.count(), self.setup.recipe.rows, self.settings)
    }

    /// It does not depend on the run's length or on where it resumes, since sizes change the rounding.
    fn packer(&self, division: Division) -> Packer {
        let Setup { config, training, recipe, .. } = self.setup;
        // An adapter's gradients cost nothing to keep, and a rank's rows may be more than its part of a batch.
        let prefers_whole_steps = self.settings.fitting.lora.is_none()
            && recipe.batch == recipe.rows
            && self.share.ranks == 1;
        let bounds = Bounds::of(recipe.batch, config.as_ref(), division).among(self.share);
        if !training.has_loss() {
            return Packer::for_unknown_lengths(&**training, bounds);
        }
        let mut order = self.order();
        let epoch = order.steps_per_epoch();
        let of_step = |step| order.rows(step).to_vec();
        Packer::for_training(&**training, epoch, of_step, bounds, prefers_whole_steps)
    }

    fn sizes(&self, packer: &Packer) -> BTreeSet<Room> {
        let steps = self.setup.recipe.steps;
        if steps > FORESEEN_STEPS || !self.setup.training.has_loss() {
            return packer.sizes().iter().copied().collect();
        }
        let mut order = self.order();
        (0..steps)
            .flat_map(|step| packer.own_passes(&*self.setup.training, order.rows(step)))
            .map(|pass| pass.room)
            .collect()
    }
}
