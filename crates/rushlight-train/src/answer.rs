//! A language model's answers to prompts.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ops::ControlFlow;

use rushlight::{Error, Result};
use rushlight_models::{CausalLm, GenerateSettings, Generated, Stop, TextStream, Tokenizer};
use serde::{Deserialize, Serialize};

use crate::data::Prompt;

#[derive(Deserialize, Serialize)]
pub(crate) struct Answer {
    pub text: String,
    pub tokens: Vec<u32>,
    /// Whether it ran out of tokens before it ended.
    pub is_cut: bool,
    /// The token with which the model ended it, if it did.
    pub end: Option<u32>,
}

impl Answer {
    /// Every token that the model chose.
    pub fn written(&self) -> impl Iterator<Item = u32> {
        self.tokens.iter().copied().chain(self.end)
    }
}

/// A model, and how it writes.
pub(crate) struct Answerer<'a> {
    pub model: &'a CausalLm,
    pub tokenizer: &'a Tokenizer,
    pub settings: GenerateSettings,
    pub stop: &'a [String],
}

/// An answer that is being written.
struct Draft<'a> {
    stream: TextStream<'a>,
    text: String,
}

/// What the two callbacks of generation share.
struct Writing<'a, F> {
    answerer: &'a Answerer<'a>,
    prompts: &'a [&'a Prompt],
    /// A model's config learns of this end token only when it is saved.
    learned_end: Option<u32>,
    drafts: HashMap<usize, Draft<'a>>,
    check: F,
    /// It waits here for the next answer, since a token cannot fail.
    failure: Option<Error>,
}

impl Answerer<'_> {
    /// Hands `take` each answer in order. `check` is called for each token and each answer, and its
    /// error ends the work.
    pub fn answer(
        &self,
        prompts: &[&Prompt],
        check: impl FnMut() -> Result<()>,
        mut take: impl FnMut(usize, Answer) -> Result<()>,
    ) -> Result<()> {
        let writing = RefCell::new(Writing {
            answerer: self,
            prompts,
            learned_end: self.tokenizer.learned_stop_token(),
            drafts: HashMap::new(),
            check,
            failure: None,
        });
        self.model.generate_all(
            &Vec::from_iter(prompts.iter().map(|prompt| &prompt.tokens)),
            &self.settings,
            |row, token| writing.borrow_mut().on_token(row, token),
            |row, generated| take(row, writing.borrow_mut().finish(row, generated)?),
        )
    }
}

impl<'a, F: FnMut() -> Result<()>> Writing<'a, F> {
    fn on_token(&mut self, row: usize, token: u32) -> ControlFlow<()> {
        match (self.check)().and_then(|()| self.add(row, token)) {
            Ok(flow) if self.failure.is_none() => return flow,
            Ok(_) => {}
            Err(error) => self.failure = Some(error),
        }
        ControlFlow::Break(())
    }

    fn add(&mut self, row: usize, token: u32) -> Result<ControlFlow<()>> {
        if Some(token) == self.learned_end {
            return Ok(ControlFlow::Break(()));
        }
        let mut draft = self.take_draft(row)?;
        draft.text += &draft.stream.push(token)?;
        let has_stopped = draft.stream.has_stopped();
        self.drafts.insert(row, draft);
        Ok(if has_stopped { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
    }

    fn finish(
        &mut self,
        row: usize,
        Generated { mut tokens, stop, stop_token, .. }: Generated,
    ) -> Result<Answer> {
        if let Some(error) = self.failure.take() {
            return Err(error);
        }
        (self.check)()?;
        let Draft { stream, text } = self.take_draft(row)?;
        let end = stop_token.or_else(|| tokens.pop_if(|last| Some(*last) == self.learned_end));
        let is_cut = matches!(stop, Stop::MaxTokens | Stop::ContextFull);
        Ok(Answer { text: text + &stream.finish()?, tokens, is_cut, end })
    }

    fn take_draft(&mut self, row: usize) -> Result<Draft<'a>> {
        if let Some(draft) = self.drafts.remove(&row) {
            return Ok(draft);
        }
        let mut stream = self.answerer.tokenizer.text_stream();
        if !self.prompts[row].is_templated {
            stream.skip(&self.prompts[row].tokens)?;
        }
        stream.stop_at(self.answerer.stop);
        Ok(Draft { stream, text: String::new() })
    }
}
