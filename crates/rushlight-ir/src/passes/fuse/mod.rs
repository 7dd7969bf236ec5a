//! Kernel fusion: groups values into kernels. A value joins its reader (vertical fusion), and two
//! readers of the same elements join each other (horizontal fusion).
//!
//! ```text
//! a = x * x            one kernel, which loads x and stores y:
//! s = row_sum(a)   →   y = x / row_sum(x * x)
//! y = x / s
//! ```
//!
//! Every merge saves a trip through memory. Where merges exclude each other, a value first joins
//! its only reader, and then neighbours in the recording go before distant ones: that keeps a
//! backward pass's recomputations out of the forward kernel, which would have to store them.

mod domain;
mod order;

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use rustc_hash::{FxHashMap, FxHashSet};

pub(super) use self::domain::Domain;
use self::order::Order;
use super::flow::{Flow, Home, Map, Read, ValueId, Work};
use crate::backend::Limits;

/// Bounds the time to compile one kernel.
const MOST_MEMBERS: usize = 512;
const MOST_SCALARS: usize = 64;
/// Readers of one value that were recorded further apart than this stay apart, since joining them
/// would keep the results of one alive for long.
const READER_DISTANCE: usize = 512;

/// A group is named by one of its members.
pub(super) type GroupId = ValueId;

/// A partition of a flow into the units that run: kernels, and other values with their parts.
pub(super) struct Groups {
    pub group_of: Vec<GroupId>,
    /// In the flow's order, and empty for a value that names no group.
    pub members: Vec<Vec<ValueId>>,
    /// `None` for a group that is no kernel.
    pub domains: Vec<Option<Domain>>,
    pub readers: Vec<Vec<(ValueId, usize)>>,
}

pub(super) fn fuse(flow: &Flow, limits: &Limits) -> Groups {
    let mut groups = Groups::singletons(flow);
    let mut order = Order::new(flow.values.len());
    let pairs = candidates(flow, &groups);
    let mut queue: BinaryHeap<Reverse<usize>> = (0..pairs.len()).map(Reverse).collect();
    let mut is_queued = vec![true; pairs.len()];
    // A refused merge may become possible when either side grows.
    let mut refused: Vec<Vec<usize>> = vec![Vec::new(); flow.values.len()];
    while let Some(Reverse(pair)) = queue.pop() {
        is_queued[pair] = false;
        let [a, b] = pairs[pair].map(|value| groups.group_of[value]);
        if a == b {
            continue;
        }
        let domain = groups.joint_domain(flow, [a, b], limits);
        if domain.is_none() || !order.merge(flow, &groups, a, b) {
            refused[a].push(pair);
            refused[b].push(pair);
            continue;
        }
        groups.merge(a, b, domain);
        for pair in [a, b].into_iter().flat_map(|group| std::mem::take(&mut refused[group])) {
            if !std::mem::replace(&mut is_queued[pair], true) {
                queue.push(Reverse(pair));
            }
        }
    }
    groups
}

/// What a merge saves, best first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Gain {
    /// A value reaches a reader without going through memory.
    Passing { is_shared: bool },
    /// Two readers load this many elements once.
    SharedLoad(Reverse<usize>),
    /// As `Passing`, but the backward pass's work would move forward, and its result be kept.
    PassingBack,
    /// Only a launch. Done earlier, it could tie a mean's count to its sum, and so put the whole
    /// forward pass of a loss before its gradient.
    PassingOneElement,
}

