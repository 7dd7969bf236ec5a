//! The flat list of tokens that a model is given, in training, scoring, encoding and decoding alike.

use std::ops::Range;
use std::sync::Arc;

use rushlight::{AttentionOptions, Device, IGNORED_LABEL, Result, Stream, Tensor};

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

    /// For a classifier, which answers at a row's first token.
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
    /// Rows of one length, which start at the position `first` and are scored throughout. They need
    /// no ranges of keys, so vendors' attention takes them too.
    Even {
        rows: usize,
        length: usize,
        first: usize,
    },
    Packed(Packed),
}

#[derive(Clone)]
struct Packed {
    rows: Arc<[Vec<u32>]>,
    /// For each token, where its row starts and ends. Filler has an empty row, so it attends to nothing.
    bounds: [Tensor; 2],
    /// The scored tokens, in rising order.
    places: Tensor,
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
        // Unused places differ where they can, since the backward pass adds up equal ones in turn.
        let unused = places.last().map_or(0, |last| last + 1)..;
        let unused = unused.map(|place| place.min(room.tokens as i64 - 1));
        places.extend(unused.take(room.scored - needed.scored));
        targets.resize(room.scored, IGNORED_LABEL);

        let [ids, starts, ends, places, targets] = [ids, starts, ends, places, targets].map(|it| {
            let shape = [it.len()];
            Tensor::from_vec(it, shape, device)
        });
        let rows = rows.iter().map(|row| row.ids.clone()).collect();
        let layout = Layout::Packed(Packed { rows, bounds: [starts, ends], places });
        Self { ids, targets: Some(targets), layout }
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
        let layout = Layout::Even { rows, length, first: 0 };
        Self { ids: ids.clone(), targets: targets.cloned(), layout }
    }

    /// One row that continues after `first` tokens.
    pub(crate) fn continuing(ids: &Tensor, first: usize) -> Self {
        let layout = Layout::Even { rows: 1, length: ids.numel(), first };
        Self { ids: ids.clone(), targets: None, layout }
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
            &Layout::Even { rows, length, first } => {
                let positions = Tensor::arange(length, self.device()) + first;
                positions.expand([rows, length]).flatten(0, 1)
            }
            Layout::Packed(packed) => {
                Tensor::arange(self.count(), self.device()) - &packed.bounds[0]
            }
        }
    }

    /// `[count, width]`: the vector of each token's position, from a table of `[positions, width]`.
    pub fn at_positions(&self, table: &Tensor) -> Tensor {
        let Layout::Even { rows, length, first } = self.layout else {
            return self.positions().embedding(table);
        };
        table.narrow(0, first, length).expand([rows, length, table.size(1)]).flatten(0, 1)
    }

    /// Picks the scored tokens' entries from the `[count, ..]` of all tokens.
    pub fn scored(&self, all: &Tensor) -> Tensor {
        match &self.layout {
            Layout::Even { .. } => all.clone(),
            Layout::Packed(packed) => all.index_select(0, &packed.places),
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

    /// Copies the tokens to their device on `stream`, ahead of the step that reads them.
    pub fn upload(&self, stream: &Stream) -> Result<()> {
        let mut tensors = vec![&self.ids];
        tensors.extend(&self.targets);
        if let Layout::Packed(Packed { bounds: [starts, ends], places, .. }) = &self.layout {
            tensors.extend([starts, ends, places]);
        }
        tensors.into_iter().try_for_each(|tensor| stream.upload(tensor))
    }

    pub(crate) fn device(&self) -> &Device {
        self.ids.device()
    }

    pub(crate) fn scored_count(&self) -> usize {
        match &self.layout {
            Layout::Even { .. } => self.count(),
            Layout::Packed(packed) => packed.places.numel(),
        }
    }

    /// The ids of packed rows.
    pub(crate) fn packed_rows(&self) -> Option<&[Vec<u32>]> {
        match &self.layout {
            Layout::Even { .. } => None,
            Layout::Packed(packed) => Some(&packed.rows),
        }
    }

    /// How many entries attention's batch has. Each is a run of the same number of tokens.
    pub(crate) fn entries(&self) -> usize {
        match self.layout {
            Layout::Even { rows, .. } => rows,
            Layout::Packed(_) => 1,
        }
    }

    /// The positions of each row in one of the [`entries`](Self::entries).
    pub(crate) fn spans(&self) -> Vec<Range<usize>> {
        match &self.layout {
            &Layout::Even { length, first, .. } => std::iter::once(first..first + length).collect(),
            Layout::Packed(packed) => packed.rows.iter().map(|row| 0..row.len()).collect(),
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
            Layout::Packed(Packed { bounds: [starts, ends], .. }) if only_scored => {
                options.ranges(&self.scored(starts), &self.scored(ends))
            }
            Layout::Packed(Packed { bounds: [starts, ends], .. }) => options.ranges(starts, ends),
        }
    }
}
