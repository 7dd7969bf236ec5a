//! Writes each group as a step of the plan.

mod kernel;
mod library;

use super::flow::{Flow, Home, Work};
use super::fuse::{GroupId, Groups};
use super::storage::Storage;
use crate::graph::NodeId;
use crate::plan::{Action, Place, Region, Step};

/// The steps, their origins, and how many at their end copy a new value to its variable.
pub(super) fn steps(
    flow: &Flow,
    groups: &Groups,
    order: &[GroupId],
    storage: &Storage,
) -> (Vec<Step>, Vec<Vec<NodeId>>, usize) {
    let (mut steps, mut origins) = (Vec::new(), Vec::new());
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
                    steps.push(Step::new(copy, flow.values[id].source));
                    origins.push(vec![flow.values[id].source.node as NodeId]);
                }
                library::call(flow, id, op, storage)
            }
        };
        steps.push(Step::new(action, flow.values[members[members.len() - 1]].source));
        origins.push(members.iter().map(|&id| flow.values[id].source.node as NodeId).collect());
    }
    let computing = steps.len();
    for (id, value) in flow.values.iter().enumerate() {
        if let Home::CopiedToVariable(input) = value.home {
            let (from, to) =
                (storage.locate_whole(id).0, Place { region: Region::Input(input), offset: 0 });
            let bytes = value.len * value.dtype.size();
            steps.push(Step::new(Action::Copy { from, to, bytes }, value.source));
            origins.push(vec![value.source.node as NodeId]);
        }
    }
    let state_copies = steps.len() - computing;
    (steps, origins, state_copies)
}
