//! The flat list of tokens that a model is given, in training, scoring, encoding and decoding alike.

use std::ops::Range;
use std::sync::Arc;

use rushlight::{AttentionOptions, DType, Device, IGNORED_LABEL, StepOutput, Tensor, autocast};

/// One sequence of tokens, and what the model should predict at some of them.
#[derive(Clone, Debug, Default)]
pub struct Row {
    /// What the model reads.
    pub ids: Vec<u32>,
    /// The positions that are scored, in rising order, each with its target or `IGNORED_LABEL`.
    pub scored: Vec<(usize, i64)>,
}

impl Row {
    /// For a language model, which reads each token but the last, and predicts those that are marked.
    pub fn next_tokens(tokens: impl IntoIterator<Item = (u32, bool)>) -> Self {
        let mut row = Row::default();
        for (id, is_scored) in tokens {
            if is_scored && !row.ids.is_empty() {
                row.scored.push((row.ids.len() - 1, id.into()));
            }
            row.ids.push(id);
        }
        row.ids.pop();
        row
    }

    /// For a classifier, or an embedder, which answers once for the row.
    pub fn labelled(ids: Vec<u32>, class: Option<usize>) -> Self {
        Row { ids, scored: vec![(0, class.map_or(IGNORED_LABEL, |class| class as i64))] }
    }
}

/// The sizes of [`Tokens`]. Each pair of them needs a plan of its own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Room {
    /// The tokens of all rows.
    pub tokens: usize,
    /// Those of them that are scored.
    pub scored: usize,
}

impl Room {
    /// What `rows` need.
    pub fn of(rows: &[Row]) -> Self {
        let tokens = rows.iter().map(|row| row.ids.len()).sum();
        Room { tokens, scored: rows.iter().map(|row| row.scored.len()).sum() }
    }

    /// Whether `other` fits in this.
    pub fn holds(self, other: Room) -> bool {
        other.tokens <= self.tokens && other.scored <= self.scored
    }
}

/// Rows of tokens that lie end to end. No row sees another.
///
/// ```
/// use rushlight::Device;
/// use rushlight_models::{Room, Row, Tokens};
///
/// let chats = [&[(5, false), (6, true), (2, true)][..], &[(7, false), (8, false), (9, false), (2, true)]];
/// let rows = chats.map(|chat| Row::next_tokens(chat.iter().copied()));
/// let tokens = Tokens::pack(&rows, Room { tokens: 8, scored: 3 }, &Device::cpu()?);
/// assert_eq!(tokens.positions().to_vec::<i64>()?, [0, 1, 0, 1, 2, 0, 0, 0]);
/// assert_eq!(tokens.targets().to_vec::<i64>()?, [6, 2, 2]);
/// # Ok::<(), rushlight::Error>(())
/// ```
#[derive(Clone)]
pub struct Tokens {
    ids: Tensor,
    targets: Option<Tensor>,
    layout: Layout,
}

#[derive(Clone)]
enum Layout {
    /// Rows of one length, which are scored throughout. They need no ranges of keys, so vendors'
    /// attention takes them too.
    Even {
        rows: usize,
        length: usize,
    },
    Packed(Packed),
    /// Pieces of rows whose earlier tokens a cache holds. All are scored, unless there are `places`.
    Continuing {
        positions: Tensor,
        spans: Spans,
        places: Option<Tensor>,
    },
}

/// What the host knows of the tokens' positions.
#[derive(Clone, PartialEq)]
pub(crate) enum Spans {
    /// Those of one [period](Tokens::period), up to the filler.
    Listed(Vec<Span>),
    /// Only that each token is the last of its text so far, and lies below this position.
    LastBelow(usize),
}

/// Neighbouring tokens of one text.
#[derive(Clone, PartialEq)]
pub(crate) struct Span {
    pub positions: Range<usize>,
    pub text_length: usize,
}

