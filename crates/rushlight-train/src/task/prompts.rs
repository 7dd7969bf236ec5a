//! The validation prompts that a run's model answers: all for a grader, and else a few for the report.

use rushlight::Result;

use super::Setup;
use crate::data::{Picked, Prompt, Source};
use crate::errors::invalid;
use crate::{Event, TrainSettings};

/// The prompts whose answers the report shows.
pub(crate) const SHOWN_PROMPTS: usize = 4;
/// The rows among which those are sought, since some may be too long.
const CANDIDATES: usize = 4 * SHOWN_PROMPTS;

impl Setup {
    /// `chats` holds the validation rows, if those are chats or completions.
    pub(super) fn read_prompts(
        &self,
        chats: Option<&Source>,
        settings: &TrainSettings,
        on_event: &mut dyn FnMut(Event<'_>),
    ) -> Result<Vec<Prompt>> {
        if !self.training.has_loss() {
            let validation = self.validation.iter().map(|set| &set.rows);
            return Ok(validation.flat_map(|rows| rows.own_prompts().cloned()).collect());
        }
        if settings.grading.is_on() {
            return self.prompts_to_grade(chats, settings, on_event);
        }
        let is_wanted = self.validation.is_some() && settings.sampling.max_tokens != Some(0);
        if !is_wanted {
            return Ok(Vec::new());
        }
        let Some(source) = chats else { return Ok(Vec::new()) };
        let mut prompts = self.prompts_of(source, CANDIDATES, false).unwrap_or_else(|error| {
            log::warn!("the report will show no answers: {error}");
            Vec::new()
        });
        prompts.retain(|prompt| self.recipe.seq.is_none_or(|seq| prompt.tokens.len() <= seq));
        prompts.truncate(SHOWN_PROMPTS);
        Ok(prompts)
    }

    fn prompts_to_grade(
        &self,
        chats: Option<&Source>,
        settings: &TrainSettings,
        on_event: &mut dyn FnMut(Event<'_>),
    ) -> Result<Vec<Prompt>> {
        let Some((source, config)) = chats.zip(self.config.as_ref()) else {
            return Err(invalid(format_args!(
                "a grader needs prompts to answer, and {} is not read as chats or completions; name its columns with --prompt-column and --response-column",
                settings.val_data.clone().unwrap_or(settings.data()?).display()
            )));
        };
        if self.validation.is_none() {
            return Err(invalid(
                "a grader scores the answers to validation rows, and the run has none; give --val-data, or a --val-fraction above 0",
            ));
        }
        let grading = &settings.grading;
        on_event(Event::Remark { path: &source.path, remark: &grading.describe(source) });
        let prompts = self.prompts_of(source, usize::MAX, grading.is_own())?;
        prompts.iter().try_for_each(|prompt| prompt.check_length(config.context_length()))?;
        grading.check_prompts(&prompts)?;
        Ok(prompts)
    }

    /// Those of the first validation rows, up to the `most`.
    fn prompts_of(&self, source: &Source, most: usize, keeps_cells: bool) -> Result<Vec<Prompt>> {
        let rows = self.validation.as_ref().and_then(|set| set.rows.in_tables());
        let tokenizer = self.preprocessor.as_ref().and_then(|it| it.tokenizer());
        let Some((mut rows, tokenizer)) = rows.zip(tokenizer) else {
            return Err(invalid(
                "the objective's rows are not those of the built-in one for chats",
            ));
        };
        rows.truncate(most);
        source.prompts(tokenizer, Picked::Only(&rows), keeps_cells)
    }
}
