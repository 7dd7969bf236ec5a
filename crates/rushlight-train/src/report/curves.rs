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
    /// Those of the steps' own rows.
    pub figures: Vec<(String, Curve)>,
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
        let mut curves = Self {
            steps,
            loss,
            lr,
            grad_norm,
            val_loss: before("loss"),
            figures: Vec::new(),
            measures: Vec::new(),
        };
        for metrics in read_metrics(folder) {
            curves.loss.add(metrics.step, Some(metrics.loss.into()));
            curves.lr.add(metrics.step, Some(metrics.lr));
            curves.grad_norm.add(metrics.step, Some(metrics.grad_norm.into()));
            curves.val_loss.add(metrics.step, metrics.val_loss);
            for (name, value) in metrics.figures() {
                found(&mut curves.figures, name, || Curve::new(steps))
                    .add(metrics.step, Some(value));
            }
            for (name, value) in metrics.measures() {
                found(&mut curves.measures, name, || before(name)).add(metrics.step, Some(value));
            }
        }
        curves
    }
}

pub(super) fn named<'a>(curves: &'a [(String, Curve)], name: &str) -> Option<&'a Curve> {
    curves.iter().find(|(own, _)| own == name).map(|(_, curve)| curve)
}

/// The curve of this name, which is `new` if there is none yet.
fn found<'a>(
    curves: &'a mut Vec<(String, Curve)>,
    name: &str,
    new: impl FnOnce() -> Curve,
) -> &'a mut Curve {
    let at = curves.iter().position(|(own, _)| own == name).unwrap_or_else(|| {
        curves.push((name.to_owned(), new()));
        curves.len() - 1
    });
    &mut curves[at].1
}
