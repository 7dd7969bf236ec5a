//! What a model says of each input.

use std::path::PathBuf;

use rushlight::{Device, Result};
use rushlight_models::ModelFiles;
use serde_json::{Map, Value, json};

use super::EvalSettings;
use super::questions::Questions;
use super::trial::{Test, Trial};
use crate::Event;
use crate::answer::Answer;
use crate::data::Picked;
use crate::errors::invalid;
use crate::objective::Role;
use crate::scorer::Scorer;

/// What a model makes of one input.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Prediction {
    /// The input's number, from 1.
    pub row: usize,
    /// The row's cell in the column `id`, if the table has one.
    pub id: Option<Value>,
    /// By task: `label` and `score`; `value`; `labels` and `scores`; `tags`, with `words` and `spans` of a
    /// plain text; `embedding`; or `text`, `tokens` and `finish`. With a classifier's [`top_k`](crate::Sampling::top_k) there is also `top`.
    pub answer: Map<String, Value>,
    /// The input's file, if it is an image or one text.
    pub path: Option<PathBuf>,
}

impl Prediction {
    /// `row` is counted from 0.
    fn of_answer(
        row: usize,
        id: Option<Value>,
        Answer { text, tokens, is_cut, .. }: Answer,
    ) -> Self {
        let finish = if is_cut { "length" } else { "stop" };
        let fields = [("text", json!(text)), ("tokens", json!(tokens)), ("finish", json!(finish))];
        let answer = Map::from_iter(fields.map(|(key, value)| (key.to_owned(), value)));
        Self { row: row + 1, id, answer, path: None }
    }

    /// All of it as one object.
    pub fn into_json(self) -> Value {
        let mut line = Map::from_iter([("row".to_owned(), self.row.into())]);
        line.extend(self.id.map(|id| ("id".to_owned(), id)));
        line.extend(self.answer);
        line.extend(self.path.map(|path| ("path".to_owned(), json!(path.to_string_lossy()))));
        line.into()
    }
}

/// Loads a model and hands `take` its answer to each row of a table, each line of a text file, or each
/// image in a folder, in order. An empty row among them is answered too, so that none shifts.
///
/// ```no_run
/// use rushlight::Device;
/// use rushlight_models::ModelFiles;
/// use rushlight_train::{EvalSettings, Prediction, predict};
///
/// let (model, settings) = (ModelFiles::folder("run")?, EvalSettings::new("tickets.csv"));
/// let print = |row: Prediction| Ok(println!("{} {}", row.answer["label"], row.answer["score"]));
/// predict(&model, &settings, &Device::best()?, |_event| {}, print)?;
/// # Ok::<(), rushlight::Error>(())
/// ```
pub fn predict(
    model: &ModelFiles,
    settings: &EvalSettings,
    device: &Device,
    mut on_event: impl FnMut(Event<'_>),
    mut take: impl FnMut(Prediction) -> Result<()>,
) -> Result<()> {
    let mut trial = Trial::open(Role::Prediction, model, settings, &mut on_event)?;
    if trial.task.is_of_language() {
        let questions = Questions::read(trial, settings, Picked::All, &mut on_event)?;
        let writer = questions.load_model(model, device)?;
        return questions.answer(&writer, &mut on_event, |row, answer| {
            take(Prediction::of_answer(row, questions.prompts[row].id.clone(), answer))
        });
    }
    let Test { model, set, batch, dtype } = trial.load(model, settings, device, &mut on_event)?;
    let (rows, data) = (Vec::from_iter(0..set.count()), &*set.rows.all);
    let mut report = |done| on_event(Event::Evaluating { done, total: rows.len() });
    let answer = |row, outputs: Vec<f32>| {
        if outputs.iter().any(|value| !value.is_finite()) {
            return Err(invalid(
                "a score is not finite; the model's weights are damaged, its training diverged, or it overflows --dtype f16",
            ));
        }
        let answer = set.objective.predict(data, row, &outputs)?;
        take(Prediction { row: row + 1, id: data.id(row).cloned(), answer, path: data.path(row) })
    };
    Scorer::new(&model, &set, &rows, batch, dtype).infer(&rows, &mut report, answer).map(drop)
}
