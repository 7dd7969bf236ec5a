//! The passes of a run's steps, and compiling all their sizes before the first.

use std::sync::atomic::Ordering;
use std::sync::{Mutex, PoisonError};

use rushlight::Result;
use rushlight_models::random::random;

use super::Job;
use crate::feed::Feed;
use crate::settings::Stepping;
use crate::step::Stepper;
use crate::task::StepInput;
use crate::{Event, PassRows, Unit, WholeStep};

/// The passes of one size whose gain makes up for the time of tuning it.
const PASSES_THAT_REPAY_TUNING: usize = 300;

impl Job<'_> {
    /// This rank's input of each step after the first `done`.
    pub(super) fn feed_after(&self, done: usize) -> Feed {
        let (set, packer, device) =
            (self.training.clone(), self.packer.clone(), self.model.device().clone());
        let (order, shaping) = (Mutex::new(self.order()), &self.settings.shaping);
        let (steps, epoch) = (self.recipe.steps, self.recipe.steps_in_epoch);
        // The order draws from the seed itself.
        let seed = (!shaping.no_augment).then(|| !shaping.seed());
        // A lone pass at an epoch's end would need a plan of its own.
        let adds_filler = !packer.updates_apart() && packer.adds_up() && set.unit() == Unit::Tokens;
        Feed::start(self.model.device(), move |taken| {
            let step = done + taken;
            if step >= steps {
                return Ok(StepInput::default());
            }
            let all = order.lock().unwrap_or_else(PoisonError::into_inner).rows(step).to_vec();
            let mut passes = packer.own_passes(&*set, &all);
            if passes.len() == 1 && adds_filler {
                passes.push(PassRows::empty(passes[0].room));
            }
            let seed = seed.map(|seed| random(seed, (step / epoch) as u64));
            let batches =
                passes.into_iter().map(|pass| set.batch(&PassRows { seed, ..pass }, &device));
            Ok(StepInput {
                batches: batches.collect::<Result<_>>()?,
                scored: all.iter().map(|&row| set.scored_in(row)).sum(),
                rows: all.into_iter().map(|row| set.rows.in_all(row)).collect(),
            })
        })
    }

    /// Lets the objective complete the batches of a step.
    pub(super) fn prepare(&self, input: &mut StepInput) -> Result<()> {
        let (stepping, device) = (Stepping::of(self.settings, self.dtype), self.model.device());
        let step = WholeStep {
            rows: &input.rows,
            stepping,
            device,
            comm: self.ranks.0,
            packer: &self.packer,
        };
        let batches = input.batches.iter_mut().map(|batch| &mut *batch.input).collect();
        self.training.objective.prepare(
            &*self.training.rows.all,
            &*self.model.network,
            batches,
            &step,
        )
    }

    /// Waits for the kernels of each size that the steps and the evaluations will have, and in a
    /// long run tunes them. Even rows have one, for which their first step does that.
    pub(super) fn compile_ahead(
        &self,
        stepper: &mut Stepper<'_>,
        on_event: &mut dyn FnMut(Event<'_>),
    ) -> Result<()> {
        if self.training.even_need().is_some() {
            return Ok(());
        }
        let total = self.sizes.len();
        let passes = self.recipe.steps.saturating_mul(self.packer.usual_passes());
        self.model.device().set_tuning(passes >= PASSES_THAT_REPAY_TUNING * total);
        on_event(Event::Compiling { done: 0, total });
        for (compiled, &room) in self.sizes.iter().rev().enumerate() {
            if self.settings.interrupt.load(Ordering::Relaxed) {
                break;
            }
            on_event(Event::Compiling { done: compiled, total });
            stepper.rehearse(self.training.batch_like(room, self.model.device())?)?;
        }
        if let Some(scorer) = self.validation_scorer() {
            scorer.rehearse()?;
        }
        self.model.device().set_tuning(true);
        Ok(())
    }
}
