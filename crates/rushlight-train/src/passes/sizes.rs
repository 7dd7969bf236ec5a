//! Chooses the few sizes that a run's passes come in.

use std::collections::BTreeMap;

use rushlight_models::Room;

/// A size stays only if doing without it would add more than one part in so many to the work.
const WORTH_A_SIZE: usize = 300;

pub(super) fn sum(rooms: impl IntoIterator<Item = Room>) -> Room {
    rooms.into_iter().fold(Room::default(), |sum, room| Room {
        tokens: sum.tokens + room.tokens,
        scored: sum.scored + room.scored,
    })
}

/// The least that holds each of the two.
pub(super) fn joined(one: Room, other: Room) -> Room {
    Room { tokens: one.tokens.max(other.tokens), scored: one.scored.max(other.scored) }
}

/// Rounds up by at most about an eighth, to a multiple of a GPU's tile where there are many. It
/// leaves its own results as they are.
pub(super) fn rounded(count: usize) -> usize {
    count.max(1).next_multiple_of((count.next_power_of_two() / 16).clamp(8, 128))
}

/// At most `most` sizes that hold `passes` with little filler, and then doubling ones up to
/// `largest`. Each holds the one before it.
pub(super) fn choose(passes: impl Iterator<Item = Room>, largest: Room, most: usize) -> Vec<Room> {
    let round = |room: Room| Room { tokens: rounded(room.tokens), scored: rounded(room.scored) };
    let mut by_tokens: BTreeMap<usize, (Room, usize)> = BTreeMap::new();
    for pass in passes.map(round) {
        let (size, uses) = by_tokens.entry(pass.tokens).or_default();
        (*size, *uses) = (joined(*size, pass), *uses + 1);
    }
    let mut used = Vec::from_iter(by_tokens.into_values());
    let work: usize = used.iter().map(|(size, uses)| size.tokens * uses).sum();
    // The size whose passes would lose least in the next one goes first.
    loop {
        let losses = used.windows(2).map(|it| (it[1].0.tokens - it[0].0.tokens) * it[0].1);
        let Some((loss, cheapest)) = losses.zip(0..).min() else { break };
        if used.len() <= most && loss * WORTH_A_SIZE > work {
            break;
        }
        let (size, uses) = used.remove(cheapest);
        used[cheapest] = (joined(used[cheapest].0, size), used[cheapest].1 + uses);
    }
    let (largest, fullest) =
        (round(largest), used.last().map_or(usize::MAX, |(size, _)| size.tokens));
    let doubled = std::iter::successors(Some(fullest), |tokens| tokens.checked_mul(2)).skip(1);
    let rare = doubled.map(rounded).take_while(|&tokens| tokens < largest.tokens);
    let rare = rare.map(|tokens| Room { tokens, scored: largest.scored.min(tokens) });
    let mut sizes: Vec<Room> = Vec::new();
    for size in used.into_iter().map(|(size, _)| size).chain(rare).chain([largest]) {
        let size = joined(size, sizes.last().copied().unwrap_or_default());
        sizes.pop_if(|last| last.tokens == size.tokens);
        sizes.push(size);
    }
    sizes
}

/// `count` sizes that double up to `usual` tokens, and more up to the `longest` piece. Each has room to score
/// this `share` of its tokens.
pub(super) fn doubling(usual: usize, count: usize, longest: usize, share: f64) -> Vec<Room> {
    let halves = (0..count).rev().map(|times| usual >> times);
    let doubled = std::iter::successors(Some(2 * usual), |tokens| tokens.checked_mul(2));
    let rare = doubled.take_while(|&tokens| tokens < longest).chain([longest.max(usual)]);
    let room = |tokens: usize| Room {
        tokens,
        scored: rounded((tokens as f64 * share).ceil() as usize).min(tokens),
    };
    let mut sizes = Vec::from_iter(halves.chain(rare).map(rounded).map(room));
    sizes.dedup();
    sizes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rounded_count_stays_as_it_is() {
        for count in 0..10_000 {
            let size = rounded(count);
            assert!(
                rounded(size) == size && (count..=count + count / 8 + 8).contains(&size),
                "{count}"
            );
        }
    }

    #[test]
    fn rows_that_no_sampled_step_has_get_doubling_sizes() {
        let room = |tokens, scored| Room { tokens, scored };
        let sizes = choose([room(60, 30)].into_iter(), room(500, 200), 4);
        assert_eq!(sizes, [room(64, 32), room(128, 128), room(256, 208), room(512, 208)]);
    }
}
