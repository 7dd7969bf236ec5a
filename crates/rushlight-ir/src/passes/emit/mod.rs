//! Code generation: writes each group as a step of the plan. Within a kernel, equal instructions
//! are computed once, which is common subexpression elimination by value numbering.
//!
//! ```text
//! a = exp(x)       v0 = load x
//! b = exp(x)   →   v1 = exp v0
//! y = a + b        v2 = add v1 v1
//!                  store y = v2
//! ```

mod kernel;
mod library;

use super::flow::{Flow, Home, ValueId, Work};
use super::fuse::{GroupId, Groups};
use super::storage::Storage;
use crate::graph::NodeId;
use crate::plan::{Action, Place, Region, Step};

/// A step with its *origins*: the nodes of the recorded graph that it computes.
pub(super) type Entry = (Step, Vec<NodeId>);

/// The steps, and how many at their end copy a new value to its variable.
pub(super) fn steps(
    flow: &Flow,
    groups: &Groups,
    order: &[GroupId],
    storage: &Storage,
) -> (Vec<Entry>, usize) {
    let origin = |&id: &ValueId| flow.values[id].source.node as NodeId;
    let mut entries = Vec::new();
    for &group in order {
        let members = &groups.members[group];
        let id = members[0];
        let action = match flow.values[id].work {
            Work::Input(_) | Work::Scalar(_) | Work::Concat | Work::Part => continue,
            Work::Map(_) | Work::RowReduce { .. } | Work::ColumnSum { .. } => {
                kernel::action(flow, groups, group, storage)
            }
            Work::Matmul(product) => library::matmul(flow, id, product, storage),
            Work::Library(ref op) => {
                if let Some(copy) = library::start(flow, id, op, storage) {
                    entries.push((Step::new(copy, flow.values[id].source), vec![origin(&id)]));
                }
                library::call(flow, id, op, storage)
            }
        };
        let step = Step::new(action, flow.values[members[members.len() - 1]].source);
        entries.push((step, members.iter().map(origin).collect()));
    }
    let computing = entries.len();
    for (id, value) in flow.values.iter().enumerate() {
        if let Home::CopiedToVariable(input) = value.home {
            let (from, to) =
                (storage.locate_whole(id).0, Place { region: Region::Input(input), offset: 0 });
            let bytes = value.len * value.dtype.size();
            let copy = Step::new(Action::Copy { from, to, bytes }, value.source);
            entries.push((copy, vec![origin(&id)]));
        }
    }
    let state_copies = entries.len() - computing;
    (entries, state_copies)
}
