//! Precision, recall and F1, as scikit-learn has them: a share of nothing is 0.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::{Confusion, LabelFigures};

const MOST_CONFUSIONS: usize = 10;

/// How often one label was right, was given, and was due.
#[derive(Clone, Copy, Default)]
pub(crate) struct Counts {
    pub right: usize,
    pub given: usize,
    pub due: usize,
}

impl Counts {
    pub fn total<'a>(all: impl IntoIterator<Item = &'a Counts>) -> Self {
        all.into_iter().fold(Self::default(), |sum, it| Self {
            right: sum.right + it.right,
            given: sum.given + it.given,
            due: sum.due + it.due,
        })
    }

    pub fn precision(&self) -> f64 {
        share(self.right, self.given)
    }

    pub fn recall(&self) -> f64 {
        share(self.right, self.due)
    }

    pub fn f1(&self) -> f64 {
        share(2 * self.right, self.given + self.due)
    }
}

pub(crate) fn share(part: usize, whole: usize) -> f64 {
    part as f64 / whole.max(1) as f64
}

/// The figures of the labels that were given or due.
pub(crate) fn figures<'a>(
    all: impl IntoIterator<Item = (&'a str, &'a Counts)>,
) -> Vec<LabelFigures> {
    let seen = all.into_iter().filter(|(_, counts)| counts.given + counts.due > 0);
    seen.map(|(label, counts)| LabelFigures {
        label: label.into(),
        precision: counts.precision(),
        recall: counts.recall(),
        f1: counts.f1(),
        support: counts.due,
    })
    .collect()
}

/// The most common of the `pairs` of a right label and a given one that differ.
pub(crate) fn confusions(
    pairs: impl IntoIterator<Item = (usize, usize)>,
    names: &[String],
) -> Vec<Confusion> {
    let mut counts = BTreeMap::<_, usize>::new();
    for pair in pairs.into_iter().filter(|(due, given)| due != given) {
        *counts.entry(pair).or_default() += 1;
    }
    let mut counts = Vec::from_iter(counts);
    counts.sort_by_key(|&(_, count)| Reverse(count));
    let named = |((due, given), count): ((usize, usize), usize)| Confusion {
        label: names[due].clone(),
        predicted: names[given].clone(),
        count,
    };
    counts.into_iter().take(MOST_CONFUSIONS).map(named).collect()
}
