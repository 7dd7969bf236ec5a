//! One rank's part of some rows.

use std::cmp::Reverse;

use crate::Examples;

#[derive(Clone, Copy)]
pub(crate) struct Share {
    pub rank: usize,
    pub ranks: usize,
    /// Whether each pass needs all ranks, as under sharded weights. They then take equally many, of the same sizes.
    pub in_step: bool,
}

impl Share {
    pub const ALL: Share = Share { rank: 0, ranks: 1, in_step: false };

    /// The rank that takes each of `rows`. The longest go first, each to the rank with the fewest tokens so far.
    pub fn owners(self, examples: &dyn Examples, rows: &[usize]) -> Vec<usize> {
        let mut owners = vec![0; rows.len()];
        if self.ranks == 1 {
            return owners;
        }
        let tokens = |row| examples.needs(row).iter().map(|need| need.tokens).sum::<usize>();
        let mut longest_first =
            Vec::from_iter(rows.iter().map(|&row| Reverse(tokens(row))).zip(0..));
        longest_first.sort_unstable();
        let mut loads = vec![0; self.ranks];
        for (Reverse(tokens), place) in longest_first {
            owners[place] =
                (0..self.ranks).min_by_key(|&rank| loads[rank]).expect("there is a rank");
            loads[owners[place]] += tokens;
        }
        owners
    }

    /// Each rank's part of `rows`, in their order. A part may be empty.
    pub fn deal(self, examples: &dyn Examples, rows: &[usize]) -> Vec<Vec<usize>> {
        let mut parts = vec![Vec::new(); self.ranks];
        self.owners(examples, rows)
            .into_iter()
            .zip(rows)
            .for_each(|(rank, &row)| parts[rank].push(row));
        parts
    }

    /// The part of `rows` that stands for all ranks' in the sample with this `number`, the same on each.
    pub fn typical(self, examples: &dyn Examples, rows: &[usize], number: usize) -> Vec<usize> {
        self.deal(examples, rows).swap_remove(number % self.ranks.min(rows.len()).max(1))
    }

    /// The rows that each rank needs room for, in a batch of `rows` over all ranks.
    pub fn capacity(self, rows: usize) -> usize {
        rows.div_ceil(self.ranks)
    }
}
