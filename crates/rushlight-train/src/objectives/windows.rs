//! Cuts a stream of tokens into the rows that a language model reads.

use std::ops::Range;
use std::sync::Arc;

use rushlight::{Device, IGNORED_LABEL, Tensor};
use rushlight_models::{Room, Row, Tokens};
use serde_json::{Value, json};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::data::Store;
use crate::{Content, Examples, PassRows};

/// A part of a stream of tokens that ends with the end token.
pub(crate) struct Document {
    pub tokens: Range<usize>,
    pub checksum: u64,
}

/// Window `i` reads the tokens `[i·seq, (i+1)·seq)` and predicts the next of each.
pub(crate) struct Windows {
    store: Arc<Store>,
    /// The parts of the store that are joined to the stream, each with its end in the stream.
    stretches: Vec<(Range<usize>, usize)>,
    seq: usize,
    /// The token that ends a document.
    end: u32,
}

impl Windows {
    /// Over all of `store`, which has at least two tokens.
    pub fn new(store: Store, seq: usize, end: u32) -> Self {
        let tokens = store.summary.tokens;
        Self { store: Arc::new(store), stretches: vec![(0..tokens, tokens)], seq, end }
    }

    /// Those of the whole store.
    pub fn documents(&self) -> Vec<Document> {
        let (mut documents, mut checksum, mut start) = (Vec::new(), 0, 0);
        for (token, after) in self.store.tokens(0..self.store.summary.tokens).zip(1..) {
            checksum = xxh3_64_with_seed(&token.to_le_bytes(), checksum);
            if token == self.end {
                documents.push(Document { tokens: start..after, checksum });
                (checksum, start) = (0, after);
            }
        }
        documents
    }

    /// The windows that predict these stretches of the store, if there is a token to predict.
    pub fn only(&self, stretches: &[Range<usize>]) -> Option<Self> {
        let first = stretches.first()?.start;
        let before = first.saturating_sub(1)..first;
        let windows = self.over([before].into_iter().chain(stretches.iter().cloned()));
        (windows.tokens() > 1).then_some(windows)
    }

    /// The windows over the rest of the store.
    pub fn without(&self, stretches: &[Range<usize>]) -> Self {
        let starts = [0].into_iter().chain(stretches.iter().map(|stretch| stretch.end));
        let ends = stretches.iter().map(|stretch| stretch.start).chain([self.store.summary.tokens]);
        self.over(starts.zip(ends).map(|(start, end)| start..end))
    }

    fn over(&self, stretches: impl Iterator<Item = Range<usize>>) -> Self {
        let stretches = stretches.filter(|stretch| !stretch.is_empty()).scan(0, |end, stretch| {
            *end += stretch.len();
            Some((stretch, *end))
        });
        Self { store: self.store.clone(), stretches: stretches.collect(), ..*self }
    }

    pub(super) fn tokens_of(&self, pass: &PassRows, device: &Device) -> Tokens {
        let rows = Vec::from_iter(pass.rows().map(|row| Row::next_tokens(self.row(row))));
        even_tokens(&rows, [pass.room.tokens / self.seq, self.seq], device)
    }

    fn tokens(&self) -> usize {
        self.stretches.last().map_or(0, |&(_, end)| end)
    }

    fn row(&self, row: usize) -> impl Iterator<Item = (u32, bool)> {
        let start = row * self.seq;
        let first = self.stretches.partition_point(|&(_, end)| end <= start);
        let tokens = self.stretches[first..].iter().flat_map(move |(stretch, end)| {
            self.store.tokens(stretch.end - stretch.len().min(end - start)..stretch.end)
        });
        tokens.take(self.scored_in(row) + 1).enumerate().map(|(at, id)| (id, at > 0))
    }
}

/// For windows of text, which all have the length `seq` but for the text's last.
pub(crate) fn even_tokens(
    rows: &[Row],
    shape @ [capacity, seq]: [usize; 2],
    device: &Device,
) -> Tokens {
    let (mut ids, mut targets) = (vec![0; capacity * seq], vec![IGNORED_LABEL; capacity * seq]);
    for (row, start) in rows.iter().zip((0..).step_by(seq)) {
        row.ids.iter().zip(&mut ids[start..]).for_each(|(&id, to)| *to = i64::from(id));
        row.scored.iter().for_each(|&(position, target)| targets[start + position] = target);
    }
    let [ids, targets] = [ids, targets].map(|values| Tensor::from_vec(values, shape, device));
    Tokens::even(&ids, Some(&targets))
}

impl Examples for Windows {
    fn count(&self) -> usize {
        self.scored().div_ceil(self.seq)
    }

    fn scored_in(&self, row: usize) -> usize {
        self.seq.min(self.scored() - row * self.seq)
    }

    fn scored(&self) -> usize {
        self.tokens() - 1
    }

    fn content(&self, row: usize) -> Content {
        Content::Tokens(self.row(row).collect())
    }

    fn even_need(&self) -> Option<Room> {
        Some(Room { tokens: self.seq, scored: self.seq })
    }

    fn needs(&self, row: usize) -> Vec<Room> {
        vec![Room { tokens: self.scored_in(row), scored: self.scored_in(row) }]
    }

    fn fingerprint(&self) -> Option<Value> {
        Some(json!({"tokens": self.scored(), "checksum": self.store.summary.checksum}))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_split_predicts_each_token_in_exactly_one_window() {
        let all = Windows::new(Store::of_rows(&[&Vec::from_iter(10..20)]), 3, 19);
        let rows = |windows: &Windows| {
            Vec::from_iter(
                (0..windows.count()).map(|row| Vec::from_iter(windows.row(row).map(|(id, _)| id))),
            )
        };
        let end = [8..9, 9..10];
        assert_eq!(rows(&all.without(&end)), [&[10, 11, 12, 13][..], &[13, 14, 15, 16], &[16, 17]]);
        assert_eq!(rows(&all.only(&end).unwrap()), [[17, 18, 19]]);
        let scattered = [2..4, 7..10];
        assert_eq!(rows(&all.without(&scattered)), [&[10, 11, 14, 15][..], &[15, 16]]);
        assert_eq!(rows(&all.only(&scattered).unwrap()), [&[11, 12, 13, 17][..], &[17, 18, 19]]);
    }
}
