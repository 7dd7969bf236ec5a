//! One label for each text or pair of texts, and what other objectives with classes share.

use rushlight::{DType, Device, Result, Tensor};
use rushlight_models::{ModelConfig, ModelKind, TextClassifier, Tokens};
use serde_json::{Map, Value, json};

use super::{Texts, labelling_defaults, number};
use crate::measures::labels::{Counts, confusions, figures, share};
use crate::{
    Defaults, Evaluation, Examples, Loss, Measure, Objective, PassRows, Reader, Start, Task,
};

/// The task `classify` on texts: the cross-entropy of each row's label, measured by accuracy and macro F1.
#[derive(Clone, Copy, Debug, Default)]
pub struct Classify {
    pub(super) top_k: Option<usize>,
}

impl Objective for Classify {
    type Data = Texts;
    type Model = TextClassifier;
    type Batch = Tokens;

    fn read(&mut self, reader: &mut Reader<'_>) -> Result<Texts> {
        reader.use_head(ModelKind::TextClassifier)?;
        Texts::read_labelled(reader, Task::Classify)
    }

    fn model(&self, start: &Start<'_>) -> Result<TextClassifier> {
        start.pretrained()
    }

    fn collate(&self, data: &Texts, pass: &PassRows, device: &Device) -> Result<Tokens> {
        Ok(data.tokens_of(pass, device))
    }

    fn loss(&self, model: &TextClassifier, tokens: &Tokens) -> Loss {
        Loss::of_classes(&model.forward(tokens), &tokens.targets(), self.top_k.unwrap_or(1))
    }

    fn measure(
        &self,
        data: &Texts,
        outputs: &[(usize, Vec<f32>)],
        evaluation: &mut Evaluation,
    ) -> Result<()> {
        measure_classes(data, outputs, evaluation);
        Ok(())
    }

    fn predict(&self, data: &Texts, _: usize, outputs: &[f32]) -> Result<Map<String, Value>> {
        Ok(predict_class(data.label_names(), outputs, self.top_k))
    }

    fn defaults(&self, config: Option<&ModelConfig>) -> Defaults {
        labelling_defaults(config)
    }
}

impl Loss {
    /// The cross-entropy of `logits`, which are `[items, classes]`. Its outputs, which the built-in
    /// classifiers measure, are each of the `top` likeliest classes followed by its probability.
    pub fn of_classes(logits: &Tensor, targets: &Tensor, top: usize) -> Self {
        let chances = logits.detach().to(DType::F32).softmax(1);
        let (chances, classes) = match top.min(logits.size(1)) {
            1 => chances.max_with_index(1, true),
            top => chances.topk(top, 1, true),
        };
        let outputs = Tensor::stack(&[classes.to(DType::F32), chances], 2);
        Self { sum: logits.cross_entropy_per_label(targets).sum(), outputs: Some(outputs) }
    }
}

/// Each class and its probability, in outputs of [`Loss::of_classes`].
pub(super) fn chosen(outputs: &[f32]) -> impl Iterator<Item = (usize, f32)> {
    outputs.as_chunks().0.iter().map(|&[class, chance]| (class as usize, chance))
}

pub(super) fn measure_classes(
    data: &dyn Examples,
    outputs: &[(usize, Vec<f32>)],
    evaluation: &mut Evaluation,
) {
    let pairs = outputs
        .iter()
        .filter_map(|(row, outputs)| Some((data.class(*row)?, chosen(outputs).next()?.0)));
    measure_pairs(&Vec::from_iter(pairs), data.label_names(), evaluation);
}

/// Each pair is the right class and the model's.
pub(super) fn measure_pairs(
    pairs: &[(usize, usize)],
    names: &[String],
    evaluation: &mut Evaluation,
) {
    let mut counts = vec![Counts::default(); names.len()];
    for &(due, given) in pairs {
        counts[due].due += 1;
        counts[given].given += 1;
        counts[due].right += usize::from(due == given);
    }
    let (total, labels) =
        (Counts::total(&counts), figures(names.iter().map(String::as_str).zip(&counts)));
    let macro_f1 = labels.iter().map(|label| label.f1).sum::<f64>() / labels.len() as f64;
    evaluation.measures.push(Measure::score("accuracy", share(total.right, total.due)));
    evaluation.measures.push(Measure::score("macro_f1", macro_f1));
    (evaluation.labels, evaluation.confusions) = (labels, confusions(pairs.iter().copied(), names));
}

pub(super) fn predict_class(
    names: &[String],
    outputs: &[f32],
    top_k: Option<usize>,
) -> Map<String, Value> {
    let ranked = ranked(names, chosen(outputs));
    let mut fields = ranked[0].as_object().cloned().expect("each is an object");
    if top_k.is_some() {
        fields.insert("top".into(), ranked.into());
    }
    fields
}

/// An object with the `label` and the `score` of each class.
pub(super) fn ranked(names: &[String], classes: impl Iterator<Item = (usize, f32)>) -> Vec<Value> {
    classes.map(|(class, chance)| json!({"label": names[class], "score": number(chance)})).collect()
}
