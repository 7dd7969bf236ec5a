//! A classifier's label for each input.

use std::path::PathBuf;

use rushlight::{DType, Device, Result, Tensor};
use rushlight_models::ModelFiles;

use crate::errors::invalid;
use crate::evaluate::Scorer;
use crate::task::{Batch, Role, Test};
use crate::{EvalSettings, Event};

/// What a classifier makes of one input.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Prediction {
    /// The likeliest label.
    pub label: String,
    /// Its probability.
    pub score: f32,
    /// The row's cell in the column `id`, if the table has one.
    pub id: Option<serde_json::Value>,
    /// The input's file, if it is an image or one text.
    pub path: Option<PathBuf>,
}

/// Loads a classifier and labels each row of a table, each line of a text file, or each image in a
/// folder, in order. An empty row among them is labelled too, so that none shifts.
///
/// ```no_run
/// use rushlight::Device;
/// use rushlight_models::ModelFiles;
/// use rushlight_train::{EvalSettings, predict};
///
/// let (model, settings) = (ModelFiles::folder("run/model")?, EvalSettings::new("tickets.csv"));
/// for row in predict(&model, &settings, &Device::best()?, |_event| {})? {
///     println!("{} {:.2}", row.label, row.score);
/// }
/// # Ok::<(), rushlight::Error>(())
/// ```
pub fn predict(
    model: &ModelFiles,
    settings: &EvalSettings,
    device: &Device,
    mut on_event: impl FnMut(Event<'_>),
) -> Result<Vec<Prediction>> {
    let Test { model, examples, batch, dtype } =
        Test::load(Role::Prediction, model, settings, device, &mut on_event)?;
    let record = |batch: &Batch| {
        let (score, class) = model.logits(batch).to(DType::F32).softmax(1).max_with_index(1, false);
        Tensor::stack(&[class.to(DType::F32), score], 1)
    };
    let mut best = vec![[0.0; 2]; examples.count()];
    let rows = Vec::from_iter(0..examples.count());
    let mut report = |done| on_event(Event::Evaluating { done, total: rows.len() });
    let scorer = Scorer::new(&model, &*examples, &rows, batch, dtype);
    scorer.infer(&rows, record, &mut report, |pass, values| {
        pass.rows().zip(values.as_chunks().0).for_each(|(row, pair)| best[row] = *pair);
    })?;
    if best.iter().any(|[_, score]| !score.is_finite()) {
        return Err(invalid(
            "a score is not finite; the model's weights are damaged, its training diverged, or it overflows --dtype f16",
        ));
    }
    let labels = model.config().label_names();
    let predictions = best.into_iter().enumerate().map(|(row, [class, score])| {
        let (id, path) = (examples.id(row).cloned(), examples.path(row));
        Prediction { label: labels[class as usize].clone(), score, id, path }
    });
    Ok(predictions.collect())
}
