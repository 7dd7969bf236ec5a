//! Decides which tokens of which sequences each pass reads. It never sees a new token, so it can
//! run ahead of the device.

use std::collections::VecDeque;

use super::limits::Limits;
use super::pages::{PAGE_SIZE, Pages};
use super::pass::Piece;

/// Reading prompts takes a pass of its own, so they wait until one in so many rows is free.
const ROWS_PER_NEWCOMER: usize = 8;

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

    pub fn most_pages(&self) -> usize {
        self.positions().div_ceil(PAGE_SIZE)
    }
}

struct Sequence<'a> {
    request: Request<'a>,
    pages: Vec<u32>,
    /// The tokens that the passes so far have read.
    read: usize,
}

pub(super) struct Scheduler<'a> {
    limits: Limits,
    waiting: VecDeque<Request<'a>>,
    /// In the order of their arrival.
    running: Vec<Sequence<'a>>,
    pages: Pages,
}

impl<'a> Scheduler<'a> {
    pub fn new(requests: Vec<Request<'a>>, limits: Limits) -> Self {
        Self { limits, waiting: requests.into(), running: Vec::new(), pages: Pages::default() }
    }

    /// The pieces of the next pass, which are none once all is done, and the pages that the cache needs by then.
    pub fn next_pass(&mut self) -> (Vec<Piece<'_>>, usize) {
        self.retire(|sequence| sequence.read == sequence.request.positions());
        self.admit();
        let mut ends = self.ends_of_prompt_pieces();
        if ends.is_empty() {
            ends.extend(self.running.iter().map(|sequence| sequence.read + 1).enumerate());
        }
        let mut starts = Vec::new();
        for &(place, end) in &ends {
            let Sequence { request, pages, read } = &mut self.running[place];
            starts.push(std::mem::replace(read, end));
            // A token that is drawn waits on the device, in the place where it will be read.
            if (end + 1).min(request.positions()) > pages.len() * PAGE_SIZE {
                pages.push(self.pages.take());
            }
        }
        let piece = |((place, end), start): ((usize, usize), usize)| {
            let Sequence { request, pages, .. } = &self.running[place];
            Piece {
                number: request.number,
                positions: start..end,
                ids: request.prompt.get(start..end),
                text_length: end.max(request.prompt.len()),
                draw: end.checked_sub(request.prompt.len()),
                pages,
            }
        };
        (ends.into_iter().zip(starts).map(piece).collect(), self.pages.reach())
    }

    /// Ends a sequence before its limit. Passes that were planned before may still read it.
    pub fn stop(&mut self, number: usize) {
        self.retire(|sequence| sequence.request.number == number);
    }

