//! Evaluation during a run, split over its ranks.

use std::ops::ControlFlow;

use rushlight::Result;

use super::Job;
use super::selection::PASSES_IN_A_STEP;
use crate::passes::{Bounds, rows_in_a_group};
use crate::scorer::{Scorer, Scores};
use crate::task::Set;
use crate::{Evaluation, Event};

impl Job<'_> {
    /// For this rank's share of `rows`.
    fn scorer<'a>(&'a self, set: &'a Set, rows: &[usize]) -> Scorer<'a> {
        let bounds = Bounds::of(self.recipe.batch, self.model.config(), self.choice.division);
        Scorer::within(&self.model, set, rows, bounds.among(self.share()), self.dtype)
    }

    /// The one that [`evaluate`](Self::evaluate) has for the validation rows.
    pub(super) fn validation_scorer(&self) -> Option<Scorer<'_>> {
        let set = self.validation.as_ref().filter(|set| set.has_loss())?;
        Some(self.scorer(set, &Vec::from_iter(0..set.count())))
    }

    pub(super) fn evaluate(
        &self,
        set: &Set,
        on_event: &mut dyn FnMut(Event<'_>),
    ) -> Result<Evaluation> {
        if !set.has_loss() {
            return Ok(Evaluation::without_loss(set.count()));
        }
        self.evaluate_rows(set, &Vec::from_iter(0..set.count()), on_event)
    }

    /// All ranks get the same result, which rank 0 works out.
    pub(super) fn evaluate_rows(
        &self,
        set: &Set,
        rows: &[usize],
        on_event: &mut dyn FnMut(Event<'_>),
    ) -> Result<Evaluation> {
        let (total, mut all) = (rows.len(), Scores::default());
        let mut report = |done| on_event(Event::Evaluating { done, total });
        self.score_in_rounds(set, rows, &mut report, |_, Scores { loss, outputs }| {
            all.loss += loss;
            if self.ranks.is_first() {
                all.outputs.extend(outputs);
            }
            Ok(ControlFlow::Continue(()))
        })?;
        self.ranks.on_first(|| all.evaluation(set, rows))
    }

    /// Hands `take` each run of `rows` with all ranks' scores of it. `report` is told how many are done.
    pub(super) fn score_in_rounds(
        &self,
        set: &Set,
        rows: &[usize],
        report: &mut dyn FnMut(usize),
        mut take: impl FnMut(&[usize], Scores) -> Result<ControlFlow<()>>,
    ) -> Result<()> {
        let (ranks, total, scorer) = (self.ranks, rows.len(), self.scorer(set, rows));
        // Ranks meet as often as in training, so that a quick one never takes a slow one for stuck.
        let round = match ranks.size() {
            1 => rows_in_a_group(self.recipe.batch),
            size => self.share().capacity(self.recipe.rows.min(total) * PASSES_IN_A_STEP) * size,
        };
        ranks.share_buffers(&self.model)?;
        for (rows, before) in rows.chunks(round).zip((0..).step_by(round)) {
            let own = scorer.score(rows, &mut |done| {
                report(total.min(before + done * ranks.size()));
            })?;
            if take(rows, ranks.gather(own, scorer.owners(rows))?)?.is_break() {
                break;
            }
        }
        Ok(())
    }
}
