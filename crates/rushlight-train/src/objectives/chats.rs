//! Chats and completions, in which only the answers are scored.
//!
//! Each is one row of the data, and mostly one sequence of tokens. Where the chat template rewrites
//! earlier turns it is several, which stay together in a step and on one side of the split.

use std::ops::Range;

use rushlight::{Device, Result};
use rushlight_models::{Room, Row, Tokens};
use serde_json::{Value, json};

use crate::data::{Encoding, ID_BITS, SCORED, Source, Store};
use crate::{Content, Examples, PassRows, Reader};

pub(crate) struct Chats {
    pub store: Store,
}

impl Chats {
    /// With the most tokens that a sequence may have.
    pub(super) fn read(reader: &mut Reader<'_>, source: Source) -> Result<(Self, usize)> {
        let context = reader.config()?.context_length();
        let (seq, is_given) = reader.seq(context)?;
        let store =
            reader.tokenize(&source, Encoding::Rows { seq, may_cut: is_given || seq < context })?;
        reader.chats = Some(source);
        Ok((Self { store }, seq))
    }

    fn tokens(&self, range: Range<usize>) -> impl Iterator<Item = (u32, bool)> {
        self.store.tokens(range).map(|token| (token & ID_BITS, token & SCORED != 0))
    }

    pub(super) fn tokens_of(&self, pass: &PassRows, device: &Device) -> Tokens {
        let sequences =
            pass.pieces.iter().map(|it| self.store.sequences(it.row).swap_remove(it.part));
        let rows = Vec::from_iter(sequences.map(|range| Row::next_tokens(self.tokens(range))));
        Tokens::pack(&rows, pass.room, device)
    }
}

impl Examples for Chats {
    fn count(&self) -> usize {
        self.store.summary.rows
    }

    fn scored_in(&self, row: usize) -> usize {
        self.store.row(row).1
    }

    fn even_need(&self) -> Option<Room> {
        None
    }

    fn needs(&self, row: usize) -> Vec<Room> {
        let need = |sequence: Range<usize>| Room {
            tokens: sequence.len() - 1,
            scored: self.tokens(sequence).skip(1).filter(|&(_, is_scored)| is_scored).count(),
        };
        self.store.sequences(row).into_iter().map(need).collect()
    }

    fn content(&self, row: usize) -> Content {
        Content::Tokens(self.tokens(self.store.row(row).0).collect())
    }

    fn parts(&self, row: usize) -> Vec<Content> {
        let content = |range| Content::Tokens(self.tokens(range).collect());
        self.store.sequences(row).into_iter().map(content).collect()
    }

    fn fingerprint(&self) -> Option<Value> {
        Some(json!({"rows": self.count(), "checksum": self.store.summary.checksum}))
    }
}

#[cfg(test)]
mod tests {
    use rushlight::IGNORED_LABEL as NO;

    use super::*;
    use crate::data::STARTS;
    use crate::passes::{Bounds, Packer};

    #[test]
    fn filler_is_known_by_its_place_so_an_end_token_with_its_id_is_still_learned() {
        // Filler has the id 0, which here is also the end token.
        let rows =
            [&[2, SCORED, 2 | STARTS, 4, 5 | SCORED][..], &[2, 3 | SCORED, 3 | SCORED, SCORED]];
        let chats = Chats { store: Store::of_rows(&rows) };
        let packer = Packer::for_inference(&chats, &[0, 1], Bounds::undivided(2, 8));
        let [pass] = &packer.split(&chats, &[0, 1])[..] else { panic!("one pass holds them") };
        let tokens = chats.tokens_of(pass, &Device::cpu().unwrap());
        assert_eq!(tokens.targets().to_vec::<i64>().unwrap(), [3, 3, 0, 5, 0, NO, NO, NO]);
        assert_eq!(tokens.count(), 8);
    }
}
