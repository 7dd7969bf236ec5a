//! Splits a step's rows into passes by their tokens, in a few sizes that can be compiled ahead.

mod shape;
mod share;
mod sizes;

use std::cmp::Reverse;

use rushlight_models::{ModelConfig, Room};
use serde::{Deserialize, Serialize};

pub(crate) use self::shape::{check_rows, check_shape};
pub(crate) use self::share::Share;
use self::sizes::{joined, sum};
use crate::{Examples, PassRows, Piece};

/// Passes of more tokens buy little speed, unless the model is narrow.
const MOST_TOKENS: usize = 4096;
const MOST_STATES: usize = 1 << 22;
/// A pass's launches take about as long as this many elements of its states.
const STATES_LIKE_A_PASS: usize = 1 << 19;
/// The fullest batch in so many is split, so that it does not decide the memory.
const RARE_BATCHES: usize = 20;
/// Each size is compiled and tuned, which only training runs long enough to repay many times.
const TRAINING_SIZES: usize = 12;
const INFERENCE_SIZES: usize = 3;
/// The sizes are chosen from steps all over the data: at most this many, with about this many rows.
const SAMPLED_STEPS: usize = 256;
const SAMPLED_ROWS: usize = 1 << 15;
const FEWEST_SAMPLED_STEPS: usize = 8;
/// Passes of answers that are yet to be written come in this many usual sizes.
const HALVED_SIZES: usize = 4;
/// Inference packs the rows of this many batches together, so that its passes are full.
const BATCHES_IN_A_GROUP: usize = 32;

/// How a run's work is divided. It changes the rounding, so a checkpoint keeps it.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub(crate) struct Division {
    /// The most tokens in a pass, unless one row has more. An image counts as one.
    pub pass_tokens: Option<usize>,
    /// The memory by which chunks and tiles are sized, if it is not the device's.
    pub sized_for: Option<u64>,
    /// Whether gradients are added up before the update even in a step of one pass.
    pub keeps_sums: bool,
    /// What GRPO's answers may take while they are written, if that is less than they have a use for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub answer_bytes: Option<u64>,
}

/// What bounds the passes of a run.
#[derive(Clone, Copy)]
pub(crate) struct Bounds {
    /// No pass has many more tokens than this many rows usually do. It is this rank's part of a batch.
    pub batch: usize,
    /// Of the model's states.
    pub width: usize,
    pub division: Division,
    pub share: Share,
}

impl Bounds {
    pub fn of(batch: usize, config: Option<&ModelConfig>, division: Division) -> Self {
        Bounds {
            batch,
            width: config.map_or(1, ModelConfig::hidden_size),
            division,
            share: Share::ALL,
        }
    }

    /// For one rank's `share`, where the batch is that of all.
    pub fn among(self, share: Share) -> Self {
        Bounds { batch: share.capacity(self.batch), share, ..self }
    }

    /// The runs of all ranks' `rows` that inference splits into passes.
    pub fn inference_groups(self, rows: &[usize]) -> impl Iterator<Item = &[usize]> {
        rows.chunks(rows_in_a_group(self.batch).saturating_mul(self.share.ranks))
    }

    #[cfg(test)]
    pub fn undivided(batch: usize, width: usize) -> Self {
        Bounds { batch, width, division: Division::default(), share: Share::ALL }
    }
}

#[derive(Clone)]
pub(crate) struct Packer {
    /// Each holds the one before it, and the last holds any piece.
    sizes: Vec<Room>,
    /// Larger sizes serve only pieces that need them.
    most_tokens: usize,
    /// The tokens that cost as much as one more pass.
    overhead: usize,
    /// Whether every step is one pass.
    keeps_steps_whole: bool,
    /// Whether each pass only adds to the gradients, so that any size can be a step's first or last.
    updates_apart: bool,
    /// Those of the first step.
    usual_passes: usize,
    share: Share,
}

