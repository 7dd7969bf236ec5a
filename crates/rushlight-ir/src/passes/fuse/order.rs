//! Keeps the groups free of cycles as they merge.

use rustc_hash::FxHashSet;

use super::{GroupId, Groups};
use crate::passes::flow::Flow;

/// A topological order of the groups. A path between two groups stays between their positions,
/// which keeps the search for one short.
pub(super) struct Order {
    positions: Vec<usize>,
}

impl Order {
    pub fn new(groups: usize) -> Order {
        Order { positions: (0..groups).collect() }
    }

    /// Finds `a` a position at which it can take in `b`, unless another group must run between them.
    pub fn merge(&mut self, flow: &Flow, groups: &Groups, a: GroupId, b: GroupId) -> bool {
        let (early, late) = if self.positions[a] < self.positions[b] { (a, b) } else { (b, a) };
        let readers = |group: GroupId| {
            let reads = groups.members[group].iter().flat_map(|&member| &groups.readers[member]);
            reads.map(|&(reader, _)| groups.group_of[reader])
        };
        let Some(after) = self.between(early, late, readers) else { return false };
        if after.is_empty() {
            self.positions[a] = self.positions[late];
            return true;
        }
        let sources = |group: GroupId| {
            let reads = groups.members[group].iter().flat_map(|&member| &flow.values[member].reads);
            reads.map(|read| groups.group_of[read.value])
        };
        let before = self.between(late, early, sources).expect("no path joins the two");
        let moved: Vec<GroupId> = before.into_iter().chain([a, b]).chain(after).collect();
        let mut positions: Vec<usize> = moved.iter().map(|&group| self.positions[group]).collect();
        positions.sort_unstable();
        for (group, position) in moved.into_iter().zip(positions) {
            self.positions[group] = position;
        }
        true
    }

    /// The groups that `from` reaches on the way to the position of `to`, in order, or `None` if
    /// one of them leads to `to`.
    fn between<I: Iterator<Item = GroupId>>(
        &self,
        from: GroupId,
        to: GroupId,
        neighbours: impl Fn(GroupId) -> I,
    ) -> Option<Vec<GroupId>> {
        let (start, end) = (self.positions[from], self.positions[to]);
        let inside = start.min(end) + 1..start.max(end);
        let mut seen = FxHashSet::default();
        let mut stack = vec![from];
        while let Some(group) = stack.pop() {
            for next in neighbours(group) {
                if next == to && group != from {
                    return None;
                }
                if inside.contains(&self.positions[next]) && seen.insert(next) {
                    stack.push(next);
                }
            }
        }
        let mut reached: Vec<GroupId> = seen.into_iter().collect();
        reached.sort_unstable_by_key(|&group| self.positions[group]);
        Some(reached)
    }
}
