//! Whether a run that has taken all its steps has made a model worth saving.

use rushlight::Result;
use rushlight_models::ModelKind;

use super::Job;
use super::progress::Progress;
use crate::run_folder::RunFolder;
use crate::{Event, Metrics};

/// The least rise of the loss that counts, however low it started.
const MARGIN: f64 = 1.0;
/// Enough rows that no single one decides their mean loss.
const SAMPLED_ROWS: usize = 64;
/// In a run this short, the last update may be the first that changes a weight.
const FEWEST_STEPS: usize = 2;

/// The mean of the finite losses in the last tenth of `steps`, if there are any.
pub(super) fn final_loss(folder: &RunFolder, steps: usize) -> Option<f64> {
    let last_tenth = folder.metrics().filter(|it| it.step > steps - steps.div_ceil(10));
    let losses = last_tenth.filter(|it| !it.skipped).map(|it| f64::from(it.loss));
    let (sum, count) = losses.fold((0.0, 0), |(sum, count), loss| (sum + loss, count + 1));
    (count > 0).then(|| sum / f64::from(count))
}

/// The rows, of so many, that stand for all.
pub(super) fn sample(count: usize) -> impl Iterator<Item = usize> {
    (0..count).step_by(count.div_ceil(SAMPLED_ROWS))
}

impl Job<'_> {
    /// What shows that the run has diverged, if it has. All ranks call this together.
    pub(super) fn divergence(
        &self,
        Progress { first, last, skipped_steps, .. }: &Progress,
        final_loss: Option<f64>,
        on_event: &mut dyn FnMut(Event<'_>),
    ) -> Result<Option<String>> {
        let steps = last.step;
        let first = match first {
            Some(first) if *skipped_steps <= steps / 2 => first,
            _ => return Ok(Some(format!("{skipped_steps} of its {steps} steps were not finite"))),
        };
        if last.val_loss.is_some_and(|loss| !loss.is_finite()) {
            return Ok(Some("its validation loss is not finite".into()));
        }
        // GRPO's loss says how long the better answers were, and nothing of the model.
        if !self.training.has_loss() {
            return Ok(None);
        }
        let is_last_update_unseen =
            last.val_loss.is_none() && (last.skipped || steps <= FEWEST_STEPS);
        let end = match final_loss {
            // Only the validation has seen the last update. `is_sound` tells it from overfitting.
            Some(loss) if !is_last_update_unseen => loss.max(last.val_loss.unwrap_or(loss)),
            _ => {
                let measured = self.loss_on_rows_of(first, on_event)?;
                if !measured.is_finite() {
                    return Ok(Some("its loss is not finite after its last update".into()));
                }
                measured.max(final_loss.unwrap_or(measured))
            }
        };
        let start = f64::from(first.loss);
        if end <= 2.0 * start || end < start + MARGIN || self.is_sound(first, on_event)? {
            return Ok(None);
        }
        Ok(Some(format!("its loss rose from {start:.4} to {end:.4}")))
    }

    /// A loss also rises when the first step had easy rows, or the last ones hard rows. Then the
    /// model is hardly worse on the first step's rows than it was, nor worse than a guess on others.
    fn is_sound(&self, first: &Metrics, on_event: &mut dyn FnMut(Event<'_>)) -> Result<bool> {
        let sample = Vec::from_iter(sample(self.training.count()));
        let guess = match (self.training.label_names().len(), self.model.config()) {
            _ if self.training.rows.preferences().is_some() => 2f64.ln(),
            (labels @ 2.., _) => (labels as f64).ln(),
            (_, Some(config)) if config.kind() == ModelKind::CausalLm => {
                (config.vocabulary_size() as f64).ln()
            }
            _ => f64::INFINITY,
        };
        Ok(self.loss_on_rows_of(first, on_event)? < f64::from(first.loss) + MARGIN / 2.0
            && self.evaluate_rows(&self.training, &sample, on_event)?.loss < guess + MARGIN)
    }

    /// The present model's loss on the rows that a step had.
    fn loss_on_rows_of(&self, step: &Metrics, on_event: &mut dyn FnMut(Event<'_>)) -> Result<f64> {
        let mut order = self.order();
        let rows = order.rows(step.step.saturating_sub(1));
        Ok(self.evaluate_rows(&self.training, rows, on_event)?.loss)
    }
}
