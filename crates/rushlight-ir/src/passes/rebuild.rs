//! Rematerialization: has the backward pass compute a forward map again, where that is cheaper than
//! keeping it.
//!
//! ```text
//! a = tanh(x)            a = tanh(x)          a is no longer kept
//! ...                →   ...
//! dx = f(dy, x, a)       b = tanh(x)
//!                        dx = f(dy, x, b)
//! ```
//!
//! A map is rebuilt only from values that a backward kernel close by loads anyway, as `f` does `x`.
//! For a reader in a kernel that saves both memory and time. A matmul needs the map written out
//! again, so for one it is rebuilt only when memory is tight.

use rustc_hash::FxHashMap;

use super::flow::{Flow, Home, Map, Read, Value, ValueId, Work};
use super::fp8;
use super::repeat::{Trees, is_repeatable, with_trees_repeated};

/// The most operations that are repeated for one value.
const LARGEST_TREE: usize = 32;
/// A value that is this many times shorter than another costs nothing beside it.
const NEGLIGIBLE: usize = 16;
/// Readers that were recorded further apart are unlikely to share a kernel.
const DISTANCE: usize = 256;
/// Memory is tight when what lives through the whole step takes more than one part in so many.
const SHARE_OF_MEMORY: usize = 5;

pub(super) fn rebuild_in_backward(mut flow: Flow, memory_bytes: Option<usize>) -> Flow {
    let mut late_reads = flow.readers();
    for (reads, value) in late_reads.iter_mut().zip(&flow.values) {
        reads.retain(|&(reader, _)| flow.values[reader].source.backward && !value.source.backward);
    }
    let mut study = Study { flow: &flow, late_reads, is_rebuilt: vec![false; flow.values.len()] };
    study.choose(false);
    let is_tight = memory_bytes.is_some_and(|all| study.kept_bytes() > all / SHARE_OF_MEMORY);
    if is_tight {
        study.choose(true);
    }
    let trees: Trees = (0..flow.values.len())
        .filter(|&id| study.is_rebuilt[id])
        .filter_map(|id| Some((id, study.tree(id)?)))
        .collect();
    if !trees.is_empty() {
        let is_backward = |reader: ValueId, _| flow.values[reader].source.backward;
        flow = with_trees_repeated(&flow, &trees, is_backward, |reader, _| reader.source);
    }
    if is_tight {
        flow = with_kept_parts_copied(&flow);
    }
    flow
}

struct Study<'a> {
    flow: &'a Flow,
    /// For each forward value, its reads in the backward pass.
    late_reads: Vec<Vec<(ValueId, usize)>>,
    is_rebuilt: Vec<bool>,
}

impl Study<'_> {
    fn choose(&mut self, also_for_libraries: bool) {
        for (id, value) in self.flow.values.iter().enumerate() {
            let reads = &self.late_reads[id];
            let suits = |&(reader, position): &(ValueId, usize)| {
                let own = &self.flow.values[reader];
                // A matmul that waits for the map keeps its other factor alive.
                let may_wait =
                    own.reads.iter().all(|read| read.layout.len() < value.len * NEGLIGIBLE);
                // An 8-bit copy is half as large to keep, and would have to be rounded again.
                let is_narrow = matches!(own.work, Work::Matmul(it)
                    if it.fp8.is_some() && fp8::pays([it.batch, it.m, it.n, it.k]));
                ((also_for_libraries && may_wait && !is_narrow) || own.can_fuse(position))
                    && !own.source.recomputed
                    && reader - reads[0].0 <= DISTANCE
            };
            if value.home == Home::Free && !reads.is_empty() && reads.iter().all(suits) {
                self.is_rebuilt[id] = self.tree(id).is_some();
            }
        }
    }

    fn is_kept(&self, id: ValueId) -> bool {
        self.flow.values[id].is_leaf() || (!self.late_reads[id].is_empty() && !self.is_rebuilt[id])
    }

    fn kept_bytes(&self) -> usize {
        let kept = (0..self.flow.values.len()).filter(|&id| self.is_kept(id));
        let sizes = kept.map(|id| self.flow.values[id].len * self.flow.values[id].dtype.size());
        sizes.fold(0, usize::saturating_add)
    }

    /// The maps to repeat for `root`, in order, if they start from nothing that costs a load.
    fn tree(&self, root: ValueId) -> Option<Vec<ValueId>> {
        let (values, wanted_at) = (&self.flow.values, self.late_reads[root][0].0);
        let is_loaded_close_by = |id: ValueId| {
            self.late_reads[id].iter().any(|&(reader, position)| {
                values[reader].can_fuse(position) && reader.abs_diff(wanted_at) <= DISTANCE
            })
        };
        let (mut tree, mut stack, mut has_base) = (Vec::new(), vec![root], false);
        while let Some(id) = stack.pop() {
            let value = &values[id];
            if tree.contains(&id) || (id != root && value.len * NEGLIGIBLE <= values[root].len) {
                continue;
            }
            if id != root && self.is_kept(id) {
                has_base = true;
                if !is_loaded_close_by(id) {
                    return None;
                }
                continue;
            }
            if !is_repeatable(value) || value.source.backward || tree.len() >= LARGEST_TREE {
                return None;
            }
            tree.push(id);
            stack.extend(value.reads.iter().map(|read| read.value));
        }
        tree.sort_unstable();
        has_base.then_some(tree)
    }
}

/// Where the backward pass needs only a small part of a product, such as v beside a q and k that
/// were rotated since, keeps a copy of that part and lets the rest go.
fn with_kept_parts_copied(old: &Flow) -> Flow {
    let readers = old.readers();
    let mut new = Flow::default();
    let mut renamed: Vec<ValueId> = Vec::with_capacity(old.values.len());
    let mut copies: FxHashMap<ValueId, Read> = FxHashMap::default();
    for (id, value) in old.values.iter().enumerate() {
        let mut value = value.clone();
        for read in &mut value.reads {
            match copies.get(&read.value) {
                Some(copy) if value.source.backward => *read = copy.clone(),
                _ => read.value = renamed[read.value],
            }
        }
        let mut late = (readers[id].iter())
            .filter(|&&(reader, _)| old.values[reader].source.backward)
            .map(|&(reader, position)| &old.values[reader].reads[position].layout);
        let is_forward_product = matches!(value.work, Work::Matmul(_)) && !value.source.backward;
        // A gather addresses its table by the layout's axes, which a flat copy lacks.
        let needs_its_layout = |&(reader, position): &(ValueId, usize)| {
            let reader = &old.values[reader];
            reader.source.backward && reader.runs_in_kernel() && !reader.can_fuse(position)
        };
        let part = late.next().filter(|&part| {
            is_forward_product
                && !readers[id].iter().any(needs_its_layout)
                && value.home == Home::Free
                && 2 * part.len() <= value.len
                && late.all(|other| other == part)
        });
        let (dtype, source) = (value.dtype, value.source);
        renamed.push(new.push(value));
        if let Some(part) = part {
            let (work, len) = (Work::Map(Map::Cast), part.len());
            let reads = [Read { value: renamed[id], layout: part.clone() }].into_iter().collect();
            let copy = new.push(Value { work, reads, len, dtype, home: Home::Free, source });
            copies.insert(id, Read::whole(copy, len));
        }
    }
    new
}
