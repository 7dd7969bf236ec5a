//! Chats and completions, in which only the answers are scored.
//!
//! Each is one row of the data, and mostly one sequence of tokens. Where the chat template rewrites
//! earlier turns it is several, which stay together in a step and on one side of the split.

use std::ops::Range;

use rushlight::{Device, Result};
use rushlight_models::{Room, Row};
use serde_json::{Value, json};

use super::{Batch, Content, Examples, PassRows};
use crate::data::{SCORED, STARTS, Store};

pub(super) struct Chats {
    pub store: Store,
}

impl Chats {
    fn tokens(&self, range: Range<usize>) -> impl Iterator<Item = (u32, bool)> {
        self.store.tokens(range).map(|token| (token & !(SCORED | STARTS), token & SCORED != 0))
    }

    fn sequences(&self, row: usize) -> Vec<Range<usize>> {
        let whole = self.store.row(row).0;
        let flagged = self.store.tokens(whole.clone()).zip(whole.start..);
        let later = flagged.filter(|(token, _)| token & STARTS != 0).map(|(_, at)| at);
        let bounds = Vec::from_iter([whole.start].into_iter().chain(later).chain([whole.end]));
        bounds.windows(2).map(|pair| pair[0]..pair[1]).collect()
    }
}

impl Examples for Chats {
    fn count(&self) -> usize {
        self.store.summary.rows
    }

    fn scored_in(&self, row: usize) -> usize {
        self.store.row(row).1
    }

    fn needs(&self, row: usize) -> Vec<Room> {
        let need = |sequence: Range<usize>| Room {
            tokens: sequence.len() - 1,
            scored: self.tokens(sequence).skip(1).filter(|&(_, is_scored)| is_scored).count(),
        };
        self.sequences(row).into_iter().map(need).collect()
    }

    fn content(&self, row: usize) -> Content {
        Content::Tokens(self.tokens(self.store.row(row).0).collect())
    }

    fn parts(&self, row: usize) -> Vec<Content> {
        let content = |range| Content::Tokens(self.tokens(range).collect());
        self.sequences(row).into_iter().map(content).collect()
    }

    fn batch(&self, pass: &PassRows, device: &Device) -> Result<Batch> {
        let sequences = pass.pieces.iter().map(|it| self.sequences(it.row).swap_remove(it.part));
        let rows = Vec::from_iter(sequences.map(|range| Row::next_tokens(self.tokens(range))));
        Ok(Batch::packed(&rows, pass.room, device))
    }

    fn fingerprint(&self) -> Value {
        json!({"rows": self.count(), "checksum": self.store.summary.checksum})
    }

    fn former_checksum(&self) -> Option<u64> {
        self.store.summary.former_checksum
    }
}

#[cfg(test)]
mod tests {
    use rushlight::IGNORED_LABEL as NO;

    use super::*;
    use crate::task::{Bounds, Packer};

    #[test]
    fn filler_is_known_by_its_place_so_an_end_token_with_its_id_is_still_learned() {
        // Filler has the id 0, which here is also the end token.
        let rows =
            [&[2, SCORED, 2 | STARTS, 4, 5 | SCORED][..], &[2, 3 | SCORED, 3 | SCORED, SCORED]];
        let chats = Chats { store: Store::of_rows(&rows) };
        let packer = Packer::for_inference(&chats, &[0, 1], Bounds::undivided(2, 8));
        let [pass] = &packer.split(&chats, &[0, 1])[..] else { panic!("one pass holds them") };
        let batch = chats.batch(pass, &Device::cpu().unwrap()).unwrap();
        assert_eq!(batch.labels().to_vec::<i64>().unwrap(), [3, 3, 0, 5, 0, NO, NO, NO]);
        assert_eq!((batch.work.all, batch.work.real), (8, 6));
    }
}
