//! The model's answers during a run: to a few validation prompts for the report, or to many for a grader.

use rushlight::Result;
use rushlight_models::GenerateSettings;
use rushlight_models::random::random;

use super::Job;
use super::examiner::{Halt, Haltable};
use super::vigil::Vigil;
use crate::answer::{Answer, Answerer};
use crate::data::Prompt;
use crate::errors::invalid;
use crate::{Event, Sampling};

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
                fail_if(vigil.is_interrupted()? && patience == 0)
            };
            let mut settings = self.validating();
            settings.max_tokens = self.settings.sampling.max_tokens.unwrap_or(SHOWN_TOKENS);
            match self.answer(&Vec::from_iter(&self.prompts), settings, keep_in_touch, |_| {}) {
                Ok(answers) => texts.extend(answers.into_iter().map(|answer| answer.text)),
                Err(error) => log::warn!("no answers for the report: {error}"),
            }
        }
        vigil.finish().map(|_| texts)
    }

    /// How the validation prompts are answered. GRPO draws only the answers that it learns from.
    fn validating(&self) -> GenerateSettings {
        let mut sampling = self.settings.sampling.clone();
        if !self.training.has_loss() {
            sampling = Sampling { max_tokens: sampling.max_tokens, ..Sampling::default() };
        }
        let mut settings = sampling.for_answers(self.settings.shaping.seed(), self.dtype);
        settings.memory = self.choice.division.answer_bytes;
        settings
    }

    /// The answers to all validation prompts.
    pub(super) fn answers_to_grade(
        &self,
        on_event: &mut dyn FnMut(Event<'_>),
    ) -> Haltable<Vec<Answer>> {
        let (mut settings, total) = (self.validating(), self.prompts.len());
        settings.seeds = (0..total).map(|number| random(settings.seed, number as u64)).collect();
        let report = |done| on_event(Event::Evaluating { done, total });
        self.answer_together(&Vec::from_iter(&self.prompts), settings, "validation", report)
    }

    /// Each rank answers a share of the `prompts`, which are of this `kind` and have a seed each in
    /// `settings`. All ranks get the same result.
    pub(super) fn answer_together(
        &self,
        prompts: &[&Prompt],
        mut settings: GenerateSettings,
        kind: &str,
        mut report: impl FnMut(usize),
    ) -> Haltable<Vec<Answer>> {
        let ranks = self.ranks;
        // Equal prompts stay together, since they share their part of the cache.
        let groups = Vec::from_iter(prompts.chunk_by(|one, next| std::ptr::eq(*one, *next)));
        let writers = Vec::from_iter(
            groups
                .iter()
                .zip((0..ranks.size()).cycle())
                .flat_map(|(group, rank)| vec![rank; group.len()]),
        );
        let numbers = (0..prompts.len()).filter(|&number| writers[number] == ranks.rank());
        let own: Vec<_>;
        (own, settings.seeds) =
            numbers.map(|number| (prompts[number], settings.seeds[number])).unzip();

        let mut vigil = Vigil::start(ranks, &self.settings.interrupt)?;
        let mut check = || fail_if(vigil.is_interrupted()?);
        let report = |done: usize| report(prompts.len().min(done * ranks.size()));
        let written = check().and_then(|()| self.answer(&own, settings, check, report));
        if vigil.finish()? {
            return Ok(Err(Halt::Interrupted));
        }

        let mut shares = Vec::new();
        for share in ranks.exchange(written.map_err(|error| error.to_string()))? {
            match share {
                Ok(answers) => shares.push(answers.into_iter()),
                Err(cause) => {
                    let problem = format!("cannot answer the {kind} prompts: {cause}");
                    return Ok(Err(Halt::Failed(problem)));
                }
            }
        }
        Ok(Ok(writers.into_iter().filter_map(|rank| shares[rank].next()).collect()))
    }

    /// `report` is told how many answers are done.
    fn answer(
        &self,
        prompts: &[&Prompt],
        settings: GenerateSettings,
        check: impl FnMut() -> Result<()>,
        mut report: impl FnMut(usize),
    ) -> Result<Vec<Answer>> {
        let Some((model, tokenizer)) = self.model.network.language().zip(self.model.tokenizer())
        else {
            return Err(invalid("the objective's model is no CausalLm"));
        };
        let answerer = Answerer { model, tokenizer, settings, stop: &self.settings.sampling.stop };
        let mut answers = Vec::new();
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
        answered?;
        Ok(answers)
    }
}

fn fail_if(is_interrupted: bool) -> Result<()> {
    if is_interrupted { Err(invalid("it was interrupted")) } else { Ok(()) }
}
