//! Decides which tokens of which sequences each pass reads. It needs no token of the pass before,
//! so it can run ahead of the device.

#[cfg(test)]
mod tests;

use std::collections::VecDeque;

use super::limits::Limits;
use super::pages::{PAGE_SIZE, Pages};
use super::pass::{Next, Piece};
use super::request::Request;

/// Reading prompts takes a pass of its own, so they wait until one in so many rows is free.
const ROWS_PER_NEWCOMER: usize = 8;
/// The new tokens that a sequence is expected to get before it has shown more.
const FIRST_CLAIM: usize = 64;

struct Sequence<'a> {
    request: Request<'a>,
    pages: Vec<u32>,
    /// While it runs, where its states are.
    state: u32,
    /// The tokens that the passes have read into those.
    read: usize,
    /// The tokens that they have drawn.
    drawn: usize,
    /// Those of them that have come back.
    tokens: Vec<u32>,
}

impl Sequence<'_> {
    fn number(&self) -> usize {
        self.request.number
    }

    /// The pages that newcomers leave to it. They follow from its length and not from its limit, so
    /// room that goes unused keeps nobody waiting.
    fn claim(&self) -> usize {
        self.request.pages_for(FIRST_CLAIM.max(2 * self.drawn))
    }

    /// A token that is drawn waits on the device, in the place where it will be read.
    fn needs_page_to_decode(&self) -> bool {
        (self.read + 2).min(self.request.positions()) > self.pages.len() * PAGE_SIZE
    }

    /// Has it read up to `end`, and returns where that starts and what follows.
    fn advance(&mut self, end: usize) -> (usize, Next) {
        let next = match end.checked_sub(self.request.prompt.len()) {
            None => Next::MoreOfPrompt,
            Some(count) if count < self.drawn => Next::Known(self.tokens[count]),
            Some(count) => {
                self.drawn += 1;
                Next::Draw(count)
            }
        };
        (std::mem::replace(&mut self.read, end), next)
    }
}

pub(super) struct Scheduler<'a> {
    limits: Limits,
    /// Both are in the order of the requests.
    waiting: VecDeque<Sequence<'a>>,
    running: Vec<Sequence<'a>>,
    pages: Pages,
    states: Pages,
}

impl<'a> Scheduler<'a> {
    pub fn new(requests: Vec<Request<'a>>, limits: Limits) -> Self {
        let new = |request| Sequence {
            request,
            pages: Vec::new(),
            state: 0,
            read: 0,
            drawn: 0,
            tokens: Vec::new(),
        };
        let waiting = requests.into_iter().map(new).collect();
        Self {
            limits,
            waiting,
            running: Vec::new(),
            pages: Pages::default(),
            states: Pages::default(),
        }
    }

    /// The pieces of the next pass, which are none once all is done, and the pages that the cache needs
    /// by then. The tokens of all passes but the last must have been [noted](Self::note).
    pub fn next_pass(&mut self) -> (Vec<Piece<'_>>, usize) {
        self.retire(|sequence| sequence.read == sequence.request.positions());
        self.admit();
        let mut ends = self.ends_of_prompt_pieces();
        if ends.is_empty() {
            self.take_pages_to_decode();
            ends.extend(self.running.iter().map(|sequence| sequence.read + 1).enumerate());
        }
        let steps =
            Vec::from_iter(ends.iter().map(|&(place, end)| self.running[place].advance(end)));
        let piece = |((place, end), (start, next)): ((usize, usize), (usize, Next))| {
            let Sequence { request, pages, state, .. } = &self.running[place];
            Piece {
                number: request.number,
                positions: start..end,
                ids: request.prompt.get(start..end),
                text_length: end.max(request.prompt.len()),
                next,
                pages,
                state: *state,
            }
        };
        (ends.into_iter().zip(steps).map(piece).collect(), self.pages.reach())
    }

