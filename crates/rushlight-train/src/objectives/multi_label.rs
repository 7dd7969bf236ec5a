//! Any number of labels for each text or pair of texts.

use rushlight::{DType, Device, IGNORED_LABEL, Reduction, Result, Tensor};
use rushlight_models::{ModelConfig, ModelKind, TextClassifier, Tokens};
use serde_json::{Map, Value};

use super::classify::ranked;
use super::{Texts, labelling_defaults, number};
use crate::measures::labels::{Counts, figures};
use crate::{
    Defaults, Evaluation, Examples, Loss, Measure, Objective, PassRows, Reader, Start, Task,
};

/// A label applies if its probability is above this.
const THRESHOLD: f32 = 0.5;

/// The task `multi-label`: the binary cross-entropy of each label, as a mean over a row's labels,
/// measured by micro and macro F1.
#[derive(Clone, Copy, Debug, Default)]
pub struct MultiLabel {
    pub(super) top_k: Option<usize>,
}

impl Objective for MultiLabel {
    type Data = Texts;
    type Model = TextClassifier;
    /// With `[scored, labels]` of 1 where a label applies.
    type Batch = (Tokens, Tensor);

    fn read(&mut self, reader: &mut Reader<'_>) -> Result<Texts> {
        reader.use_head(ModelKind::TextClassifier)?;
        Texts::read_labelled(reader, Task::MultiLabel)
    }

    fn model(&self, start: &Start<'_>) -> Result<TextClassifier> {
        start.pretrained()
    }

    fn collate(&self, data: &Texts, pass: &PassRows, device: &Device) -> Result<Self::Batch> {
        let labels = data.label_names().len();
        let mut applies = vec![0f32; pass.room.scored * labels];
        for (row, own) in pass.rows().zip(applies.chunks_mut(labels)) {
            data.labels(row).for_each(|label| own[label] = 1.0);
        }
        Ok((
            data.tokens_of(pass, device),
            Tensor::from_vec(applies, [pass.room.scored, labels], device),
        ))
    }

    fn loss(&self, model: &TextClassifier, (tokens, applies): &Self::Batch) -> Loss {
        let logits = model.forward(tokens).to(DType::F32);
        let losses =
            logits.binary_cross_entropy_with_logits(applies, Reduction::None).mean_dim(1, false);
        let sum = tokens.targets().ne(IGNORED_LABEL).select(losses, 0.0).sum();
        Loss { sum, outputs: Some(logits.sigmoid()) }
    }

    fn measure(
        &self,
        data: &Texts,
        outputs: &[(usize, Vec<f32>)],
        evaluation: &mut Evaluation,
    ) -> Result<()> {
        let names = data.label_names();
        let mut counts = vec![Counts::default(); names.len()];
        for (row, chances) in outputs {
            let mut applies = vec![false; names.len()];
            data.labels(*row).for_each(|label| applies[label] = true);
            for ((counts, &chance), is_due) in counts.iter_mut().zip(chances).zip(applies) {
                counts.due += usize::from(is_due);
                counts.given += usize::from(chance > THRESHOLD);
                counts.right += usize::from(is_due && chance > THRESHOLD);
            }
        }
        let macro_f1 = counts.iter().map(Counts::f1).sum::<f64>() / names.len() as f64;
        evaluation.measures.push(Measure::score("micro_f1", Counts::total(&counts).f1()));
        evaluation.measures.push(Measure::score("macro_f1", macro_f1));
        evaluation.labels = figures(names.iter().map(String::as_str).zip(&counts));
        Ok(())
    }

    fn predict(&self, data: &Texts, _: usize, chances: &[f32]) -> Result<Map<String, Value>> {
        let (names, mut all) =
            (data.label_names(), Vec::from_iter(chances.iter().copied().enumerate()));
        let applying = all.iter().filter(|&&(_, chance)| chance > THRESHOLD);
        let mut fields = Map::new();
        fields.insert(
            "labels".into(),
            applying.clone().map(|&(label, _)| names[label].as_str()).collect(),
        );
        fields.insert("scores".into(), applying.map(|&(_, chance)| number(chance)).collect());
        if let Some(count) = self.top_k {
            all.sort_by(|one, other| other.1.total_cmp(&one.1));
            fields.insert("top".into(), ranked(names, all.into_iter().take(count)).into());
        }
        Ok(fields)
    }

    fn defaults(&self, config: Option<&ModelConfig>) -> Defaults {
        labelling_defaults(config)
    }
}