/// The pairs of values that would gain from sharing a kernel, best first.
fn candidates(flow: &Flow, groups: &Groups) -> Vec<[ValueId; 2]> {
    let mut ranked = Vec::new();
    for (id, value) in flow.values.iter().enumerate() {
        let readers = &groups.readers[id];
        let mut latest_by_read: FxHashMap<&Read, ValueId> = FxHashMap::default();
        for &(reader, position) in readers {
            let read = &flow.values[reader].reads[position];
            if !flow.values[reader].can_fuse(position) {
                continue;
            }
            // A recomputation that joined its original would be stored from then on.
            let starts_over = flow.values[reader].source.recomputed && !value.source.recomputed;
            if starts_over && readers.iter().any(|&(other, _)| other != reader) {
                continue;
            }
            if value.runs_in_kernel() {
                let is_shared = readers.iter().any(|&(other, _)| other != reader);
                let goes_back = flow.values[reader].source.backward && !value.source.backward;
                let gain = match value.len {
                    1 if !value.reads.is_empty() => Gain::PassingOneElement,
                    _ if is_shared && goes_back => Gain::PassingBack,
                    _ => Gain::Passing { is_shared },
                };
                ranked.push((gain, reader - id, [id, reader]));
            }
            if value.len <= 1 || read.layout.distinct() < read.layout.len() {
                continue;
            }
            if let Some(earlier) = latest_by_read.insert(read, reader)
                && reader - earlier <= READER_DISTANCE
            {
                let gain = Gain::SharedLoad(Reverse(read.layout.len()));
                ranked.push((gain, reader - earlier, [earlier, reader]));
            }
        }
    }
    ranked.sort_unstable();
    ranked.dedup();
    ranked.into_iter().map(|(_, _, pair)| pair).collect()
}

impl Groups {
    fn singletons(flow: &Flow) -> Groups {
        let count = flow.values.len();
        let mut groups = Groups {
            group_of: (0..count).collect(),
            members: (0..count).map(|id| vec![id]).collect(),
            domains: flow.values.iter().map(Domain::of).collect(),
            readers: flow.readers(),
        };
        for (id, value) in flow.values.iter().enumerate() {
            (1..=value.parts()).for_each(|part| groups.merge(id, id + part, None));
        }
        groups
    }

    /// Moves the members of `from` to `into`.
    fn merge(&mut self, into: GroupId, from: GroupId, domain: Option<Domain>) {
        let moved = std::mem::take(&mut self.members[from]);
        moved.iter().for_each(|&member| self.group_of[member] = into);
        self.members[into].extend(moved);
        self.members[into].sort();
        self.domains[into] = domain;
    }

    /// Whether a value is written to memory.
    pub fn is_stored(&self, flow: &Flow, id: ValueId) -> bool {
        !flow.values[id].runs_in_kernel() || self.leaves(flow, id, &[self.group_of[id]])
    }

    fn leaves(&self, flow: &Flow, id: ValueId, groups: &[GroupId]) -> bool {
        let is_outside = |&(reader, _): &(ValueId, usize)| !groups.contains(&self.group_of[reader]);
        flow.values[id].home != Home::Free || self.readers[id].iter().any(is_outside)
    }

    pub fn domain_of(&self, id: ValueId) -> Option<Domain> {
        self.domains[self.group_of[id]]
    }

    /// The domain of one kernel that does the work of both groups, if there can be one.
    fn joint_domain(&self, flow: &Flow, both: [GroupId; 2], limits: &Limits) -> Option<Domain> {
        let domain = self.domains[both[0]]?.join(self.domains[both[1]]?, limits)?;
        if both.iter().map(|&group| self.members[group].len()).sum::<usize>() > MOST_MEMBERS {
            return None;
        }
        let (mut loads, mut scalars, mut stores) = (FxHashSet::default(), FxHashSet::default(), 0);
        for &id in both.iter().flat_map(|&group| &self.members[group]) {
            let value = &flow.values[id];
            for (position, read) in value.reads.iter().enumerate() {
                let source = &flow.values[read.value];
                if both.contains(&self.group_of[read.value]) {
                    if !value.can_fuse(position) || !domain.passes_on(flow, read) {
                        return None;
                    }
                } else if let Work::Scalar(slot) = source.work {
                    scalars.insert(slot);
                } else {
                    domain.access(&read.layout)?;
                    loads.insert(read);
                }
            }
            if let Work::Map(Map::Index(layout)) = &value.work {
                domain.access(layout)?;
            }
            match &value.home {
                Home::Within(layout) if domain.access(layout).is_none() => return None,
                // Only a store for each element can overwrite what the kernel loads.
                Home::Variable(_) if value.span() != domain.len => return None,
                _ => {}
            }
            stores += usize::from(self.leaves(flow, id, &both));
        }
        let fits = loads.len() + stores <= limits.kernel_operands && scalars.len() <= MOST_SCALARS;
        fits.then_some(domain)
    }
}