#[derive(Clone)]
struct Packed {
    rows: Arc<[Vec<u32>]>,
    /// For each token, where its row starts and ends. Filler has an empty row, so it attends to nothing.
    bounds: [Tensor; 2],
    /// The scored tokens, in rising order, unless all are.
    places: Option<Tensor>,
    /// For pairs, whether each token is of its row's second text.
    is_second: Option<Tensor>,
    /// No row is longer.
    longest: usize,
}

impl Tokens {
    /// Packs `rows`, and fills the rest of `room` with tokens that no result depends on.
    ///
    /// # Panics
    ///
    /// If `room` is empty or too small, or the scored positions of a row do not rise within it.
    #[track_caller]
    pub fn pack(rows: &[Row], room: Room, device: &Device) -> Self {
        let needed = Room::of(rows);
        assert!(room.holds(needed) && room.tokens > 0, "{room:?} cannot hold {needed:?}");
        let [mut ids, mut starts, mut ends, mut places, mut targets]: [Vec<i64>; 5] =
            Default::default();
        for Row { ids: own, scored } in rows {
            let bounds = scored.iter().map(|&(position, _)| position).chain([own.len()]);
            assert!(bounds.is_sorted_by(|a, b| a < b), "scored positions must rise within the row");
            let start = ids.len() as i64;
            ids.extend(own.iter().map(|&id| i64::from(id)));
            starts.resize(ids.len(), start);
            ends.resize(ids.len(), ids.len() as i64);
            places.extend(scored.iter().map(|&(position, _)| start + position as i64));
            targets.extend(scored.iter().map(|&(_, target)| target));
        }
        let filler = ids.len() as i64..room.tokens as i64;
        starts.extend(filler.clone());
        ends.extend(filler);
        ids.resize(room.tokens, 0);
        fill_places(&mut places, room);
        targets.resize(room.scored, IGNORED_LABEL);

        let [ids, starts, ends, places, targets] = [ids, starts, ends, places, targets].map(|it| {
            let shape = [it.len()];
            Tensor::from_vec(it, shape, device)
        });
        let longest = rows.iter().map(|row| row.ids.len()).max().unwrap_or(0);
        let (rows, places) = (rows.iter().map(|row| row.ids.clone()).collect(), Some(places));
        let packed = Packed { rows, bounds: [starts, ends], places, is_second: None, longest };
        Self { ids, targets: Some(targets), layout: Layout::Packed(packed) }
    }

    /// Makes pairs of packed rows: each row's tokens from its entry of `starts` on are of type 1.
    ///
    /// # Panics
    ///
    /// If the rows are not packed, or there is not one start for each.
    #[must_use]
    #[track_caller]
    pub fn with_second_texts(&self, starts: &[usize]) -> Self {
        let rows = &self.packed().rows;
        assert!(starts.len() == rows.len(), "{} starts for {} rows", starts.len(), rows.len());
        let of_row = |(row, &start): (&Vec<u32>, &usize)| {
            (0..row.len()).map(move |at| i32::from(at >= start))
        };
        let mut types = Vec::from_iter(rows.iter().zip(starts).flat_map(of_row));
        types.resize(self.count(), 0);
        let is_second = Some(Tensor::from_vec(types, [self.count()], self.device()));
        self.repacked(Packed { is_second, ..self.packed().clone() })
    }

    /// Names the longest row of all batches, so that they share plans in a model whose work follows it,
    /// as MPNet's does.
    ///
    /// # Panics
    ///
    /// If the rows are not packed.
    #[must_use]
    #[track_caller]
    pub fn with_longest_row(&self, tokens: usize) -> Self {
        self.repacked(Packed { longest: tokens.max(self.longest_row()), ..self.packed().clone() })
    }

    /// Rows of one length, from `ids` of `[rows, length]`. Every token is scored, against `targets`
    /// of the same shape if there are any.
    ///
    /// # Panics
    ///
    /// If a shape is another.
    #[track_caller]
    pub fn even(ids: &Tensor, targets: Option<&Tensor>) -> Self {
        let &[rows, length] = ids.shape() else {
            panic!("ids have the shape [rows, positions], not {:?}", ids.shape())
        };
        let fits = targets.is_none_or(|targets| targets.shape() == ids.shape());
        assert!(fits, "the ids are {ids:?}, but the targets {targets:?}");
        let layout = Layout::Even { rows, length };
        Self { ids: ids.clone(), targets: targets.cloned(), layout }
    }

