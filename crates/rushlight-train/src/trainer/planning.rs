//! Plans a run's memory, and loads its model as planned.

use std::collections::BTreeSet;

use rushlight::{Device, Result};
use rushlight_models::{ModelFiles, Room};

use super::ranks::Ranks;
use super::stored::StoredRun;
use crate::memory::{Demand, Division, Planned};
use crate::order::Order;
use crate::step::Stepping;
use crate::task::{Bounds, Model, Packer, Setup, check_fp8};
use crate::{Event, MemoryPlan, TrainSettings};

/// A longer run is taken to use every size.
const FORESEEN_STEPS: usize = 1024;

/// The plan of a run on one device.
pub(crate) fn plan_alone(
    setup: &Setup,
    settings: &TrainSettings,
    device: &Device,
) -> Result<MemoryPlan> {
    check_fp8(settings.fp8, setup.dtype, device)?;
    let stored = StoredRun::to_resume(settings, None)?;
    let planning = Planning { setup, settings, stored: stored.as_ref(), ranks: Ranks(None) };
    Ok(planning.demand(&|division| planning.packer(division)).plan(device)?.report)
}

pub(super) struct Planning<'a> {
    pub setup: &'a Setup,
    pub settings: &'a TrainSettings,
    pub stored: Option<&'a StoredRun>,
    pub ranks: Ranks<'a>,
}

impl Planning<'_> {
    /// The model of a run of so many `steps`, its plan, and the sizes of pass that it will have.
    pub fn load(
        &self,
        files: &ModelFiles,
        steps: usize,
        device: &Device,
        on_event: &mut dyn FnMut(Event<'_>),
    ) -> Result<(Model, Planned, BTreeSet<Room>)> {
        let packer = |division| self.packer(division);
        let (config, settings, before) =
            (&self.setup.config, self.settings, device.stats().live_bytes());
        let mut attempt = |demand: &Demand<'_>| {
            let mut planned = demand.plan(device)?;
            on_event(Event::Planned { plan: &planned.report });
            let sizes = self.sizes(&planned.packer, steps);
            let model = planned.build(
                demand,
                config,
                |size| sizes.contains(&size),
                device,
                |config| {
                    device.seed(settings.seed);
                    Model::new(config, (!settings.from_scratch).then_some(files), device)
                },
            )?;
            Ok((model, planned, sizes))
        };
        let (model, planned, sizes) = attempt(&self.demand(&packer))?;
        // Only the files tell which tokens are untrained, which layers a continued adapter has, and
        // which bitsandbytes has left wide.
        let (loaded, bytes) =
            (model.config().clone(), device.stats().live_bytes().saturating_sub(before));
        if loaded.describe() == config.describe() && planned.has_room_for(bytes) {
            return Ok((model, planned, sizes));
        }
        let mut demand = Demand { config: &loaded, ..self.demand(&packer) };
        if let Some(mut planned) = planned.confirm(&mut demand, bytes, device)? {
            planned.compile_ahead(&demand, |size| sizes.contains(&size), device);
            return Ok((model, planned, sizes));
        }
        drop(model);
        attempt(&demand)
    }

    fn demand<'a>(&'a self, packer: &'a dyn Fn(Division) -> Packer) -> Demand<'a> {
        let (Setup { config, training, validation, recipe, dtype, .. }, settings) =
            (self.setup, self.settings);
        let is_first = self.ranks.is_first();
        Demand {
            config,
            has_lora: settings.lora.is_some(),
            stepping: Stepping::of(settings, *dtype),
            training: &**training,
            packer,
            validation: validation.as_deref().map(|it| (it, self.ranks.share(0..it.count()))),
            batch: self.ranks.capacity(recipe.batch),
            rows: recipe.rows,
            recompute: settings.recompute,
            limit: settings.memory,
            ranks: self.ranks.size(),
            is_sharded: settings.shard_optimizer,
            saves_checkpoints: is_first,
            saves_model: is_first && !(settings.lora.is_some() && settings.no_merge()),
            stored: self.stored.map(|run| run.description.conditions.division),
            unforeseen: 0,
        }
    }

    fn order(&self) -> Order {
        Order::of(self.setup.training.count(), self.setup.recipe.rows, self.settings)
    }

    /// It does not depend on the run's length or on where it resumes, since sizes change the rounding.
    fn packer(&self, division: Division) -> Packer {
        let Setup { config, training, recipe, .. } = self.setup;
        // An adapter's gradients cost nothing to keep, and ranks send theirs in a plan of its own anyway.
        let prefers_whole_steps =
            self.settings.lora.is_none() && recipe.batch == recipe.rows && self.ranks.0.is_none();
        let mut order = self.order();
        let epoch = order.steps_per_epoch();
        let of_step = |step| self.ranks.share(order.rows(step).iter().copied());
        let bounds = Bounds::of(self.ranks.capacity(recipe.batch), config, division);
        Packer::for_training(&**training, epoch, of_step, bounds, prefers_whole_steps)
    }

    fn sizes(&self, packer: &Packer, steps: usize) -> BTreeSet<Room> {
        if steps > FORESEEN_STEPS {
            return packer.sizes().iter().copied().collect();
        }
        let mut order = self.order();
        let steps = (0..steps).map(|step| self.ranks.share(order.rows(step).iter().copied()));
        steps
            .flat_map(|rows| packer.split(&*self.setup.training, &rows))
            .map(|pass| pass.room)
            .collect()
    }
}
