//! Chats and completions, in which only the answers are scored.
//!
//! Each is one row of the data, and mostly one sequence of tokens. Where the chat template rewrites
//! earlier turns it is several, which stay together in a step and on one side of the split.

use std::cmp::Reverse;
use std::ops::Range;

use rushlight::{Device, Result};
use serde_json::{Value, json};

use super::{Batch, Content, Examples};
use crate::data::{SCORED, STARTS, Store};

const SHORTEST_BUCKET: usize = 64;

pub(super) struct Chats {
    pub store: Store,
    pub seq: usize,
    /// A pass has room for its rows at this length, and for fewer if they are longer.
    pub usual_seq: usize,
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

/// The next of 64, 96, 128, 192, 256 and so on. Each length needs a plan, and at most a third of
/// the longest row's positions is padding.
fn bucket(length: usize) -> usize {
    let power = length.next_power_of_two();
    SHORTEST_BUCKET.max(if length <= power / 4 * 3 { power / 4 * 3 } else { power })
}

impl Examples for Chats {
    fn count(&self) -> usize {
        self.store.summary.rows
    }

    fn scored_in(&self, row: usize) -> usize {
        self.store.row(row).1
    }

    fn length(&self, row: usize) -> usize {
        self.store.row(row).0.len() - 1
    }

    fn content(&self, row: usize) -> Content {
        Content::Tokens(self.tokens(self.store.row(row).0).collect())
    }

    fn parts(&self, row: usize) -> Vec<Content> {
        let content = |range| Content::Tokens(self.tokens(range).collect());
        self.sequences(row).into_iter().map(content).collect()
    }

    fn batches(&self, rows: &[usize], capacity: usize, device: &Device) -> Result<Vec<Batch>> {
        let mut sequences = Vec::from_iter(rows.iter().flat_map(|&row| self.sequences(row)));
        sequences.sort_by_key(|sequence| Reverse(sequence.len()));
        let (mut batches, mut rest) = (Vec::new(), &sequences[..]);
        while !rest.is_empty() || batches.is_empty() {
            let seq = bucket(rest.first().map_or(0, |longest| longest.len() - 1)).min(self.seq);
            let room = (capacity * self.usual_seq / seq).clamp(1, capacity);
            let (taken, later) = rest.split_at(room.min(rest.len()));
            let tokens = taken.iter().map(|sequence| self.tokens(sequence.clone()));
            batches.push(Batch::of_tokens(tokens, [room, seq], device));
            rest = later;
        }
        Ok(batches)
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

    fn batches(rows: &[&[u32]], seq: usize, usual_seq: usize, capacity: usize) -> Vec<Batch> {
        let chats = Chats { store: Store::of_rows(rows), seq, usual_seq };
        chats.batches(&Vec::from_iter(0..rows.len()), capacity, &Device::cpu().unwrap()).unwrap()
    }

    #[test]
    fn padding_is_masked_by_position_so_an_end_token_with_its_id_is_still_learned() {
        // Rows are padded with 0, which here is also the end token.
        let rows =
            [&[2, SCORED, 2 | STARTS, 4, 5 | SCORED][..], &[2, 3 | SCORED, 3 | SCORED, SCORED]];
        let [batch] = &batches(&rows, 3, 3, 4)[..] else { panic!("one batch holds them") };
        assert_eq!(
            batch.labels.to_vec::<i64>().unwrap(),
            [3, 3, 0, NO, 5, NO, 0, NO, NO, NO, NO, NO]
        );
        assert_eq!((batch.work.all, batch.work.unpadded), (12, 6));
    }

    #[test]
    fn long_rows_go_fewer_to_a_pass() {
        let rows = [60, 500, 120, 60, 100].map(|length| vec![SCORED; length]);
        let batches = batches(&rows.each_ref().map(|row| &row[..]), 1000, 64, 4);
        let shapes = batches.iter().map(|batch| [batch.labels.size(0), batch.labels.size(1)]);
        assert_eq!(Vec::from_iter(shapes), [[1, 512], [2, 128], [4, 64]]);
    }

    #[test]
    fn lengths_fall_into_few_buckets() {
        let mut buckets = Vec::from_iter((0..=1024).map(bucket));
        assert!((0..=1024).all(|length| buckets[length] >= length));
        buckets.dedup();
        assert_eq!(buckets, [64, 96, 128, 192, 256, 384, 512, 768, 1024]);
    }
}
