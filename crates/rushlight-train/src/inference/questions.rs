//! A file of prompts, which `predict` answers and `eval` also grades.

use rushlight::{Device, Result};
use rushlight_models::{CausalLm, GenerateSettings, ModelFiles, Tokenizer};

use super::EvalSettings;
use super::trial::Trial;
use crate::answer::{Answer, Answerer};
use crate::data::{Asked, Picked, Prompt, Purpose, Source};
use crate::grading::{Grades, Judge};
use crate::{Event, Reading};

/// Prompts that suit a model.
pub(super) struct Questions<'a> {
    pub trial: Trial,
    settings: &'a EvalSettings,
    pub prompts: Vec<Prompt>,
}

impl EvalSettings {
    fn generating_on(&self, device: &Device) -> GenerateSettings {
        let mut settings = self.sampling.for_answers(self.seed, self.dtype_on(device));
        settings.batch = self.batch.unwrap_or(settings.batch);
        settings
    }
}

impl<'a> Questions<'a> {
    pub fn read(
        mut trial: Trial,
        settings: &'a EvalSettings,
        picked: Picked<'_>,
        on_event: &mut dyn FnMut(Event<'_>),
    ) -> Result<Self> {
        let (data, grading) = (&trial.data, &settings.grading);
        let asked = Asked { is_answering: true, ..Purpose::Language.into() };
        let reading = Reading { is_graded: grading.is_on(), ..settings.reading.clone() };
        let source = Source::open(data, &reading, asked)?;
        on_event(Event::Reading {
            path: &data.path,
            layout: &source.describe(),
            task: source.task(),
        });
        if grading.grader.is_some() {
            on_event(Event::Remark { path: &data.path, remark: &source.describe_right_answer() });
        }
        let prompts = source.prompts(tokenizer(&trial), picked, grading.is_own())?;
        let most = settings.seq.unwrap_or(trial.pretrained.config.context_length());
        prompts.iter().try_for_each(|prompt| prompt.check_length(most))?;
        trial.opened = Some(source);
        Ok(Self { trial, settings, prompts })
    }

    pub fn load_model(&self, files: &ModelFiles, device: &Device) -> Result<CausalLm> {
        let config =
            self.trial.pretrained.config.clone().weights_dtype(self.settings.dtype_on(device));
        CausalLm::load(&config.four_bits(self.settings.four_bits), files, device)
    }

    pub fn grade(
        &self,
        model: &CausalLm,
        mut judge: Judge,
        on_event: &mut dyn FnMut(Event<'_>),
    ) -> Result<Grades> {
        let mut grades = Grades::default();
        self.answer(model, on_event, |row, answer| {
            judge.grade(&self.prompts[row], &answer, &mut grades).map(drop)
        })?;
        judge.finish()?;
        Ok(grades)
    }

    /// Hands `take` each answer in order, and warns of those that were cut off.
    pub fn answer(
        &self,
        model: &CausalLm,
        on_event: &mut dyn FnMut(Event<'_>),
        mut take: impl FnMut(usize, Answer) -> Result<()>,
    ) -> Result<()> {
        let answerer = Answerer {
            model,
            tokenizer: tokenizer(&self.trial),
            settings: self.settings.generating_on(model.device()),
            stop: &self.settings.sampling.stop,
        };
        let (total, mut cut) = (self.prompts.len(), 0);
        let finished = |row, answer: Answer| {
            cut += usize::from(answer.is_cut);
            take(row, answer)?;
            on_event(Event::Evaluating { done: row + 1, total });
            Ok(())
        };
        answerer.answer(&Vec::from_iter(&self.prompts), || Ok(()), finished)?;
        if cut > 0 {
            let most = answerer.settings.max_tokens;
            log::warn!(
                "{cut} of {total} answers were cut off, by --max-tokens {most} or by the model's context"
            );
        }
        Ok(())
    }
}

fn tokenizer(trial: &Trial) -> &Tokenizer {
    trial.pretrained.preprocessor.tokenizer().expect("a language model has one")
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
