//! The work that one prompt asks of the engine.

use super::pages::PAGE_SIZE;

/// A prompt to continue.
#[derive(Clone, Copy)]
pub(super) struct Request<'a> {
    pub number: usize,
    /// Not empty.
    pub prompt: &'a [u32],
    /// At least 1.
    pub most_tokens: usize,
}

impl Request<'_> {
    /// The most tokens that are read. The last new one never is.
    pub fn positions(&self) -> usize {
        self.prompt.len() + self.most_tokens - 1
    }

    /// The pages for the prompt and so many new tokens.
    pub fn pages_for(&self, tokens: usize) -> usize {
        (self.prompt.len() + tokens).min(self.positions()).div_ceil(PAGE_SIZE)
    }
}
