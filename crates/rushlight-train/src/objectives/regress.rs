//! A value for each text or pair of texts, as a reranker gives.

use rushlight::{DType, Device, IGNORED_LABEL, Result, Tensor};
use rushlight_models::{ModelConfig, ModelKind, Problem, TextClassifier, Tokens};
use serde_json::{Map, Value};

use super::{Texts, labelling_defaults, number};
use crate::measures::values::spearman;
use crate::{Defaults, Evaluation, Loss, Measure, Objective, PassRows, Reader, Start, Task};

/// What `transformers` calls the only output.
const OUTPUT: &str = "LABEL_0";

/// The task `regress`: the squared error of each row's value, measured by its mean and by Spearman's correlation.
#[derive(Clone, Copy, Debug, Default)]
pub struct Regress;

impl Objective for Regress {
    type Data = Texts;
    type Model = TextClassifier;
    /// With the value of each scored row.
    type Batch = (Tokens, Tensor);

    fn read(&mut self, reader: &mut Reader<'_>) -> Result<Texts> {
        reader.use_head(ModelKind::TextClassifier)?;
        if reader.is_training() {
            let own = reader.config()?.label_names();
            let names = if own.len() == 1 { own.to_vec() } else { vec![OUTPUT.into()] };
            reader.use_labels(names, Problem::Value)?;
        }
        Texts::read(reader, Task::Regress)
    }

    fn model(&self, start: &Start<'_>) -> Result<TextClassifier> {
        start.pretrained()
    }

    fn collate(&self, data: &Texts, pass: &PassRows, device: &Device) -> Result<Self::Batch> {
        let mut values = Vec::from_iter(pass.rows().map(|row| data.value(row)));
        values.resize(pass.room.scored, 0.0);
        Ok((data.tokens_of(pass, device), Tensor::from_vec(values, [pass.room.scored], device)))
    }

    fn loss(&self, model: &TextClassifier, (tokens, values): &Self::Batch) -> Loss {
        let given = model.forward(tokens).to(DType::F32).squeeze(1);
        let errors = tokens.targets().ne(IGNORED_LABEL).select(&given - values, 0.0);
        Loss { sum: errors.square().sum(), outputs: Some(given) }
    }

    fn measure(
        &self,
        data: &Texts,
        outputs: &[(usize, Vec<f32>)],
        evaluation: &mut Evaluation,
    ) -> Result<()> {
        let pairs =
            outputs.iter().map(|(row, given)| (f64::from(data.value(*row)), f64::from(given[0])));
        let (due, given): (Vec<_>, Vec<_>) = pairs.unzip();
        let squares: f64 = due.iter().zip(&given).map(|(due, given)| (due - given).powi(2)).sum();
        evaluation.measures.push(Measure::error("mse", squares / due.len() as f64));
        evaluation.measures.push(Measure::score("spearman", spearman(&due, &given)));
        Ok(())
    }

    fn predict(&self, _: &Texts, _: usize, outputs: &[f32]) -> Result<Map<String, Value>> {
        Ok(Map::from_iter([("value".to_owned(), number(outputs[0]))]))
    }

    fn defaults(&self, config: Option<&ModelConfig>) -> Defaults {
        // A trained reranker would forget at the rate that a new head needs.
        match config {
            Some(config) if !config.has_new_head() => {
                Defaults { lr: 2e-5, lora_lr: 2e-4, ..Defaults::default() }
            }
            _ => labelling_defaults(config),
        }
    }
}