impl Packer {
    /// For a run with this many steps in an epoch, and all ranks' rows `of_step` in each. If it
    /// `prefers_whole_steps`, as when sums of its gradients would be large, a step that has just a
    /// batch is not split unless some step is too large.
    pub fn for_training(
        examples: &dyn Examples,
        epoch: usize,
        mut of_step: impl FnMut(usize) -> Vec<usize>,
        bounds: Bounds,
        prefers_whole_steps: bool,
    ) -> Self {
        let mut of_step = |step| bounds.share.typical(examples, &of_step(step), step);
        let (mut packer, first) = (Packer::unfitted(examples, bounds), of_step(0));
        packer.updates_apart = bounds.division.keeps_sums;
        if examples.even_need().is_none() {
            let mut largest = largest_piece(examples, 0..examples.count());
            if prefers_whole_steps && !packer.updates_apart {
                let step = largest_step(examples, bounds.batch);
                packer.keeps_steps_whole = step.tokens <= packer.most_tokens.max(largest.tokens);
                if packer.keeps_steps_whole {
                    largest = step;
                }
            }
            packer.updates_apart = !packer.keeps_steps_whole;
            // A short epoch is sampled several times, since each is shuffled anew.
            let steps = sampled(epoch.max(SAMPLED_STEPS), first.len()).map(of_step);
            packer = packer.fitted(examples, steps, bounds.batch, largest, TRAINING_SIZES);
        }
        Packer { usual_passes: packer.split(examples, &first).len(), ..packer }
    }

    /// For a run whose pieces may be of any length up to their needs, and are known only in their step.
    pub fn for_unknown_lengths(examples: &dyn Examples, bounds: Bounds) -> Self {
        let packer = Packer::unfitted(examples, bounds);
        let most_tokens =
            sizes::rounded(largest_step(examples, bounds.batch).tokens.min(packer.most_tokens));
        let needs = || (0..examples.count()).flat_map(|row| examples.needs(row));
        // A shorter answer leaves a smaller share of its piece to be scored.
        let share = needs().map(|it| it.scored as f64 / it.tokens as f64).fold(0.0, f64::max);
        let longest = needs().map(|need| need.tokens).max().unwrap_or(0);
        let sizes = sizes::doubling(most_tokens, HALVED_SIZES, longest, share);
        Packer { sizes, most_tokens, updates_apart: true, ..packer }
    }

    /// For the [groups](Bounds::inference_groups) of `rows`.
    pub fn for_inference(examples: &dyn Examples, rows: &[usize], bounds: Bounds) -> Self {
        let packer = Packer::unfitted(examples, bounds);
        if examples.even_need().is_some() {
            return packer;
        }
        let largest = largest_piece(examples, rows.iter().copied());
        let groups = Vec::from_iter(bounds.inference_groups(rows));
        let rows_in_one = groups.first().map_or(0, |rows| bounds.share.capacity(rows.len()));
        let typical = |number: usize| bounds.share.typical(examples, groups[number], number);
        let groups = sampled(groups.len(), rows_in_one).map(typical);
        packer.fitted(examples, groups, bounds.batch, largest, INFERENCE_SIZES)
    }

    /// Even rows go a batch at a time, or in equal parts of one.
    fn unfitted(examples: &dyn Examples, Bounds { batch, width, division, share }: Bounds) -> Self {
        let bound = division.pass_tokens.unwrap_or(usize::MAX);
        let size = examples.even_need().map(|need| {
            let rows = batch.div_ceil(batch.div_ceil((bound / need.tokens).max(1)).max(1));
            Room { tokens: rows * need.tokens, scored: rows * need.scored }
        });
        let usual = MOST_TOKENS.max(MOST_STATES / width.max(1)).min(bound);
        Packer {
            sizes: Vec::from_iter(size),
            most_tokens: size.map_or(usual, |size| size.tokens),
            updates_apart: false,
            usual_passes: 1,
            overhead: STATES_LIKE_A_PASS / width.max(1),
            keeps_steps_whole: false,
            share,
        }
    }

