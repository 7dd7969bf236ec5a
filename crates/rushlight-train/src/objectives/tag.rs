//! A tag for each word, as for named entities.

use std::collections::BTreeMap;

use rushlight::{Device, Result};
use rushlight_models::{ModelConfig, ModelKind, TokenClassifier, Tokenizer, Tokens};
use serde_json::{Map, Value, json};

use super::classify::{chosen, measure_pairs};
use super::{Texts, labelling_defaults, number};
use crate::measures::entities::entities;
use crate::measures::labels::{Counts, confusions, figures, share};
use crate::{
    Defaults, Evaluation, Examples, Loss, Measure, Objective, PassRows, Reader, Start, Task,
};

/// The task `tag`: the cross-entropy of each word's tag at its first piece, measured by F1 over entities.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tag;

impl Objective for Tag {
    type Data = Texts;
    type Model = TokenClassifier;
    type Batch = Tokens;

    fn read(&mut self, reader: &mut Reader<'_>) -> Result<Texts> {
        // A trained tagger keeps the tokenizer that it learned with.
        if reader.is_training() && Task::of_head(reader.config()?) != Some(Task::Tag) {
            reader.tokenizer_mut()?.add_prefix_space()?;
        }
        reader.use_head(ModelKind::TokenClassifier)?;
        let texts = Texts::read_labelled(reader, Task::Tag)?;
        if reader.has_answers() && are_numbers(texts.label_names()) {
            log::warn!(
                "the tags of {} are numbers, which mark no entities, so only words are measured; write names such as B-PER for F1 and spans",
                reader.path().display()
            );
        }
        Ok(texts)
    }

    fn model(&self, start: &Start<'_>) -> Result<TokenClassifier> {
        start.pretrained()
    }

    fn collate(&self, data: &Texts, pass: &PassRows, device: &Device) -> Result<Tokens> {
        Ok(data.tokens_of(pass, device))
    }

    fn loss(&self, model: &TokenClassifier, tokens: &Tokens) -> Loss {
        Loss::of_classes(&model.forward(tokens), &tokens.targets(), 1)
    }

    fn measure(
        &self,
        data: &Texts,
        outputs: &[(usize, Vec<f32>)],
        evaluation: &mut Evaluation,
    ) -> Result<()> {
        let names = data.label_names();
        if are_numbers(names) {
            let pairs = outputs.iter().flat_map(|(row, outputs)| {
                data.labels(*row).zip(chosen(outputs).map(|(tag, _)| tag))
            });
            measure_pairs(&Vec::from_iter(pairs), names, evaluation);
            return Ok(());
        }
        let (mut counts, mut words) = (BTreeMap::<&str, Counts>::new(), Vec::new());
        for (row, outputs) in outputs {
            let pairs = Vec::from_iter(data.labels(*row).zip(chosen(outputs).map(|(tag, _)| tag)));
            let due = entities(pairs.iter().map(|&(due, _)| &*names[due]));
            due.iter().for_each(|(kind, _)| counts.entry(kind).or_default().due += 1);
            for given in entities(pairs.iter().map(|&(_, given)| &*names[given])) {
                let same_start = due.binary_search_by_key(&given.1.start, |(_, words)| words.start);
                let counts = counts.entry(given.0).or_default();
                counts.given += 1;
                counts.right += usize::from(same_start.is_ok_and(|at| due[at] == given));
            }
            words.extend(pairs);
        }
        let total = Counts::total(counts.values());
        let right_words = words.iter().filter(|(due, given)| due == given).count();
        evaluation.measures.extend([
            Measure::score("f1", total.f1()),
            Measure::score("precision", total.precision()),
            Measure::score("recall", total.recall()),
            Measure::score("accuracy", share(right_words, words.len())),
        ]);
        evaluation.labels = figures(counts.iter().map(|(&kind, counts)| (kind, counts)));
        evaluation.confusions = confusions(words, names);
        Ok(())
    }

    fn predict(&self, data: &Texts, row: usize, outputs: &[f32]) -> Result<Map<String, Value>> {
        let (tags, chances): (Vec<_>, Vec<_>) =
            chosen(outputs).map(|(tag, chance)| (&*data.label_names()[tag], chance)).unzip();
        let mut fields = Map::from_iter([("tags".to_owned(), json!(tags))]);
        if let Some(text) = data.plain_text(row) {
            let words = Tokenizer::split_words(text)?;
            let starts = Vec::from_iter(text.char_indices().map(|(at, _)| at));
            let characters = |bytes: usize| starts.partition_point(|&at| at < bytes);
            let spans = entities(tags).into_iter().map(|(kind, own)| {
                let (start, end) = (words[own.start].start, words[own.end - 1].end);
                let score = number(chances[own.clone()].iter().sum::<f32>() / own.len() as f32);
                json!({"label": kind, "text": text[start..end], "start": characters(start), "end": characters(end), "score": score})
            });
            fields.insert("words".into(), words.iter().map(|word| &text[word.clone()]).collect());
            if !are_numbers(data.label_names()) {
                fields.insert("spans".into(), spans.collect());
            }
        }
        Ok(fields)
    }

    fn defaults(&self, config: Option<&ModelConfig>) -> Defaults {
        labelling_defaults(config)
    }
}

/// As `datasets` exports tags, and as `transformers` names those that it was not told.
fn are_numbers(tags: &[String]) -> bool {
    tags.iter().all(|tag| tag.trim_start_matches("LABEL_").parse::<i64>().is_ok())
}
