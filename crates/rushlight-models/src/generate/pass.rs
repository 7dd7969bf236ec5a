//! What one pass reads, as a single list of integers for the device.

use std::ops::Range;

use rushlight::{Device, Tensor};

use super::pages::PAGE_SIZE;
use crate::random::random;

/// Some tokens of one sequence. A pass reads either pieces of prompts, or one drawn token of each sequence.
pub(super) struct Piece<'a> {
    pub number: usize,
    pub positions: Range<usize>,
    /// Absent for a token that was drawn.
    pub ids: Option<&'a [u32]>,
    /// The length that the text would have if it were read in one go, on which its angles may depend.
    pub text_length: usize,
    pub next: Next,
    pub pages: &'a [u32],
    /// Where its sequence's states are.
    pub state: u32,
}

/// What follows a piece.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Next {
    MoreOfPrompt,
    /// A token that is drawn now, after so many others.
    Draw(usize),
    /// One that was drawn before its sequence had to give way.
    Known(u32),
}

impl Piece<'_> {
    /// The place in the cache of the token at `position`.
    pub fn slot(&self, position: usize) -> usize {
        self.pages[position / PAGE_SIZE] as usize * PAGE_SIZE + position % PAGE_SIZE
    }

    /// That of the token after it, if that is a new one and will be read.
    pub fn next_slot(&self) -> Option<usize> {
        let next = self.positions.end;
        (self.next != Next::MoreOfPrompt && next < self.pages.len() * PAGE_SIZE)
            .then(|| self.slot(next))
    }
}

/// The sizes of a pass, with its filler. Each set of them needs a plan.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct PassSizes {
    pub tokens: usize,
    /// For pieces of prompts, the tokens that they see together, and else 0.
    pub keys: usize,
    /// The sequences, after each of which a token is drawn.
    pub rows: usize,
    /// The pages that are listed for each.
    pub width: usize,
}

/// The lists of a pass, on the host or on the device.
#[derive(Default)]
pub(super) struct Lists<T> {
    /// For each token, its id or -1 if the cache has that, its position, and its slot or -1.
    pub ids: T,
    pub positions: T,
    pub slots: T,
    /// For each token, the part of `key_slots` that it sees.
    pub starts: T,
    pub ends: T,
    /// For each token, its row and its place in its piece.
    pub owners: T,
    pub offsets: T,
    /// The slots of the pieces' sequences so far, end to end.
    pub key_slots: T,
    /// For each row, its last token's place in the pass, its length and its pages.
    pub lasts: T,
    pub lengths: T,
    pub pages: T,
    /// For each row, where its states are or -1 at the start of its text, and where they go.
    pub old_states: T,
    pub new_states: T,
    /// For each row, the next token's slot and its id, each or -1, and the halves of its random key.
    pub next_slots: T,
    pub known: T,
    pub high_keys: T,
    pub low_keys: T,
}

impl<T> Lists<T> {
    /// Each list with its length and its filler.
    fn each(&mut self, sizes: PassSizes) -> [(&mut T, usize, i32); 17] {
        let PassSizes { tokens, keys, rows, width } = sizes;
        [
            (&mut self.ids, tokens, 0),
            (&mut self.positions, tokens, 0),
            (&mut self.slots, tokens, -1),
            (&mut self.starts, tokens, keys as i32),
            (&mut self.ends, tokens, keys as i32),
            (&mut self.owners, tokens, 0),
            (&mut self.offsets, tokens, 0),
            (&mut self.key_slots, keys, 0),
            (&mut self.lasts, rows, tokens as i32 - 1),
            (&mut self.lengths, rows, 0),
            (&mut self.pages, rows * width, 0),
            (&mut self.old_states, rows, -1),
            (&mut self.new_states, rows, -1),
            (&mut self.next_slots, rows, -1),
            (&mut self.known, rows, -1),
            (&mut self.high_keys, rows, 0),
            (&mut self.low_keys, rows, 0),
        ]
    }
}

/// The lists of `pieces`, end to end. A draw's key follows from its sequence's seed and its count.
pub(super) fn pack(
    pieces: &[Piece<'_>],
    sizes: PassSizes,
    seed_of: impl Fn(usize) -> u64,
    device: &Device,
) -> Tensor {
    let mut lists = Lists::<Vec<i32>>::default();
    for piece @ Piece { positions, ids, pages, .. } in pieces {
        let (first_key, slot) = (lists.key_slots.len(), |position| piece.slot(position) as i32);
        for (at, position) in positions.clone().enumerate() {
            lists.ids.push(ids.map_or(-1, |ids| ids[at] as i32));
            lists.positions.push(position as i32);
            lists.slots.push(slot(position));
            lists.starts.push(first_key as i32);
            lists.ends.push((first_key + position + 1) as i32);
            lists.owners.push(lists.lasts.len() as i32);
            lists.offsets.push(at as i32);
        }
        if sizes.keys > 0 {
            lists.key_slots.extend((0..positions.end).map(slot));
        }
        lists.lasts.push(lists.ids.len() as i32 - 1);
        lists.lengths.push(positions.end as i32);
        lists
            .pages
            .extend(pages[..positions.end.div_ceil(PAGE_SIZE)].iter().map(|&page| page as i32));
        lists.pages.resize(lists.lasts.len() * sizes.width, 0);
        lists.old_states.push(if positions.start == 0 { -1 } else { piece.state as i32 });
        lists.new_states.push(piece.state as i32);
        lists.next_slots.push(piece.next_slot().map_or(-1, |slot| slot as i32));
        let (known, key) = match piece.next {
            Next::MoreOfPrompt => (-1, 0),
            Next::Draw(count) => (-1, random(seed_of(piece.number), count as u64)),
            Next::Known(token) => (token as i32, 0),
        };
        lists.known.push(known);
        lists.high_keys.push((key >> 32) as i32);
        lists.low_keys.push(key as i32);
    }
    let mut all = Vec::new();
    for (list, length, filler) in lists.each(sizes) {
        assert!(list.len() <= length, "a pass of {sizes:?} cannot hold its pieces");
        list.resize(length, filler);
        all.append(list);
    }
    let shape = [all.len()];
    Tensor::from_vec(all, shape, device)
}

/// The reverse of [`pack`]. Views cost nothing, and one upload is quicker than many.
pub(super) fn unpack(all: &Tensor, sizes: PassSizes) -> Lists<Tensor> {
    let one = || all.clone();
    let mut lists = Lists {
        ids: one(),
        positions: one(),
        slots: one(),
        starts: one(),
        ends: one(),
        owners: one(),
        offsets: one(),
        key_slots: one(),
        lasts: one(),
        lengths: one(),
        pages: one(),
        old_states: one(),
        new_states: one(),
        next_slots: one(),
        known: one(),
        high_keys: one(),
        low_keys: one(),
    };
    let each = lists.each(sizes);
    let parts = all.split(&each.each_ref().map(|&(_, length, _)| length), 0);
    each.into_iter().zip(parts).for_each(|((list, ..), part)| *list = part);
    lists.pages = lists.pages.reshape([sizes.rows, sizes.width]);
    lists
}
