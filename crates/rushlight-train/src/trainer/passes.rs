//! The passes of a run's steps, and compiling all their sizes before the first.

use std::sync::atomic::Ordering;

use rushlight::Result;

use super::Job;
use crate::Event;
use crate::step::Stepper;
use crate::task::{PassRows, StepInput};

/// The passes of one size whose gain makes up for the time of tuning it.
const PASSES_THAT_REPAY_TUNING: usize = 300;

impl Job<'_> {
    /// This rank's rows in each step after the first `done`, without end.
    fn own_rows_after(&self, done: usize) -> impl Iterator<Item = Vec<usize>> + Send {
        let (mut order, ranks) = (self.order(), self.ranks);
        (done..).map(move |step| ranks.share(order.rows(step).iter().copied()))
    }

    /// This rank's input of each step after the first `done`.
    pub(super) fn inputs_after(
        &self,
        done: usize,
    ) -> impl Iterator<Item = Result<StepInput>> + Send {
        let (examples, device, packer) = (&*self.training, self.model.device(), &self.packer);
        // A lone pass at an epoch's end would need a plan of its own. Images get no filler, which
        // would enter batch norm's statistics.
        let adds_filler = !packer.updates_apart() && packer.adds_up() && !examples.is_of_images();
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
        let passes = self.steps.saturating_mul(self.packer.usual_passes());
        self.model.device().set_tuning(passes >= PASSES_THAT_REPAY_TUNING * total);
        on_event(Event::Compiling { done: 0, total });
        for (compiled, &room) in self.sizes.iter().rev().enumerate() {
            if self.settings.interrupt.load(Ordering::Relaxed) {
                break;
            }
            on_event(Event::Compiling { done: compiled, total });
            stepper.rehearse(self.training.batch(&PassRows::empty(room), self.model.device())?)?;
        }
        self.validation_scorer().map_or(Ok(()), |scorer| scorer.rehearse())?;
        self.model.device().set_tuning(true);
        Ok(())
    }
}
