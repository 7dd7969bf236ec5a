//! Producer inlining: rewrites maps so that they can be computed inside the kernels that read them.
//!
//! Each reader of a cheap map gets a copy of its own. Here both load a bf16 `x`, and no f32 is
//! stored:
//!
//! ```text
//! w = cast(x, f32)
//! a = f(w)           →   a = f(cast(x, f32))
//! b = g(w)               b = g(cast(x, f32))
//! ```
//!
//! A map with one reader is computed in the order in which that reads it:
//!
//! ```text
//! a = exp(x)                 →   a = exp(x read transposed)
//! b = f(a read transposed)       b = f(a)
//! ```

use smallvec::SmallVec;

use super::flow::{Flow, Map, Read, Value, ValueId, Work};
use crate::layout::Layout;
use crate::ops::{BinaryOp, UnaryOp};

/// The most operations that are computed again rather than stored.
const LARGEST_TREE: usize = 24;

/// A map that is cheaper to compute again than to load: a constant, a dropout mask, a widening cast.
#[derive(Clone, Default)]
struct Cheap {
    operations: usize,
    /// What the tree loads, in bytes of each value.
    loads: SmallVec<[(ValueId, usize); 2]>,
    /// Whether it is too slow to repeat for every element of a broadcast.
    is_slow: bool,
}

/// Gives each reader of a cheap map a copy of its own, in the reader's order of elements.
pub(super) fn recompute_cheap_maps(old: &Flow) -> Flow {
    let uses = old.uses();
    let mut new = Inliner { flow: Flow::default(), cheap: Vec::new() };
    let mut renamed: Vec<ValueId> = Vec::with_capacity(old.values.len());
    for value in &old.values {
        let mut value = value.clone();
        for position in 0..value.reads.len() {
            let is_private =
                uses[value.reads[position].value] == 1 && old.is_whole(&value.reads[position]);
            let can_fuse = value.can_fuse(position);
            let read = &mut value.reads[position];
            read.value = renamed[read.value];
            if can_fuse && !is_private {
                new.inline(read);
            }
        }
        renamed.push(new.push(value));
    }
    new.flow
}

struct Inliner {
    flow: Flow,
    cheap: Vec<Option<Cheap>>,
}

impl Inliner {
    fn push(&mut self, value: Value) -> ValueId {
        self.cheap.push(self.cost(&value));
        self.flow.push(value)
    }

    /// Recurses no deeper than [`LARGEST_TREE`].
    fn inline(&mut self, read: &mut Read) {
        if self.tree(read).is_none() {
            return;
        }
        let Some(mut copy) = self.flow.values[read.value].viewed(&read.layout) else { return };
        copy.reads.iter_mut().for_each(|read| self.inline(read));
        *read = Read::whole(self.push(copy), read.layout.len());
    }

    fn tree(&self, read: &Read) -> Option<&Cheap> {
        self.cheap[read.value].as_ref().filter(|tree| !(tree.is_slow && repeats(&read.layout)))
    }

    fn cost(&self, value: &Value) -> Option<Cheap> {
        let is_slow = match value.work {
            Work::Map(Map::CheckIndex(_) | Map::Gather { .. }) => return None,
            Work::Map(Map::Unary(op)) => !matches!(op, UnaryOp::Neg | UnaryOp::Abs | UnaryOp::Not),
            Work::Map(Map::Binary(op)) => op == BinaryOp::Pow,
            Work::Map(ref map) => matches!(map, Map::Random),
            _ => return None,
        };
        let mut cost = Cheap { operations: 1, is_slow, ..Cheap::default() };
        for read in &value.reads {
            let source = &self.flow.values[read.value];
            if let Some(tree) = self.tree(read) {
                cost.operations += tree.operations;
                cost.is_slow |= tree.is_slow;
                cost.loads.extend_from_slice(&tree.loads);
            } else if !matches!(source.work, Work::Scalar(_)) {
                cost.loads.push((read.value, read.layout.distinct() * source.dtype.size()));
            }
        }
        cost.loads.sort_unstable();
        cost.loads.dedup();
        let loaded: usize = cost.loads.iter().map(|&(_, bytes)| bytes).sum();
        (cost.operations <= LARGEST_TREE && loaded < value.len * value.dtype.size()).then_some(cost)
    }
}

/// Has a map with one reader compute its elements in that reader's order, so that the two can fuse.
pub(super) fn push_views_into_maps(flow: &mut Flow) {
    let uses = flow.uses();
    for reader in (0..flow.values.len()).rev() {
        for position in 0..flow.values[reader].reads.len() {
            let read = &flow.values[reader].reads[position];
            let map = &flow.values[read.value];
            let is_pushed = flow.values[reader].can_fuse(position)
                && uses[read.value] == 1
                && !flow.is_whole(read)
                && !repeats(&read.layout);
            if is_pushed && let Some(viewed) = map.viewed(&read.layout) {
                let id = read.value;
                flow.values[reader].reads[position] = Read::whole(id, viewed.len);
                flow.values[id] = viewed;
            }
        }
    }
}

fn repeats(layout: &Layout) -> bool {
    layout.distinct() < layout.len()
}
