//! Evaluation during a run, split over its ranks.

use rushlight::Result;

use super::Job;
use super::selection::PASSES_IN_A_STEP;
use crate::evaluate::{Scorer, Scores};
use crate::task::{Bounds, Set};
use crate::{Evaluation, Event};

impl Job<'_> {
    /// For this rank's share of `rows`.
    fn scorer<'a>(&'a self, set: &'a Set, rows: &[usize]) -> Scorer<'a> {
        let own = self.ranks.share(rows.iter().copied());
        let batch = self.ranks.capacity(self.recipe.batch);
        let bounds = Bounds::of(batch, self.model.config(), self.choice.division);
        Scorer::within(&self.model, set, &own, bounds, self.dtype)
    }

    /// The one that [`evaluate`](Self::evaluate) has for the validation rows.
    pub(super) fn validation_scorer(&self) -> Option<Scorer<'_>> {
        let set = self.validation.as_ref()?;
        Some(self.scorer(set, &Vec::from_iter(0..set.count())))
    }

    pub(super) fn evaluate(
        &self,
        set: &Set,
        on_event: &mut dyn FnMut(Event<'_>),
    ) -> Result<Evaluation> {
        self.evaluate_rows(set, &Vec::from_iter(0..set.count()), on_event)
    }

    /// All ranks get the same result, which rank 0 works out.
    pub(super) fn evaluate_rows(
        &self,
        set: &Set,
        rows: &[usize],
        on_event: &mut dyn FnMut(Event<'_>),
    ) -> Result<Evaluation> {
        let (ranks, total, scorer) = (self.ranks, rows.len(), self.scorer(set, rows));
        // Ranks meet as often as in training, so that a quick one never takes a slow one for stuck.
        let round = match ranks.size() {
            1 => total,
            size => ranks.capacity(self.recipe.rows.min(total) * PASSES_IN_A_STEP) * size,
        };
        ranks.share_buffers(&self.model)?;
        let mut all = Scores::default();
        for (rows, before) in rows.chunks(round).zip((0..).step_by(round)) {
            let own = scorer.score(&ranks.share(rows.iter().copied()), &mut |done| {
                let done = total.min(before + done * ranks.size());
                on_event(Event::Evaluating { done, total });
            })?;
            let Scores { loss, outputs } = ranks.gather(own)?;
            all.loss += loss;
            all.outputs.extend(outputs.into_iter().filter(|_| ranks.is_first()));
        }
        ranks.on_first(|| all.evaluation(set, rows))
    }
}
