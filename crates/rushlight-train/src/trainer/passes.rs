//! The passes of a run's steps, and compiling all their sizes before the first.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering;

use rushlight::Result;
use rushlight_models::Room;

use super::Job;
use crate::Event;
use crate::step::Stepper;
use crate::task::{Bounds, Packer, PassRows, StepInput};

/// A longer run is taken to use every size.
const FORESEEN_STEPS: usize = 1024;

impl Job<'_> {
    /// What bounds this rank's passes under a `--batch`.
    fn bounds(&self, batch: usize) -> Bounds {
        Bounds { batch: self.ranks.capacity(batch), width: self.model.config().hidden_size() }
    }

    /// It does not depend on the run's length or on where it resumes, since sizes change the rounding.
    pub(super) fn packer(&self, batch: usize) -> Packer {
        // An adapter's gradients cost nothing to keep, and ranks send theirs in a plan of its own anyway.
        let prefers_whole_steps =
            self.settings.lora.is_none() && batch == self.recipe.rows && self.ranks.0.is_none();
        let mut order = self.order();
        let epoch = order.steps_per_epoch();
        let of_step = |step| self.ranks.share(order.rows(step).iter().copied());
        Packer::for_training(
            &*self.training,
            epoch,
            of_step,
            self.bounds(batch),
            prefers_whole_steps,
        )
    }

    /// Whether each pass only adds to the gradients, so that any size can be a step's first or last.
    pub(super) fn updates_apart(&self, packer: &Packer) -> bool {
        self.training.even_need().is_none() && !packer.keeps_steps_whole()
    }

    /// This rank's rows in each step after the first `done`, without end.
    fn own_rows_after(&self, done: usize) -> impl Iterator<Item = Vec<usize>> + Send {
        let (mut order, ranks) = (self.order(), self.ranks);
        (done..).map(move |step| ranks.share(order.rows(step).iter().copied()))
    }

    /// This rank's input of each step after the first `done`.
    pub(super) fn inputs_after(
        &self,
        done: usize,
        packer: &Packer,
    ) -> impl Iterator<Item = Result<StepInput>> + Send {
        let (examples, device) = (&*self.training, self.model.device());
        // A lone pass at an epoch's end would need a plan of its own. Images get no filler, which
        // would enter batch norm's statistics.
        let adds_filler = !self.updates_apart(packer)
            && self.recipe.seq.is_some()
            && self.settings.accumulate > 1
            && examples.count() > self.recipe.rows;
        self.own_rows_after(done).take(self.steps - done).map(move |rows| {
            let scored = rows.iter().map(|&row| examples.scored_in(row)).sum();
            let mut passes = packer.split(examples, &rows);
            if passes.len() == 1 && adds_filler {
                passes.push(PassRows::empty(passes[0].room));
            }
            let batches = passes.iter().map(|pass| examples.batch(pass, device));
            Ok(StepInput { batches: batches.collect::<Result<_>>()?, scored })
        })
    }

    /// Compiles and tunes each size that the steps after `done` and the evaluations will have. Even
    /// rows have one, which their first step compiles.
    pub(super) fn compile_ahead(
        &self,
        done: usize,
        packer: &Packer,
        stepper: &mut Stepper<'_>,
        on_event: &mut dyn FnMut(Event<'_>),
    ) -> Result<()> {
        if self.training.even_need().is_some() {
            return Ok(());
        }
        let sizes = self.sizes_after(done, packer);
        let total = sizes.len();
        on_event(Event::Compiling { done: 0, total });
        // A plan's launches are prepared for where its memory lies, which moves when a later plan needs
        // more. So training comes last, with its largest size first.
        self.validation_scorer(self.recipe.batch).map_or(Ok(()), |scorer| scorer.rehearse())?;
        for (compiled, room) in sizes.into_iter().rev().enumerate() {
            if self.settings.interrupt.load(Ordering::Relaxed) {
                break;
            }
            on_event(Event::Compiling { done: compiled, total });
            stepper.rehearse(self.training.batch(&PassRows::empty(room), self.model.device())?)?;
        }
        Ok(())
    }

    fn sizes_after(&self, done: usize, packer: &Packer) -> BTreeSet<Room> {
        if self.steps - done > FORESEEN_STEPS {
            return packer.sizes().iter().copied().collect();
        }
        let steps = self.own_rows_after(done).take(self.steps - done);
        steps.flat_map(|rows| packer.split(&*self.training, &rows)).map(|pass| pass.room).collect()
    }
}