    fn fitted(
        mut self,
        examples: &dyn Examples,
        steps: impl Iterator<Item = Vec<usize>>,
        batch: usize,
        largest: Room,
        most_sizes: usize,
    ) -> Self {
        let (mut sample, mut totals) = (Vec::new(), Vec::new());
        for rows in steps {
            let batches = Vec::from_iter(rows.chunks(batch).map(|rows| pieces(examples, rows)));
            totals.extend(batches.iter().map(|it| sum(it.iter().map(|piece| piece.need)).tokens));
            sample.push(batches.concat());
        }
        totals.sort_unstable_by_key(|&total| Reverse(total));
        let passed_over = if self.keeps_steps_whole { 0 } else { totals.len() / RARE_BATCHES };
        let usual_batch = totals.get(passed_over).copied().unwrap_or(0);
        self.most_tokens = sizes::rounded(usual_batch.min(self.most_tokens));
        let room_for = |piece: Room| {
            let tokens = sizes::rounded(piece.tokens).max(self.most_tokens);
            Room { tokens, scored: tokens }
        };
        let passes = sample.iter().flat_map(|pieces| first_fit(pieces, room_for));
        self.sizes = sizes::choose(passes.map(|pass| need(&pass)), largest, most_sizes);
        self
    }

    /// Every size that a pass may have, the smallest first.
    pub fn sizes(&self) -> &[Room] {
        &self.sizes
    }

    /// The most tokens in a pass, but for rows that are longer.
    pub fn usual_tokens(&self) -> usize {
        self.most_tokens
    }

    pub fn usual_passes(&self) -> usize {
        self.usual_passes
    }

    pub fn updates_apart(&self) -> bool {
        self.updates_apart
    }

    /// Whether the steps keep sums of their gradients.
    pub fn adds_up(&self) -> bool {
        self.updates_apart || self.usual_passes > 1
    }

    /// This rank's passes over its part of all ranks' `rows`.
    pub fn own_passes(&self, examples: &dyn Examples, rows: &[usize]) -> Vec<PassRows> {
        let (parts, rank) = (self.share.deal(examples, rows), self.share.rank);
        if !self.share.in_step {
            return self.split(examples, &parts[rank]);
        }
        let mut all = Vec::from_iter(parts.iter().map(|part| self.split(examples, part)));
        all.iter_mut().for_each(|passes| passes.sort_by_key(|pass| Reverse(pass.room)));
        let in_turn = (0..).map_while(|number| {
            let rooms = all.iter().filter_map(|passes| Some(passes.get(number)?.room));
            let pieces = all[rank].get(number).map(|pass| pass.pieces.clone());
            Some(PassRows::new(pieces.unwrap_or_default(), rooms.reduce(joined)?))
        });
        in_turn.collect()
    }

    /// The passes over `rows`, of which there is one even if there are none.
    pub fn split(&self, examples: &dyn Examples, rows: &[usize]) -> Vec<PassRows> {
        let pieces = pieces(examples, rows);
        if !rows.is_empty()
            && let Some(need) = examples.even_need()
        {
            let room = self.sizes[0];
            let batches = pieces.chunks(room.tokens / need.tokens);
            return batches.map(|pieces| PassRows::new(pieces.to_vec(), room)).collect();
        }
        if self.keeps_steps_whole || rows.is_empty() {
            return vec![self.shrunk(PassRows::new(pieces, Room::default()))];
        }
        // Two passes that are full may cost less than one that is not.
        let usual = self.sizes.iter().filter(|size| size.tokens <= self.most_tokens).count();
        let ways = self.sizes[..usual.max(1)].iter().rev().map(|&size| {
            let passes = first_fit(&pieces, |piece| self.smallest_for(joined(piece, size)));
            Vec::from_iter(passes.into_iter().map(|pass| self.shrunk(pass)))
        });
        let cost = |passes: &Vec<PassRows>| -> usize {
            passes.iter().map(|pass| pass.room.tokens + self.overhead).sum()
        };
        ways.min_by_key(cost).expect("there is a size")
    }

    /// A piece of other rows than it was fitted to may need a size of its own.
    fn smallest_for(&self, need: Room) -> Room {
        let own = Room {
            tokens: need.tokens.next_power_of_two(),
            scored: need.scored.next_power_of_two(),
        };
        self.sizes.iter().copied().find(|size| size.holds(need)).unwrap_or(own)
    }

    fn shrunk(&self, pass: PassRows) -> PassRows {
        PassRows { room: self.smallest_for(need(&pass)), ..pass }
    }
}

pub(crate) fn rows_in_a_group(batch: usize) -> usize {
    batch.saturating_mul(BATCHES_IN_A_GROUP)
}

