//! Evaluation during a run, split over its ranks.

use rushlight::Result;

use super::Job;
use crate::evaluate::{Totals, score};
use crate::task::Examples;
use crate::{Evaluation, Event};

/// Forward passes that take about as long as one with its backward pass.
const PASSES_IN_A_STEP: usize = 3;

impl Job<'_> {
    pub(super) fn evaluate(
        &self,
        examples: &dyn Examples,
        on_event: &mut dyn FnMut(Event<'_>),
    ) -> Result<Evaluation> {
        self.evaluate_rows(examples, &Vec::from_iter(0..examples.count()), on_event)
    }

    pub(super) fn evaluate_rows(
        &self,
        examples: &dyn Examples,
        rows: &[usize],
        on_event: &mut dyn FnMut(Event<'_>),
    ) -> Result<Evaluation> {
        let (ranks, batch) = (self.ranks, self.ranks.capacity(self.recipe.batch));
        let rows = examples.longest_first(rows);
        let total = rows.len().div_ceil(batch * ranks.size());
        // Ranks meet as often as in training, so that a quick one never takes a slow one for stuck.
        let passes = match ranks.size() {
            1 => total,
            _ => total.min(PASSES_IN_A_STEP.saturating_mul(self.settings.accumulate)),
        };
        ranks.share_buffers(&self.model)?;
        let mut totals = Totals::default();
        for (round, rows) in rows.chunks(passes * batch * ranks.size()).enumerate() {
            let mut report = |event: Event<'_>| match event {
                Event::Evaluating { done, .. } => {
                    on_event(Event::Evaluating { done: round * passes + done, total });
                }
                other => on_event(other),
            };
            let own = ranks.share(rows.iter().copied());
            let own = score(&self.model, examples, &own, batch, self.dtype, &mut report)?;
            totals = totals.plus(ranks.add_up(own)?);
        }
        Ok(totals.mean(&self.model))
    }
}
