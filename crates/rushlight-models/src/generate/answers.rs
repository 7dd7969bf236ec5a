//! The tokens that have come back for each prompt, until they are handed on in order.

use std::collections::BTreeMap;
use std::ops::ControlFlow;

use rushlight::{Error, ErrorKind, Result};

use super::request::Request;
use super::{Generated, Stop};
use crate::ModelConfig;

struct Answer<'a> {
    prompt: &'a [u32],
    tokens: Vec<u32>,
    /// The most new tokens, and what it means to reach them.
    limit: (usize, Stop),
    /// An error waits for its turn too, so that no earlier answer is lost.
    end: Option<Result<Stop>>,
    stop_token: Option<u32>,
}

pub(super) struct Answers<'a> {
    config: &'a ModelConfig,
    /// By the prompts' numbers.
    kept: BTreeMap<usize, Answer<'a>>,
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
        let (number, end) = (self.kept.len(), (most_tokens == 0).then_some(Ok(stop)));
        self.kept
            .insert(number, Answer { prompt, tokens: Vec::new(), limit, end, stop_token: None });
        let most_tokens = match config.architecture.rereads_past() {
            Some(turn) if length <= turn => most_tokens.min(turn + 1 - length),
            _ => most_tokens,
        };
        Ok((most_tokens > 0).then_some(Request { number, prompt, most_tokens }))
    }

    /// The answers that go on once their texts have been [read again](crate::Architecture::rereads_past):
    /// each one's number, its text so far, and the most tokens that it may still get.
    pub fn unfinished(&self) -> Vec<(usize, Vec<u32>, usize)> {
        let unfinished = self.kept.iter().filter(|(_, answer)| answer.end.is_none());
        let rest = |(&number, Answer { prompt, tokens, limit, .. }): (&usize, &Answer<'_>)| {
            (number, [prompt, &tokens[..]].concat(), limit.0 - tokens.len())
        };
        unfinished.map(rest).collect()
    }

    /// Returns the token if the answer goes on after it. One that was drawn after the end is dropped.
    pub fn add(
        &mut self,
        number: usize,
        token: i32,
        on_token: &mut dyn FnMut(usize, u32) -> ControlFlow<()>,
    ) -> Option<u32> {
        let answer = self.kept.get_mut(&number).filter(|it| it.end.is_none())?;
        answer.end = match u32::try_from(token) {
            Err(_) => Some(refuse(
                "the model's output is not finite; its weights are damaged, its training diverged, or it overflows --dtype f16",
            )),
            Ok(token) if self.config.generation.stop.contains(&token) => {
                answer.stop_token = Some(token);
                Some(Ok(Stop::EndToken))
            }
            Ok(token) => {
                answer.tokens.push(token);
                if on_token(number, token).is_break() {
                    Some(Ok(Stop::Interrupted))
                } else {
                    (answer.tokens.len() == answer.limit.0).then_some(Ok(answer.limit.1))
                }
            }
        };
        answer.end.is_none().then_some(token as u32)
    }

    /// The first answer, if it has ended.
    pub fn take_first(&mut self) -> Option<(usize, Result<Generated>)> {
        let first = self.kept.first_entry().filter(|first| first.get().end.is_some())?;
        let (number, Answer { tokens, end, stop_token, .. }) = first.remove_entry();
        Some((number, end?.map(|stop| Generated { tokens, stop, stop_token })))
    }
}

fn refuse<T>(message: &str) -> Result<T> {
    Err(Error::new(ErrorKind::Invalid, message))
}
