//! Evaluation during a run, split over its ranks.

use rushlight::Result;

use super::Job;
use crate::evaluate::{Scorer, Totals};
use crate::task::{Bounds, Examples};
use crate::{Evaluation, Event};

/// Forward passes that take about as long as one with its backward pass.
const PASSES_IN_A_STEP: usize = 3;

impl Job<'_> {
    /// For this rank's share of `rows`.
    fn scorer<'a>(&'a self, examples: &'a dyn Examples, rows: &[usize]) -> Scorer<'a> {
        let own = self.ranks.share(rows.iter().copied());
        let batch = self.ranks.capacity(self.recipe.batch);
        let bounds = Bounds::of(batch, self.model.config(), self.choice.division);
        Scorer::within(&self.model, examples, &own, bounds, self.dtype)
    }

    /// The one that [`evaluate`](Self::evaluate) has for the validation rows.
    pub(super) fn validation_scorer(&self) -> Option<Scorer<'_>> {
        let examples = self.validation.as_deref()?;
        Some(self.scorer(examples, &Vec::from_iter(0..examples.count())))
    }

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
        let (ranks, total, scorer) = (self.ranks, rows.len(), self.scorer(examples, rows));
        // Ranks meet as often as in training, so that a quick one never takes a slow one for stuck.
        let round = match ranks.size() {
            1 => total,
            size => ranks.capacity(self.recipe.rows.min(total) * PASSES_IN_A_STEP) * size,
        };
        ranks.share_buffers(&self.model)?;
        let mut totals = Totals::default();
        for (rows, before) in rows.chunks(round).zip((0..).step_by(round)) {
            let own = ranks.share(rows.iter().copied());
            let own = scorer.score(&own, &mut |done| {
                let done = total.min(before + done * ranks.size());
                on_event(Event::Evaluating { done, total });
            })?;
            totals = totals.plus(ranks.add_up(own)?);
        }
        Ok(totals.mean(&self.model))
    }
}