    pub(crate) fn continuing(
        ids: &Tensor,
        positions: &Tensor,
        spans: Spans,
        places: Option<&Tensor>,
    ) -> Self {
        let (positions, places) = (positions.to(DType::I64), places.cloned());
        Self {
            ids: ids.to(DType::I64),
            targets: None,
            layout: Layout::Continuing { positions, spans, places },
        }
    }

    /// How many there are, with the filler.
    pub fn count(&self) -> usize {
        self.ids.numel()
    }

    /// Integers `[count]`.
    pub fn ids(&self) -> Tensor {
        self.ids.flatten(0, -1)
    }

    /// Integers `[count]`: each token's position in its row.
    pub fn positions(&self) -> Tensor {
        match &self.layout {
            &Layout::Even { rows, length } => {
                Tensor::arange(length, self.device()).expand([rows, length]).flatten(0, 1)
            }
            Layout::Packed(packed) => {
                Tensor::arange(self.count(), self.device()) - &packed.bounds[0]
            }
            Layout::Continuing { positions, .. } => positions.clone(),
        }
    }

    /// `[count, width]`: the vector of each token's position, from a table of `[positions, width]`.
    pub fn at_positions(&self, table: &Tensor) -> Tensor {
        let Layout::Even { rows, length } = self.layout else {
            return self.positions().embedding(table);
        };
        table.narrow(0, 0, length).expand([rows, length, table.size(1)]).flatten(0, 1)
    }

    /// Picks the scored tokens' entries from the `[count, ..]` of all tokens.
    pub fn scored(&self, all: &Tensor) -> Tensor {
        match self.places() {
            Some(places) => all.index_select(0, places),
            None => all.clone(),
        }
    }

    /// Integers `[scored]`: what the model should predict, or `IGNORED_LABEL`.
    ///
    /// # Panics
    ///
    /// If these are [`even`](Self::even) rows that were given none.
    #[track_caller]
    pub fn targets(&self) -> Tensor {
        self.targets.as_ref().expect("these tokens were given no targets").flatten(0, -1)
    }

    pub(crate) fn device(&self) -> &Device {
        self.ids.device()
    }

    pub(crate) fn scored_count(&self) -> usize {
        self.places().map_or(self.count(), Tensor::numel)
    }

    /// The scored tokens, unless all are.
    pub(crate) fn places(&self) -> Option<&Tensor> {
        match &self.layout {
            Layout::Even { .. } => None,
            Layout::Packed(Packed { places, .. }) | Layout::Continuing { places, .. } => {
                places.as_ref()
            }
        }
    }

    #[track_caller]
    fn packed(&self) -> &Packed {
        let Layout::Packed(packed) = &self.layout else { panic!("the rows are not packed") };
        packed
    }

    fn repacked(&self, packed: Packed) -> Self {
        Self { layout: Layout::Packed(packed), ..self.clone() }
    }

    /// The same packed rows, scored at every token.
    pub(crate) fn all_scored(&self) -> Self {
        self.repacked(Packed { places: None, ..self.packed().clone() })
    }

    /// The same packed rows, each scored once, at the position that `place` finds in its ids.
    pub(crate) fn scored_at(&self, place: impl Fn(&[u32]) -> usize) -> Self {
        let (mut places, mut start) = (Vec::new(), 0);
        for row in self.packed().rows.iter() {
            places.push((start + place(row)) as i64);
            start += row.len();
        }
        let scored = self.scored_count();
        fill_places(&mut places, Room { tokens: self.count(), scored });
        let places = Some(Tensor::from_vec(places, [scored], self.device()));
        self.repacked(Packed { places, ..self.packed().clone() })
    }

