//! A language model's answers to a file of prompts.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ops::ControlFlow;

use rushlight::{Device, Result};
use rushlight_models::{
    CausalLm, GenerateSettings, Generated, ModelFiles, Stop, TextStream, Tokenizer,
};
use serde_json::{Map, json};

use crate::data::{Asked, Prompt, Purpose, Source};
use crate::errors::invalid;
use crate::grading::Judge;
use crate::task::Trial;
use crate::{EvalSettings, Evaluation, Event, Measure, Prediction, Sampling};

/// Prompts that suit a model.
pub(crate) struct Questions<'a> {
    pub trial: Trial,
    settings: &'a EvalSettings,
    pub prompts: Vec<Prompt>,
}

struct Answer {
    text: String,
    tokens: Vec<u32>,
    /// Whether it ran out of tokens before it ended.
    is_cut: bool,
}

impl EvalSettings {
    fn generating_on(&self, device: &Device) -> GenerateSettings {
        let mut settings = GenerateSettings::default();
        (settings.max_tokens, settings.temperature) = (Sampling::ANSWER_TOKENS, 0.0);
        settings.batch = self.batch.unwrap_or(settings.batch);
        settings.dtype = Some(self.dtype_on(device));
        self.sampling.over(settings)
    }
}

impl<'a> Questions<'a> {
    pub fn read(
        trial: Trial,
        settings: &'a EvalSettings,
        on_event: &mut dyn FnMut(Event<'_>),
    ) -> Result<Self> {
        let data = &trial.data;
        let asked = Asked { is_answering: true, ..Purpose::Language.into() };
        let source = Source::open(data, &settings.reading, asked)?;
        on_event(Event::Reading {
            path: &data.path,
            layout: &source.describe(),
            task: source.task(),
        });
        if settings.grading.grader.is_some() {
            on_event(Event::Remark { path: &data.path, remark: &source.describe_right_answer() });
        }
        let mut questions = Self { trial, settings, prompts: Vec::new() };
        let keeps_cells = settings.grading.grader_command.is_some();
        questions.prompts = source.prompts(questions.tokenizer(), keeps_cells)?;
        let config = &questions.trial.pretrained.config;
        let most = settings.seq.unwrap_or(config.context_length());
        for Prompt { tokens, place, .. } in &questions.prompts {
            if tokens.len() > most {
                let count = tokens.len();
                return Err(invalid(format_args!(
                    "{place}: the prompt has {count} tokens, but the model is to read at most {most}; shorten it"
                )));
            }
        }
        Ok(questions)
    }

    fn tokenizer(&self) -> &Tokenizer {
        self.trial.pretrained.preprocessor.tokenizer().expect("a language model has one")
    }

    pub fn load_model(&self, files: &ModelFiles, device: &Device) -> Result<CausalLm> {
        let config =
            self.trial.pretrained.config.clone().weights_dtype(self.settings.dtype_on(device));
        CausalLm::load(&config.four_bits(self.settings.four_bits), files, device)
    }

    pub fn predict(
        &self,
        model: &CausalLm,
        on_event: &mut dyn FnMut(Event<'_>),
        mut take: impl FnMut(Prediction) -> Result<()>,
    ) -> Result<()> {
        let predicted = |row: usize, Answer { text, tokens, is_cut }| {
            let finish = if is_cut { "length" } else { "stop" };
            let fields =
                [("text", json!(text)), ("tokens", json!(tokens)), ("finish", json!(finish))];
            let answer = Map::from_iter(fields.map(|(key, value)| (key.to_owned(), value)));
            take(Prediction { row: row + 1, id: self.prompts[row].id.clone(), answer, path: None })
        };
        self.answer(model, on_event, predicted).map(drop)
    }

    /// Adds the mean grade, and the share of the answers that were cut off.
    pub fn grade(
        &self,
        model: &CausalLm,
        mut judge: Judge,
        evaluation: &mut Evaluation,
        on_event: &mut dyn FnMut(Event<'_>),
    ) -> Result<()> {
        let (mut sum, count) = (0.0, self.prompts.len() as f64);
        let add = |row: usize, answer: Answer| {
            judge.grade(&self.prompts[row], &answer.text).map(|grade| sum += grade)
        };
        let cut = self.answer(model, on_event, add)?;
        evaluation.measures.extend([
            Measure::score("grade", sum / count),
            Measure::error("cut_off", cut as f64 / count),
        ]);
        judge.finish()
    }

    /// Hands `take` each answer in order, and returns how many were cut off.
    fn answer(
        &self,
        model: &CausalLm,
        on_event: &mut dyn FnMut(Event<'_>),
        mut take: impl FnMut(usize, Answer) -> Result<()>,
    ) -> Result<usize> {
        let (sampling, total) = (&self.settings.sampling, self.prompts.len());
        let settings = self.settings.generating_on(model.device());

        let (streams, mut cut) = (RefCell::new(HashMap::new()), 0);
        let on_token = |row, token| {
            if sampling.stop.is_empty() {
                return ControlFlow::Continue(());
            }
            // A token that cannot be decoded is reported with the whole text.
            let mut streams = streams.borrow_mut();
            let stream = streams.entry(row).or_insert_with(|| self.stream(row));
            let has_stopped =
                stream.as_mut().is_ok_and(|it| it.push(token).is_ok() && it.has_stopped());
            if has_stopped { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        };
        let finished = |row, Generated { tokens, stop, .. }| {
            streams.borrow_mut().remove(&row);
            let mut stream = self.stream(row)?;
            let text =
                tokens.iter().map(|&token| stream.push(token)).collect::<Result<String>>()?;
            let is_cut = matches!(stop, Stop::MaxTokens | Stop::ContextFull);
            cut += usize::from(is_cut);
            take(row, Answer { text: text + &stream.finish()?, tokens, is_cut })?;
            on_event(Event::Evaluating { done: row + 1, total });
            Ok(())
        };
        let prompts = Vec::from_iter(self.prompts.iter().map(|prompt| &prompt.tokens));
        model.generate_all(&prompts, &settings, on_token, finished)?;
        if cut > 0 {
            let most = settings.max_tokens;
            log::warn!(
                "{cut} of {total} answers were cut off, by --max-tokens {most} or by the model's context"
            );
        }
        Ok(cut)
    }

    /// For the text that follows the prompt of `row`.
    fn stream(&self, row: usize) -> Result<TextStream<'_>> {
        let mut stream = self.tokenizer().text_stream();
        if !self.prompts[row].is_templated {
            stream.skip(&self.prompts[row].tokens)?;
        }
        stream.stop_at(&self.settings.sampling.stop);
        Ok(stream)
    }
}

#[cfg(test)]
mod tests {
    use rushlight::DType;

    use super::*;

    #[test]
    fn answers_are_in_f32_if_that_is_asked_of_a_device_that_prefers_bf16() {
        let (mut settings, device) = (EvalSettings::new("a.csv"), rushlight::testing::dry_run());
        assert_eq!(settings.generating_on(&device).dtype, Some(DType::BF16));
        settings.dtype = Some(DType::F32);
        assert_eq!(settings.generating_on(&device).dtype, Some(DType::F32));
    }
}