/// Some of `count` steps of about this many `rows`, evenly apart, since the data may be in order.
fn sampled(count: usize, rows: usize) -> impl Iterator<Item = usize> {
    let wanted = (SAMPLED_ROWS / rows.max(1)).clamp(FEWEST_SAMPLED_STEPS, SAMPLED_STEPS).min(count);
    (0..wanted).map(move |number| number * count / wanted)
}

fn need(pass: &PassRows) -> Room {
    sum(pass.pieces.iter().map(|piece| piece.need))
}

pub(crate) fn pieces(examples: &dyn Examples, rows: &[usize]) -> Vec<Piece> {
    let of_row = |&row: &usize| {
        examples.needs(row).into_iter().enumerate().map(move |(part, need)| Piece {
            row,
            part,
            need,
        })
    };
    rows.iter().flat_map(of_row).collect()
}

/// Puts each piece, the longest first, into the first pass that has room. `room_for` gives the room of
/// a pass that a piece opens.
fn first_fit(pieces: &[Piece], room_for: impl Fn(Room) -> Room) -> Vec<PassRows> {
    let mut pieces = pieces.to_vec();
    pieces.sort_by_key(|piece| Reverse(piece.need));
    let mut passes: Vec<(PassRows, Room)> = Vec::new();
    for piece in pieces {
        match passes.iter_mut().find(|(pass, used)| pass.room.holds(sum([*used, piece.need]))) {
            Some((pass, used)) => {
                pass.pieces.push(piece);
                *used = sum([*used, piece.need]);
            }
            None => passes.push((PassRows::new(vec![piece], room_for(piece.need)), piece.need)),
        }
    }
    passes.into_iter().map(|(pass, _)| pass).collect()
}

fn largest_piece(examples: &dyn Examples, rows: impl Iterator<Item = usize>) -> Room {
    rows.flat_map(|row| examples.needs(row)).fold(Room::default(), joined)
}

/// What holds any `count` rows.
fn largest_step(examples: &dyn Examples, count: usize) -> Room {
    let mut rows = Vec::from_iter((0..examples.count()).map(|row| sum(examples.needs(row))));
    let mut most = |size: fn(&Room) -> usize| {
        rows.sort_unstable_by_key(|row| Reverse(size(row)));
        rows.iter().take(count).map(size).sum()
    };
    Room { tokens: most(|row| row.tokens), scored: most(|row| row.scored) }
}

#[cfg(test)]
mod tests {
    use rushlight_models::random::random;

    use super::*;
    use crate::data::{SCORED, Store};
    use crate::objectives::Chats;
    use crate::order::Order;

    /// Chats of 1 to 16 turns of about 200 tokens, mostly few, of which the answers are a half.
    fn chats(count: u64) -> Chats {
        let rows = Vec::from_iter((0..count).map(|row| {
            let turns =
                1 + (random(1, row) % 16) * (random(2, row) % 16) * (random(3, row) % 16) / 220;
            let part = |key, flag| std::iter::repeat_n(flag, 40 + random(row, key) as usize % 120);
            Vec::from_iter(
                (0..turns).flat_map(|it| part(2 * it, 0).chain(part(2 * it + 1, SCORED))),
            )
        }));
        Chats { store: Store::of_rows(&Vec::from_iter(rows.iter().map(Vec::as_slice))) }
    }

    fn fitted(
        chats: &Chats,
        rows: usize,
        seed: Option<u64>,
        bounds: Bounds,
        whole: bool,
    ) -> Packer {
        let mut order = Order::new(chats.count(), rows, seed);
        let epoch = order.steps_per_epoch();
        Packer::for_training(chats, epoch, |step| order.rows(step).to_vec(), bounds, whole)
    }

    fn of_lengths(lengths: impl Iterator<Item = usize>) -> Chats {
        let rows = Vec::from_iter(lengths.map(|length| vec![SCORED; length + 1]));
        Chats { store: Store::of_rows(&Vec::from_iter(rows.iter().map(Vec::as_slice))) }
    }

    #[test]
    fn rows_in_order_of_length_get_little_filler_too() {
        let (chats, bounds) =
            (of_lengths((0..3000).map(|row| 10 + row / 10)), Bounds::undivided(2, 4096));
        let (packer, rows) = (fitted(&chats, 2, None, bounds, false), Vec::from_iter(0..3000));
        let passes = Vec::from_iter(rows.chunks(2).flat_map(|rows| packer.split(&chats, rows)));
        let [real, all] =
            [need, |pass: &PassRows| pass.room].map(|room| sum(passes.iter().map(room)).tokens);
        assert!(all < real + real / 6, "{real} in {all}");
    }

