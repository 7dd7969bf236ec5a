//! Chooses the rows, or the stretches of text, to hold out, so that equal inputs stay together.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use rushlight_models::random::random;

use crate::Examples;
use crate::objectives::Document;

/// About `wanted` scattered rows in order, which are the same whatever the seed. Rows with the same
/// key go together.
pub(super) fn rows(all: &dyn Examples, keys: &[u64], wanted: usize) -> Vec<usize> {
    let mut rows = Vec::from_iter(0..keys.len());
    rows.sort_by_key(|&row| keys[row]);
    let mut groups = Vec::from_iter(rows.chunk_by(|&one, &other| keys[one] == keys[other]));
    groups.sort_by_cached_key(|group| (random(0, group[0] as u64), group[0]));
    // Each class keeps an example to be learned from.
    let mut seen = HashSet::new();
    groups.retain(|group| {
        let known = seen.len();
        seen.extend(group.iter().filter_map(|&row| all.class(row)));
        seen.len() == known
    });
    let mut chosen = Vec::new();
    groups.reverse();
    groups.retain(|group| {
        let fits = chosen.len() + group.len() <= wanted;
        if fits {
            chosen.extend(*group);
        }
        !fits
    });
    // One more group may come nearer to the share, and a few rows too many are better than none.
    if let Some(smallest) = groups.iter().min_by_key(|group| group.len()) {
        let total = chosen.len() + smallest.len();
        let is_nearer = total - wanted <= wanted - chosen.len();
        let is_only_way = chosen.is_empty() && wanted > 0 && total * 3 <= keys.len();
        if (is_nearer || is_only_way) && total < keys.len() {
            chosen.extend(*smallest);
        }
    }
    chosen.sort_unstable();
    chosen
}

/// Up to `wanted` tokens from the end of the text, with the same part of each copy of a document.
pub(super) fn stretches(documents: &[Document], mut wanted: usize) -> Vec<Range<usize>> {
    let mut copies = HashMap::<_, usize>::new();
    documents.iter().for_each(|document| *copies.entry(document.checksum).or_default() += 1);
    let mut tails = HashMap::new();
    for Document { tokens, checksum } in documents.iter().rev() {
        let Some(copies) = copies.remove(checksum) else { continue };
        let tail = tokens.len().min(wanted / copies);
        // A short row that is repeated often would give only its last words.
        if tail == tokens.len() || copies == 1 || tokens.len() > wanted {
            tails.insert(checksum, tail);
            wanted -= tail * copies;
        }
        if wanted == 0 {
            break;
        }
    }
    let stretch = |Document { tokens, checksum }: &Document| {
        tails.get(checksum).filter(|&&tail| tail > 0).map(|tail| tokens.end - tail..tokens.end)
    };
    documents.iter().filter_map(stretch).collect()
}
