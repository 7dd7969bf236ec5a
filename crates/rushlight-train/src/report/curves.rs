//! A run's metrics as curves.

use std::path::Path;

use super::Summary;
use super::chart::Curve;
use crate::run_folder::read_metrics;

pub(super) struct Curves {
    pub steps: usize,
    pub loss: Curve,
    pub lr: Curve,
    pub grad_norm: Curve,
    pub val_loss: Curve,
    /// The validation's, in the task's order.
    pub measures: Vec<(String, Curve)>,
}

impl Curves {
    /// Those of the run in `folder`. The validation's start with the figures before the first step.
    pub fn of(folder: &Path, summary: &Summary) -> Self {
        let steps = read_metrics(folder).map(|metrics| metrics.step).max().unwrap_or(0).max(1);
        let before = |name: &str| {
            // Evaluations are few enough to be drawn where they were.
            let mut curve = Curve::new(steps / 10);
            curve.add(0, summary.before.as_ref().and_then(|figures| figures.get(name)?.as_f64()));
            curve
        };
        let [loss, lr, grad_norm] = [(); 3].map(|()| Curve::new(steps));
        let mut curves =
            Self { steps, loss, lr, grad_norm, val_loss: before("loss"), measures: Vec::new() };
        for metrics in read_metrics(folder) {
            curves.loss.add(metrics.step, Some(metrics.loss.into()));
            curves.lr.add(metrics.step, Some(metrics.lr));
            curves.grad_norm.add(metrics.step, Some(metrics.grad_norm.into()));
            curves.val_loss.add(metrics.step, metrics.val_loss);
            for (name, value) in metrics.measures() {
                let known = curves.measures.iter().position(|(known, _)| known == name);
                let at = known.unwrap_or_else(|| {
                    curves.measures.push((name.to_owned(), before(name)));
                    curves.measures.len() - 1
                });
                curves.measures[at].1.add(metrics.step, Some(value));
            }
        }
        curves
    }
}