    /// Passes run in their order, so a later one may have the pages at once.
    fn retire(&mut self, has_ended: impl Fn(&Sequence<'_>) -> bool) {
        for sequence in self.running.extract_if(.., |sequence| has_ended(sequence)) {
            self.pages.release(&sequence.pages);
        }
    }

    /// A sequence starts once there is room for the longest that it can get, so none has to give way.
    fn admit(&mut self) {
        let wanted = self.limits.rows.div_ceil(ROWS_PER_NEWCOMER).min(self.waiting.len());
        if self.running.len() + wanted > self.limits.rows {
            return;
        }
        let to_come = self.running.iter().map(|it| it.request.most_pages() - it.pages.len());
        let mut promised = self.pages.in_use() + to_come.sum::<usize>();
        while self.running.len() < self.limits.rows
            && let Some(&request) = self.waiting.front()
        {
            // The last token is read anew, since its logits are needed.
            let whole_pages = (request.prompt.len() - 1) / PAGE_SIZE;
            let twin = self.running.iter().find(|other| other.request.prompt == request.prompt);
            let shared = twin.map_or(&[][..], |twin| &twin.pages[..whole_pages]);
            promised += request.most_pages() - shared.len();
            if promised > self.limits.pages && !self.running.is_empty() {
                return;
            }
            let mut pages = Vec::from_iter(shared.iter().map(|&page| self.pages.share(page)));
            let read = pages.len() * PAGE_SIZE;
            pages.resize_with(whole_pages + 1, || self.pages.take());
            self.running.push(Sequence { request, pages, read });
            self.waiting.pop_front();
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

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;
    use crate::random::random;

    /// Plays seeded jobs against a cache that remembers whose token each place holds.
    #[test]
    fn no_sequence_ever_reads_the_pages_of_another() {
        let mut shared_reads = 0;
        for seed in 0..300 {
            let mut draws = 0..;
            let mut below = |limit: usize| random(seed, draws.next().unwrap()) as usize % limit;
            let prompts = Vec::from_iter((0..6).map(|id| vec![id; 1 + below(90)]));
            let request =
                |number| Request { number, prompt: &prompts[below(6)], most_tokens: 1 + below(50) };
            let requests = Vec::from_iter((0..30).map(request));
            let (rows, prompt_tokens, pages) = (1 + below(20), 1 + below(70), below(60));
            let limits = Limits {
                rows,
                prompt_tokens,
                prompt_keys: 90 + below(90),
                pages,
                is_coarse: false,
            };
            // The tokens of a prompt belong to all who have it.
            let owner = |number: usize, position: usize| match requests[number].prompt.get(position)
            {
                Some(&id) => (Err(id), position),
                None => (Ok(number), position),
            };
            let mut scheduler = Scheduler::new(requests.clone(), limits);
            let (mut keys, mut ids) = (HashMap::new(), HashMap::new());
            let (mut drawn, mut stopped) = ([0; 30], [false; 30]);
            loop {
                let (pieces, reach) = scheduler.next_pass();
                if pieces.is_empty() {
                    break;
                }
                let longest = requests.iter().map(Request::most_pages).max().unwrap();
                assert!(pieces.len() <= rows && reach <= pages.max(longest), "seed {seed}");
                let given: usize =
                    pieces.iter().flat_map(|piece| piece.ids).map(<[u32]>::len).sum();
                assert!(given <= prompt_tokens, "seed {seed}");
                for piece in &pieces {
                    for position in piece.positions.clone() {
                        let (slot, own) = (piece.slot(position), owner(piece.number, position));
                        assert!(piece.ids.is_some() || ids[&slot] == own, "seed {seed}");
                        keys.insert(slot, (own, piece.number));
                        ids.insert(slot, own);
                    }
                }
                for piece in &pieces {
                    for position in 0..piece.positions.end {
                        let (slot, own) = (piece.slot(position), owner(piece.number, position));
                        assert!(slot < reach * PAGE_SIZE, "seed {seed}");
                        assert_eq!((keys[&slot].0, ids[&slot]), (own, own), "seed {seed}");
                        shared_reads += usize::from(keys[&slot].1 != piece.number);
                    }
                }
                for piece in pieces.iter().filter(|piece| piece.draw.is_some()) {
                    assert_eq!(piece.draw, Some(drawn[piece.number]), "seed {seed}");
                    drawn[piece.number] += 1;
                    ids.extend(
                        piece
                            .next_slot()
                            .map(|slot| (slot, owner(piece.number, piece.positions.end))),
                    );
                }
                let number = pieces[below(pieces.len())].number;
                if drawn[number] > 0 && below(8) == 0 {
                    scheduler.stop(number);
                    stopped[number] = true;
                }
            }
            assert!(
                requests.iter().all(|it| stopped[it.number] || drawn[it.number] == it.most_tokens)
            );
            assert_eq!(scheduler.pages.in_use(), 0, "seed {seed}");
        }
        assert!(shared_reads > 10_000, "{shared_reads}");
    }

    #[test]
    fn a_finished_sequence_makes_room_while_a_long_one_goes_on() {
        let request = |number| Request {
            number,
            prompt: &[1],
            most_tokens: if number == 0 { 50 } else { 5 },
        };
        let limits =
            Limits { rows: 2, prompt_tokens: 64, prompt_keys: 64, pages: 99, is_coarse: false };
        let mut scheduler = Scheduler::new((0..9).map(request).collect(), limits);
        let passes =
            std::iter::repeat_with(|| scheduler.next_pass().0.len()).take_while(|&rows| rows > 0);
        // Those of the long one, and one for each later prompt.
        assert_eq!(passes.count(), 50 + 7);
    }
}
