//! The tokens that have come back for each prompt, until they are handed on in order.

use std::collections::BTreeMap;
use std::ops::ControlFlow;

use rushlight::{Error, ErrorKind, Result};

use super::scheduler::Request;
use super::{Generated, Stop};
use crate::ModelConfig;

struct Answer {
    tokens: Vec<u32>,
    /// The most new tokens, and what it means to reach them.
    limit: (usize, Stop),
    stop: Option<Stop>,
}

pub(super) struct Answers<'a> {
    config: &'a ModelConfig,
    /// By the prompts' numbers.
    kept: BTreeMap<usize, Answer>,
}

impl<'a> Answers<'a> {
    pub fn new(config: &'a ModelConfig) -> Self {
        Self { config, kept: BTreeMap::new() }
    }

    /// Checks the next prompt, and returns the work for it if there is any.
    pub fn expect(&mut self, prompt: &'a [u32], max_tokens: usize) -> Result<Option<Request<'a>>> {
        let config = self.config;
        let prompt = if prompt.is_empty() { config.generation.start.as_slice() } else { prompt };
        let (length, context) = (prompt.len(), config.context_length());
        if length == 0 {
            return refuse("the prompt is empty and the model has no start token; give some text");
        }
        if length > context {
            return refuse(&format!(
                "the prompt has {length} tokens, but the model reads at most {context}; shorten it"
            ));
        }
        config.check_tokens(prompt)?;
        // The last new token is never read, so it needs no position.
        let limit @ (most_tokens, stop) = match context + 1 - length {
            room if room < max_tokens => (room, Stop::ContextFull),
            _ => (max_tokens, Stop::MaxTokens),
        };
        let (number, stop) = (self.kept.len(), (most_tokens == 0).then_some(stop));
        self.kept.insert(number, Answer { tokens: Vec::new(), limit, stop });
        Ok(stop.is_none().then_some(Request { number, prompt, most_tokens }))
    }

    /// Returns whether the answer has ended before its limit. A token that was drawn after its end is dropped.
    pub fn add(
        &mut self,
        number: usize,
        token: i32,
        on_token: &mut dyn FnMut(usize, u32) -> ControlFlow<()>,
    ) -> Result<bool> {
        let Some(answer) = self.kept.get_mut(&number).filter(|it| it.stop.is_none()) else {
            return Ok(false);
        };
        let Ok(token) = u32::try_from(token) else {
            return refuse(
                "the model's output is not finite; its weights are damaged, its training diverged, or it overflows --dtype f16",
            );
        };
        if self.config.generation.stop.contains(&token) {
            answer.stop = Some(Stop::EndToken);
            return Ok(true);
        }
        answer.tokens.push(token);
        if on_token(number, token).is_break() {
            answer.stop = Some(Stop::Interrupted);
            return Ok(true);
        }
        answer.stop = (answer.tokens.len() == answer.limit.0).then_some(answer.limit.1);
        Ok(false)
    }

    /// The first answer, if it has ended.
    pub fn take_first(&mut self) -> Option<(usize, Generated)> {
        let first = self.kept.first_entry()?;
        let stop = first.get().stop?;
        let (number, Answer { tokens, .. }) = first.remove_entry();
        Some((number, Generated { tokens, stop }))
    }
}

fn refuse<T>(message: &str) -> Result<T> {
    Err(Error::new(ErrorKind::Invalid, message))
}
