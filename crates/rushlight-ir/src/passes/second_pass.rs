//! Rematerialization between two kernels: spares one that sums columns from storing a map for the
//! one kernel that follows it.
//!
//! A batch norm's gradient goes over its data twice, first to sum and then to apply the sums. Where
//! the second kernel can compute what both need from no more bytes than it would load, it does.
//! Here it loads `g` in place of `d`, which is no longer stored:
//!
//! ```text
//! kernel 1: d = f(g, x)             kernel 1: s = column_sum(f(g, x))
//!           s = column_sum(d)   →
//! kernel 2: dx = h(d, x, s)         kernel 2: dx = h(f(g, x), x, s)
//! ```

use rustc_hash::FxHashSet;

use super::flow::{Flow, Home, Read, ValueId};
use super::fuse::{GroupId, Groups};
use super::repeat::{Trees, is_repeatable, with_trees_repeated};

/// The most operations that are repeated for one value.
const LARGEST_TREE: usize = 48;

/// The flow with such maps repeated for their later readers, if it has any. It must be fused anew.
pub(super) fn repeat_maps(old: &Flow, groups: &Groups) -> Option<Flow> {
    let trees: Trees =
        (0..old.values.len()).filter_map(|id| Some((id, tree(old, groups, id)?))).collect();
    let is_later =
        |reader: ValueId, root: ValueId| groups.group_of[reader] != groups.group_of[root];
    if trees.is_empty() {
        return None;
    }
    Some(with_trees_repeated(old, &trees, is_later, |_, member| member.source))
}

/// The members of its kernel that `root` is computed from, in order, if they are worth repeating.
fn tree(flow: &Flow, groups: &Groups, root: ValueId) -> Option<Vec<ValueId>> {
    let sums_columns = groups.domain_of(root)?.rows_per_block.is_some();
    if !sums_columns {
        return None;
    }
    let (own, later) = (groups.group_of[root], only_later_reader(flow, groups, root)?);
    let loaded: FxHashSet<&Read> =
        groups.members[later].iter().flat_map(|&member| &flow.values[member].reads).collect();
    let (mut tree, mut further_loads) = (vec![root], FxHashSet::default());
    let mut next = 0;
    while let Some(&id) = tree.get(next) {
        if !is_repeatable(&flow.values[id]) || tree.len() > LARGEST_TREE {
            return None;
        }
        for read in &flow.values[id].reads {
            if groups.group_of[read.value] == own && !tree.contains(&read.value) {
                tree.push(read.value);
            } else if groups.group_of[read.value] != own && !loaded.contains(read) {
                further_loads.insert(read);
            }
        }
        next += 1;
    }
    // What is the same in every row stays in a cache.
    let streamed = further_loads.into_iter().filter(|it| it.layout.distinct() == it.layout.len());
    let element_bytes: usize = streamed.map(|read| flow.values[read.value].dtype.size()).sum();
    tree.sort_unstable();
    (element_bytes <= flow.values[root].dtype.size()).then_some(tree)
}

/// The kernel for which alone `id` is stored, if that reads it element for element.
fn only_later_reader(flow: &Flow, groups: &Groups, id: ValueId) -> Option<GroupId> {
    let outside =
        || groups.readers[id].iter().filter(|it| groups.group_of[it.0] != groups.group_of[id]);
    let later = groups.group_of[outside().next()?.0];
    let suits = |&(reader, position): &(ValueId, usize)| {
        let value = &flow.values[reader];
        groups.group_of[reader] == later
            && value.can_fuse(position)
            && flow.is_whole(&value.reads[position])
    };
    (flow.values[id].home == Home::Free && outside().all(suits)).then_some(later)
}
