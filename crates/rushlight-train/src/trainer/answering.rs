//! The model's answers to validation prompts during a run: a few for the report, or all for a grader.

use rushlight::Result;
use rushlight_models::CausalLm;

use super::Job;
use super::examiner::Halt;
use super::vigil::Vigil;
use crate::Event;
use crate::answer::{Answer, Answerer};
use crate::data::Prompt;
use crate::errors::invalid;

/// The usual length of an answer that is only shown.
const SHOWN_TOKENS: usize = 64;

impl Job<'_> {
    /// Rank 0's answers to the prompts of a run without a grader. A run does not fail for want of
    /// them. All ranks call this together.
    pub(super) fn answers_to_show(&self) -> Result<Vec<String>> {
        if self.prompts.is_empty() {
            return Ok(Vec::new());
        }
        let (mut vigil, mut texts) =
            (Vigil::start(self.ranks, &self.settings.interrupt)?, Vec::new());
        if self.ranks.is_first() {
            // No resume would make up for them, so an interrupt waits for answers of the usual length.
            let mut patience = (SHOWN_TOKENS + 2) * self.prompts.len();
            let keep_in_touch = || {
                patience = patience.saturating_sub(1);
                match vigil.is_interrupted()? && patience == 0 {
                    true => Err(invalid("it was interrupted")),
                    false => Ok(()),
                }
            };
            match self.answer(&Vec::from_iter(&self.prompts), keep_in_touch, |_| {}) {
                Ok(answers) => texts.extend(answers.into_iter().map(|answer| answer.text)),
                Err(error) => log::warn!("no answers for the report: {error}"),
            }
        }
        vigil.finish().map(|_| texts)
    }

    /// The answers to all prompts, of which each rank writes a share. All ranks get the same result.
    pub(super) fn answers_to_grade(
        &self,
        on_event: &mut dyn FnMut(Event<'_>),
    ) -> Result<std::result::Result<Vec<Answer>, Halt>> {
        let (ranks, total) = (self.ranks, self.prompts.len());
        // A prompt's random numbers follow from its place among the others, so one rank draws them all.
        let is_drawn = self.settings.sampling.temperature.is_some_and(|it| it > 0.0);
        let writers = if is_drawn { 1 } else { ranks.size() };
        let mut own = Vec::new();
        if ranks.rank() < writers {
            own.extend(self.prompts.iter().skip(ranks.rank()).step_by(writers));
        }

        let mut vigil = Vigil::start(ranks, &self.settings.interrupt)?;
        let mut check = || match vigil.is_interrupted()? {
            true => Err(invalid("it was interrupted")),
            false => Ok(()),
        };
        let report =
            |done: usize| on_event(Event::Evaluating { done: total.min(done * writers), total });
        let written = check().and_then(|()| self.answer(&own, check, report));
        if vigil.finish()? {
            return Ok(Err(Halt::Interrupted));
        }

        let mut shares = Vec::new();
        for share in ranks.exchange(written.map_err(|error| error.to_string()))? {
            match share {
                Ok(answers) => shares.push(answers.into_iter()),
                Err(cause) => {
                    let problem = format!("cannot answer the validation prompts: {cause}");
                    return Ok(Err(Halt::Failed(problem)));
                }
            }
        }
        Ok(Ok((0..writers).cycle().map_while(|rank| shares[rank].next()).collect()))
    }

    /// `report` is told how many answers are done.
    fn answer(
        &self,
        prompts: &[&Prompt],
        check: impl FnMut() -> Result<()>,
        mut report: impl FnMut(usize),
    ) -> Result<Vec<Answer>> {
        let tokenizer = self.model.preprocessor.as_ref().and_then(|it| it.tokenizer());
        let Some((model, tokenizer)) = self.model.as_own::<CausalLm>().zip(tokenizer) else {
            return Err(invalid("the objective's model is no CausalLm"));
        };
        let sampling = &self.settings.sampling;
        let mut settings = sampling.for_answers(self.settings.shaping.seed(), self.dtype);
        if !self.settings.grading.is_on() {
            settings.max_tokens = sampling.max_tokens.unwrap_or(SHOWN_TOKENS);
        }
        let (answerer, mut answers) =
            (Answerer { model, tokenizer, settings, stop: &sampling.stop }, Vec::new());
        // The steps and the answers take turns in the same memory.
        let device = self.model.device();
        device.release_scratch();
        device.set_tuning(false);
        let answered = answerer.answer(prompts, check, |row, answer| {
            answers.push(answer);
            report(row + 1);
            Ok(())
        });
        device.set_tuning(true);
        device.release_scratch();
        answered.map(|()| answers)
    }
}
