//! Scheduling: orders the groups, and decides which variables can be overwritten in place.
//!
//! Every read sees a variable's value from before the step, so its write waits for those reads:
//!
//! ```text
//! w ← f(w)   →   y = g(w)
//! y = g(w)       w ← f(w)      in place
//! ```
//!
//! A write that cannot wait, as in a swap of two variables, goes to a temporary. A *state copy* at
//! the end of the plan then takes it to its variable.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;

use super::flow::{Flow, Home, ValueId, Work};
use super::fuse::{GroupId, Groups};

/// A result of this many elements, or of a collective, does not get ahead of work that was recorded earlier.
const LARGE: usize = 1 << 22;

/// The groups in the order of recording, except that a write waits for the readers of the old
/// value. A write that cannot wait becomes [`Home::CopiedToVariable`].
pub(super) fn schedule(flow: &mut Flow, groups: &Groups) -> Vec<GroupId> {
    let count = flow.values.len();
    // For each group, the writes that must wait for it.
    let mut holds_up: Vec<Vec<ValueId>> = vec![Vec::new(); count];
    // For each write, how many reads of the old value have yet to run.
    let mut readers_left = vec![0usize; count];
    for (write, reader) in hazards(flow, groups) {
        holds_up[reader].push(write);
        readers_left[write] += 1;
    }
    // For each group, how many of its reads are of values that are not yet computed.
    let mut sources_left = vec![0usize; count];
    for (id, value) in flow.values.iter().enumerate() {
        let group = groups.group_of[id];
        let sources = value.reads.iter().filter(|read| groups.group_of[read.value] != group);
        sources_left[group] += sources.count();
    }

    let due = due_dates(groups, sources_left.clone());
    // A group is ranked by its last member.
    let rank = |group: GroupId| groups.members[group].last().copied();
    let mut ready: BTreeSet<ValueId> =
        (0..count).filter(|&group| sources_left[group] == 0).filter_map(rank).collect();
    // The groups that wait only because they overwrite what another has yet to read.
    let mut held: BTreeSet<ValueId> = BTreeSet::new();
    let mut order = Vec::new();
    loop {
        let is_forced = ready.is_empty();
        let Some(mut last) = ready.first().copied().or_else(|| held.pop_first()) else {
            return order;
        };
        let value = &flow.values[last];
        if (value.len >= LARGE || value.is_collective()) && !value.is_leaf() && !is_forced {
            let most_due = ready.iter().min_by_key(|&&it| due[groups.group_of[it]]);
            last = *most_due.expect("one is ready");
        }
        ready.remove(&last);
        let group = groups.group_of[last];
        let members = &groups.members[group];
        let mut waiting = members.iter().filter(|&&member| readers_left[member] > 0).peekable();
        if waiting.peek().is_some() && !is_forced {
            held.insert(last);
            continue;
        }
        waiting.for_each(|&write| copy_later(flow, write));
        order.push(group);
        for &write in &holds_up[group] {
            readers_left[write] -= 1;
            if let Some(last) = rank(groups.group_of[write])
                && held.remove(&last)
            {
                ready.insert(last);
            }
        }
        for &(reader, _) in members.iter().flat_map(|&member| &groups.readers[member]) {
            let reader = groups.group_of[reader];
            if reader != group {
                sources_left[reader] -= 1;
                if sources_left[reader] == 0 {
                    ready.extend(rank(reader));
                }
            }
        }
    }
}

/// For each group its last member, or that of an earlier group that needs it. While such a group
/// waits, all later work that needs nothing would run, such as decoding every weight.
fn due_dates(groups: &Groups, mut sources_left: Vec<usize>) -> Vec<ValueId> {
    let readers = |group: GroupId| {
        let reads = groups.members[group].iter().flat_map(|&member| &groups.readers[member]);
        reads.map(|&(reader, _)| groups.group_of[reader]).filter(move |&reader| reader != group)
    };
    let mut order = Vec::from_iter((0..sources_left.len()).filter(|&it| sources_left[it] == 0));
    let mut next = 0;
    while let Some(&group) = order.get(next) {
        for reader in readers(group) {
            sources_left[reader] -= 1;
            if sources_left[reader] == 0 {
                order.push(reader);
            }
        }
        next += 1;
    }
    let mut due = Vec::from_iter(groups.members.iter().map(|it| it.last().copied().unwrap_or(0)));
    for &group in order.iter().rev() {
        due[group] = readers(group).map(|reader| due[reader]).fold(due[group], usize::min);
    }
    due
}

/// Each write in place, with each other group that reads the value that it replaces.
fn hazards(flow: &mut Flow, groups: &Groups) -> Vec<(ValueId, GroupId)> {
    let mut old_values = FxHashMap::default();
    for (id, value) in flow.values.iter().enumerate() {
        if let Work::Input(input) = value.work {
            old_values.insert(input, id);
        }
    }
    let mut hazards = Vec::new();
    for write in 0..flow.values.len() {
        let Home::Variable(input) = flow.values[write].home else { continue };
        let Some(&old) = old_values.get(&input) else { continue };
        let (own, others): (Vec<_>, Vec<_>) = (groups.readers[old].iter().copied())
            .partition(|&(reader, _)| groups.group_of[reader] == groups.group_of[write]);
        let is_one_step = match &flow.values[write].work {
            Work::Concat => false,
            Work::Library(op) => !op.updates_in_place() || flow.values[write].reads[0].value == old,
            _ => true,
        };
        if is_one_step && own.iter().all(|&read| reads_where_it_writes(flow, groups, write, read)) {
            hazards.extend(others.iter().map(|&(reader, _)| (write, groups.group_of[reader])));
        } else {
            copy_later(flow, write);
        }
    }
    hazards
}

/// Whether the step that computes `write` needs each old element only for that same element.
fn reads_where_it_writes(
    flow: &Flow,
    groups: &Groups,
    write: ValueId,
    (reader, position): (ValueId, usize),
) -> bool {
    let (written, reader) = (&flow.values[write], &flow.values[reader]);
    match &written.work {
        Work::Library(op) => op.updates_in_place() && position == 0,
        Work::Matmul(product) => product.has_addend && position == reader.reads.len() - 1,
        Work::Map(_) => {
            reader.can_fuse(position)
                && flow.is_whole(&reader.reads[position])
                && groups.domain_of(write).is_some_and(|domain| domain.len == written.len)
        }
        _ => false,
    }
}

fn copy_later(flow: &mut Flow, write: ValueId) {
    if let Home::Variable(input) = flow.values[write].home {
        flow.values[write].home = Home::CopiedToVariable(input);
    }
}