    /// Keeps a sequence's next token, in case it has to give way.
    pub fn note(&mut self, number: usize, token: u32) {
        if let Ok(place) = self.running.binary_search_by_key(&number, Sequence::number) {
            self.running[place].tokens.push(token);
        } else if let Ok(place) = self.waiting.binary_search_by_key(&number, Sequence::number) {
            self.waiting[place].tokens.push(token);
        }
    }

    /// Ends a sequence before its limit. Passes that were planned before may still read it.
    pub fn stop(&mut self, number: usize) {
        self.retire(|sequence| sequence.number() == number);
        if let Ok(place) = self.waiting.binary_search_by_key(&number, Sequence::number) {
            self.waiting.remove(place);
        }
    }

    /// Passes run in their order, so a later one may have the pages at once.
    fn retire(&mut self, has_ended: impl Fn(&Sequence<'_>) -> bool) {
        for sequence in self.running.extract_if(.., |sequence| has_ended(sequence)) {
            self.pages.release(&sequence.pages);
            self.states.release(&[sequence.state]);
        }
    }

    fn admit(&mut self) {
        let wanted = self.limits.rows.div_ceil(ROWS_PER_NEWCOMER).min(self.waiting.len());
        if self.running.len() + wanted > self.limits.rows {
            return;
        }
        let to_come = self.running.iter().map(|it| it.claim() - it.pages.len());
        let mut claimed = self.pages.in_use() + to_come.sum::<usize>();
        while self.running.len() < self.limits.rows
            && let Some(next) = self.waiting.front_mut()
        {
            // The last token is read anew, since its logits are needed.
            let prompt = next.request.prompt;
            let twin = self
                .running
                .iter()
                .find(|other| self.limits.shares_prompts && other.request.prompt == prompt);
            let shared = twin.map_or(&[][..], |twin| &twin.pages[..(prompt.len() - 1) / PAGE_SIZE]);
            claimed += next.claim() - shared.len();
            if claimed > self.limits.pages && !self.running.is_empty() {
                return;
            }
            next.pages = shared.iter().map(|&page| self.pages.share(page)).collect();
            next.state = self.states.take();
            next.read = shared.len() * PAGE_SIZE;
            next.pages.resize_with(next.request.pages_for(1), || self.pages.take());
            self.running.extend(self.waiting.pop_front());
        }
    }

    /// Where pages run out, the latest sequences give way. They later read their text again in the same
    /// steps, which keeps its angles, and draw nothing until they are through.
    fn take_pages_to_decode(&mut self) {
        let needed = |running: &[Sequence<'_>]| {
            running.iter().filter(|it| it.needs_page_to_decode()).count()
        };
        while self.running.len() > 1
            && self.pages.in_use() + needed(&self.running) > self.limits.pages
        {
            let mut latest = self.running.pop().expect("several are running");
            self.pages.release(&std::mem::take(&mut latest.pages));
            self.states.release(&[latest.state]);
            self.waiting.push_front(latest);
        }
        for sequence in self.running.iter_mut().filter(|it| it.needs_page_to_decode()) {
            sequence.pages.push(self.pages.take());
        }
    }

    /// For the sequences whose prompts the next pass reads, their places and how far it reads. They
    /// go in order, so a shared page is written no later than the first pass that sees it.
    fn ends_of_prompt_pieces(&self) -> Vec<(usize, usize)> {
        let Limits { mut prompt_tokens, mut prompt_keys, .. } = self.limits;
        let mut ends = Vec::new();
        for (place, Sequence { request, read, .. }) in self.running.iter().enumerate() {
            if *read >= request.prompt.len() {
                continue;
            }
            let end = request.prompt.len().min(read + prompt_tokens);
            if end == *read || end > prompt_keys || ends.len() == self.limits.prompt_rows() {
                break;
            }
            (prompt_tokens, prompt_keys) = (prompt_tokens - (end - read), prompt_keys - end);
            ends.push((place, end));
        }
        ends
    }
}