    /// `[scored, width]` in f32: the mean over each scored token's row, of the states of `all` tokens.
    pub(crate) fn row_means(&self, all: &Tensor) -> Tensor {
        let [starts, ends] = self.row_bounds().map(|bound| self.scored(&bound).unsqueeze(1));
        let places = Tensor::arange(self.count(), self.device());
        let is_in_row = (places.ge(&starts) & places.lt(&ends)).to(DType::F32);
        let sums = autocast(DType::F32, || is_in_row.matmul(&all.to(DType::F32)));
        sums / (ends - starts).maximum(1).to(DType::F32)
    }

    /// The `[count, width]` of `all` tokens, with zeros for the filler.
    pub(crate) fn without_filler(&self, all: &Tensor) -> Tensor {
        let Layout::Packed(Packed { bounds: [starts, ends], .. }) = &self.layout else {
            return all.clone();
        };
        starts.lt(ends).unsqueeze(1).select(all, 0.0)
    }

    /// Where the packed row of each token starts and ends.
    pub(crate) fn row_bounds(&self) -> [Tensor; 2] {
        self.packed().bounds.clone()
    }

    pub(crate) fn longest_row(&self) -> usize {
        self.packed().longest
    }

    /// For pairs, whether each token is of its row's second text.
    pub(crate) fn second_texts(&self) -> Option<Tensor> {
        self.packed().is_second.as_ref().map(|types| types.ne(0))
    }

    /// The ids of packed rows.
    pub(crate) fn packed_rows(&self) -> Option<&[Vec<u32>]> {
        match &self.layout {
            Layout::Even { .. } | Layout::Continuing { .. } => None,
            Layout::Packed(packed) => Some(&packed.rows),
        }
    }

    /// How many entries attention's batch has. Each is a run of the same number of tokens.
    pub(crate) fn entries(&self) -> usize {
        match &self.layout {
            Layout::Even { rows, .. } => *rows,
            Layout::Packed(_) | Layout::Continuing { .. } => 1,
        }
    }

    /// After how many tokens the positions repeat.
    pub(crate) fn period(&self) -> usize {
        if let Layout::Even { length, .. } = self.layout { length } else { self.count() }
    }

    pub(crate) fn spans(&self) -> Spans {
        let whole = |length| Span { positions: 0..length, text_length: length };
        match &self.layout {
            &Layout::Even { length, .. } => Spans::Listed(vec![whole(length)]),
            Layout::Packed(packed) => {
                Spans::Listed(packed.rows.iter().map(|row| whole(row.len())).collect())
            }
            Layout::Continuing { spans, .. } => spans.clone(),
        }
    }

    /// `options` with each query kept to its own row. The queries are all tokens, or the scored ones.
    pub(crate) fn within_rows(
        &self,
        options: AttentionOptions,
        only_scored: bool,
    ) -> AttentionOptions {
        match &self.layout {
            Layout::Even { .. } => options,
            Layout::Continuing { .. } => unreachable!("the cache has their ranges"),
            Layout::Packed(Packed { bounds: [starts, ends], .. }) if only_scored => {
                options.ranges(&self.scored(starts), &self.scored(ends))
            }
            Layout::Packed(Packed { bounds: [starts, ends], .. }) => options.ranges(starts, ends),
        }
    }
}

impl StepOutput for Tokens {
    fn tensors<'a>(&'a self, tensors: &mut Vec<&'a Tensor>) {
        tensors.push(&self.ids);
        tensors.extend(&self.targets);
        if let Layout::Packed(Packed { bounds, places, is_second, .. }) = &self.layout {
            tensors.extend(bounds.iter().chain(places).chain(is_second));
        }
    }
}

/// Unused places differ where they can, since the backward pass adds up equal ones in turn.
fn fill_places(places: &mut Vec<i64>, room: Room) {
    let unused = places.last().map_or(0, |last| last + 1)..;
    let unused = unused.map(|place| place.min(room.tokens as i64 - 1));
    places.extend(unused.take(room.scored - places.len()));
}
