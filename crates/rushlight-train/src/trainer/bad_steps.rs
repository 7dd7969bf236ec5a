//! What follows from a step that changed no weight because it was not finite.

use rushlight::{DType, Result};

use super::{Job, START_AGAIN};
use crate::errors::{F16_RANGE, invalid};
use crate::step::Outcome;

/// Enough to take the loss's scale from its largest value to its smallest.
const MOST_OVERFLOWS_IN_A_ROW: usize = 32;

#[derive(Default)]
pub(super) struct BadSteps {
    overflows_in_a_row: usize,
}

impl BadSteps {
    /// Fails if the run cannot go on after `step`. With it, `skipped` steps have changed no weight.
    pub fn judge(
        &mut self,
        job: &Job<'_>,
        step: usize,
        outcome: &Outcome,
        skipped: usize,
    ) -> Result<()> {
        let &Outcome { loss, grad_norm, applied, .. } = outcome;
        let overflowed = !applied && job.dtype == DType::F16 && loss.is_finite();
        self.overflows_in_a_row = if overflowed { self.overflows_in_a_row + 1 } else { 0 };
        // The device has lowered the scale, which is how a run in f16 finds it.
        if applied || (1..=MOST_OVERFLOWS_IN_A_ROW).contains(&self.overflows_in_a_row) {
            return Ok(());
        }
        let problem = format!(
            "step {step} is not finite (loss {loss}, gradient norm {grad_norm}) and changed no weight"
        );
        if !job.settings.habits.skip_bad_steps {
            return Err(invalid(format_args!(
                "{problem}; {}, or add --resume --skip-bad-steps",
                job.remedy()
            )));
        }
        // Ever rarer, so that a run of bad steps does not flood the log.
        if skipped.is_power_of_two() {
            log::warn!("{problem}; {skipped} skipped so far");
        }
        Ok(())
    }
}

impl Job<'_> {
    /// What to do about a number that is not finite.
    pub(super) fn remedy(&self) -> String {
        match self.dtype {
            DType::F16 => format!("{F16_RANGE}, with --resume. If that fails too, {START_AGAIN}"),
            _ => START_AGAIN.into(),
        }
    }
}
