//! Finds the batch that would have fitted, after one has not.

use rushlight::{Error, ErrorKind, Result};

use super::Job;
use crate::step::Stepper;
use crate::task::PassRows;

impl Job<'_> {
    /// `error`, with what to change if it is a lack of memory.
    pub(super) fn explain(&self, error: Error) -> Error {
        if error.kind() != ErrorKind::OutOfMemory || self.ranks.size() > 1 {
            return error;
        }
        // Each try compiles, so the batch is at least halved.
        let smaller =
            |&batch: &usize| (1..=batch / 2).rfind(|&it| self.recipe.rows.is_multiple_of(it));
        for batch in std::iter::successors(smaller(&self.recipe.batch), smaller) {
            match self.rehearse(batch) {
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

    fn rehearse(&self, batch: usize) -> Result<()> {
        let (settings, examples, packer) = (self.settings, &*self.training, self.packer(batch));
        let stepper = Stepper::new(&self.model, settings.weight_decay, settings.clip, self.dtype)?;
        let stepper = stepper.fp8(settings.fp8).updates_apart(self.updates_apart(&packer));
        // Images have no filler, so their pass needs its rows.
        let first =
            packer.split(examples, &Vec::from_iter(0..batch.min(examples.count()))).remove(0);
        let largest = PassRows { room: *packer.sizes().last().expect("there is a size"), ..first };
        stepper.rehearse_accumulating(|| examples.batch(&largest, self.model.device()))?;
        self.validation_scorer(batch).map_or(Ok(()), |scorer| scorer.rehearse())
    }
}
