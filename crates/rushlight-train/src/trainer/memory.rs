//! Finds the batch that would have fitted, after one has not.

use rushlight::{Error, ErrorKind, Result};

use super::Job;
use crate::step::Stepper;

impl Job<'_> {
    /// `error`, with what to change if it is a lack of memory.
    pub(super) fn explain(&self, error: Error) -> Error {
        if error.kind() != ErrorKind::OutOfMemory || self.ranks.size() > 1 {
            return error;
        }
        let rows = self.training.longest_first(&Vec::from_iter(0..self.training.count()));
        // Each try compiles, so the batch is at least halved.
        let smaller =
            |&batch: &usize| (1..=batch / 2).rfind(|&it| self.recipe.rows.is_multiple_of(it));
        for batch in std::iter::successors(smaller(&self.recipe.batch), smaller) {
            match self.rehearse(&rows[..batch.min(rows.len())], batch) {
                Ok(()) => {
                    let accumulate = self.recipe.rows / batch;
                    let advice = format!("--batch {batch} --accumulate {accumulate} would fit");
                    return Error::new(error.kind(), format!("{error}; {advice}"));
                }
                Err(other) if other.kind() == ErrorKind::OutOfMemory => {}
                Err(_) => return error,
            }
        }
        Error::new(error.kind(), format!("{error}; not even --batch 1 would fit"))
    }

    fn rehearse(&self, rows: &[usize], capacity: usize) -> Result<()> {
        let (settings, device) = (self.settings, self.model.device());
        let stepper = Stepper::new(&self.model, settings.weight_decay, settings.clip, self.dtype)?;
        let longest = || Ok(self.training.batches(rows, capacity, device)?.swap_remove(0));
        stepper.fp8(settings.fp8).rehearse(longest)
    }
}