    #[test]
    fn every_row_goes_once_into_a_pass_that_holds_it_with_little_filler() {
        let chats = chats(2000);
        for (batch, accumulate) in [(1, 1), (1, 8), (4, 1), (16, 1), (8, 4)] {
            let (rows, bounds) = (batch * accumulate, Bounds::undivided(batch, 4096));
            let packer = fitted(&chats, rows, Some(0), bounds, false);
            assert!(packer.sizes().len() <= TRAINING_SIZES + 1);
            let (mut real, mut all) = (0, 0);
            // Other steps than those that it was fitted to.
            let mut order = Order::new(2000, rows, Some(1));
            for mut rows in (0..300).map(|step| order.rows(step).to_vec()) {
                let passes = packer.split(&chats, &rows);
                for pass in &passes {
                    assert!(pass.room.holds(need(pass)) && packer.sizes().contains(&pass.room));
                    assert!(pass.room.tokens <= MOST_TOKENS);
                    (real, all) = (real + need(pass).tokens, all + pass.room.tokens);
                }
                let mut found = Vec::from_iter(passes.iter().flat_map(PassRows::rows));
                found.sort_unstable();
                rows.sort_unstable();
                assert_eq!(found, rows);
            }
            let most_filler = if rows == 1 { 0.25 } else { 0.1 };
            assert!((all as f64) < real as f64 * (1.0 + most_filler), "{batch}: {real} in {all}");
        }
    }

    #[test]
    fn ranks_get_about_equal_tokens_and_in_step_the_same_sizes() {
        let (chats, mut order) = (chats(2000), Order::new(2000, 24, Some(1)));
        let packers = [0, 1, 2].map(|rank| {
            let bounds = Bounds::undivided(24, 4096).among(Share { rank, ranks: 3, in_step: true });
            fitted(&chats, 24, Some(0), bounds, false)
        });
        // The last has fewer rows than there are ranks.
        for mut rows in (0..80).map(|step| order.rows(step).to_vec()).chain([vec![7]]) {
            let passes = packers.each_ref().map(|packer| packer.own_passes(&chats, &rows));
            let rooms = passes.each_ref().map(|own| Vec::from_iter(own.iter().map(|it| it.room)));
            assert!(rooms.iter().all(|own| *own == rooms[0]), "{rooms:?}");
            assert!(passes.iter().flatten().all(|pass| pass.room.holds(need(pass))));
            let tokens = passes.each_ref().map(|own| sum(own.iter().map(need)).tokens);
            let (least, most) = (tokens.iter().min().unwrap(), tokens.iter().max().unwrap());
            assert!(rows.len() == 1 || most - least < least / 10, "{tokens:?}");
            let mut found = Vec::from_iter(passes.iter().flatten().flat_map(PassRows::rows));
            found.sort_unstable();
            rows.sort_unstable();
            assert_eq!(found, rows);
        }
    }

    #[test]
    fn a_smaller_batch_has_smaller_passes() {
        let chats = of_lengths(100..164);
        let largest = |batch| {
            fitted(&chats, 16, Some(0), Bounds::undivided(batch, 64), false)
                .sizes
                .pop()
                .unwrap()
                .tokens
        };
        assert!(largest(16) > 2000 && largest(4) < 700 && largest(1) < 200);
    }

    #[test]
    fn steps_stay_whole_only_if_all_of_them_fit() {
        let chats = chats(200);
        let packer =
            |batch, width| fitted(&chats, batch, Some(0), Bounds::undivided(batch, width), true);
        assert!(!packer(8, 4096).keeps_steps_whole);
        let long = of_lengths([100, 5000].into_iter());
        assert!(fitted(&long, 1, None, Bounds::undivided(1, 4096), true).keeps_steps_whole);
        let whole = packer(8, 64);
        let mut longest = Vec::from_iter(0..200);
        longest.sort_by_key(|&row| Reverse(chats.needs(row)[0].tokens));
        assert!(whole.keeps_steps_whole && whole.split(&chats, &longest[..8]).len() == 1);
    }
}
