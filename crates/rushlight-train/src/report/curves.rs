//! A run's metrics as curves.

use std::collections::HashMap;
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
    pub figures: NamedCurves,
    /// The validation's, in the task's order.
    pub measures: NamedCurves,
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
            figures: NamedCurves::default(),
            measures: NamedCurves::default(),
        };
        for metrics in read_metrics(folder) {
            curves.loss.add(metrics.step, Some(metrics.loss.into()));
            curves.lr.add(metrics.step, Some(metrics.lr));
            curves.grad_norm.add(metrics.step, Some(metrics.grad_norm.into()));
            curves.val_loss.add(metrics.step, metrics.val_loss);
            for (name, value) in metrics.figures() {
                curves.figures.found(name, || Curve::new(steps)).add(metrics.step, Some(value));
            }
            for (name, value) in metrics.measures() {
                curves.measures.found(name, || before(name)).add(metrics.step, Some(value));
            }
        }
        curves
    }
}

#[derive(Default)]
pub(super) struct NamedCurves {
    /// In the order in which they first stand.
    pub names: Vec<String>,
    curves: HashMap<String, Curve>,
}

impl NamedCurves {
    pub fn get(&self, name: &str) -> Option<&Curve> {
        self.curves.get(name)
    }

    /// The curve of this name, which is `new` if there is none yet.
    fn found(&mut self, name: &str, new: impl FnOnce() -> Curve) -> &mut Curve {
        self.curves.entry(name.to_owned()).or_insert_with(|| {
            self.names.push(name.to_owned());
            new()
        })
    }
}
