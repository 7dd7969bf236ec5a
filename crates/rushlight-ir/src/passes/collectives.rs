//! Gathers each sharded weight shortly before each group of its uses, and fixes the order of all
//! collectives: FSDP's prefetching and resharding.
//!
//! ```text
//! v = gather(s)          v = gather(s)
//! x = f(v)               w = gather(t)     on its way while f runs
//! w = gather(t)          x = f(v)
//! y = g(x, w)        →   y = g(x, w)
//! ...                    ...
//! f'(v)                  u = gather(s)     v was not kept
//!                        ...
//!                        f'(u)
//! ```
//!
//! Each collective then has the one before it as an argument, so no later pass can change their
//! order. That order follows from the weights and their uses alone, whatever the device.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use crate::graph::{Node, NodeId, Op, Source};
use crate::{DType, Graph};

/// Distances count in the largest size that this many weights have, which is that of a block's
/// largest matrix. A block has three or four such units.
const COMMON: usize = 3;
/// The units that are gathered ahead of the weight in use.
const LEAD: usize = 2;
/// A weight stays whole for its next use if no more units than these come meanwhile, as in a block
/// that is recomputed.
const STAY: usize = 4;

/// The input that holds its share, and the type that it is gathered in.
type Weight = (usize, DType);

/// Some neighbouring uses of a weight, for which it is whole.
struct Visit {
    /// One of its recorded gathers.
    gather: NodeId,
    first_use: NodeId,
    bytes: usize,
}

pub(super) fn arrange(graph: &mut Graph) {
    if !graph.nodes.iter().any(|node| matches!(node.op, Op::Collective(_))) {
        return;
    }
    let old = std::mem::take(&mut graph.nodes);
    let gathers = gathers_behind(&old);
    let unit = unit(&old, &gathers);
    // Results count as used at the end.
    let uses = old.iter().enumerate().filter(|&(id, _)| gathers[id].is_none());
    let uses = uses.flat_map(|(id, node)| node.args.iter().map(move |&arg| (id, arg)));
    let uses = uses.chain(graph.results().map(|result| (old.len(), result)));
    let (visits, of_uses) =
        visits(&old, uses.filter_map(|(user, arg)| Some((user, gathers[arg]?))), unit);

    let mut rewriter = Rewriter { old: &old, ..Rewriter::default() };
    let (mut renamed, mut of_uses) = (vec![NodeId::MAX; old.len()], of_uses.into_iter());
    let mut arg_for = |rewriter: &mut Rewriter, renamed: &[NodeId], arg: NodeId, user: NodeId| {
        if gathers[arg].is_none() {
            return renamed[arg];
        }
        rewriter.view(arg, of_uses.next().expect("each use has a visit"), user)
    };
    let mut due = visits.iter().zip(departures(&visits, unit)).peekable();
    for id in 0..=old.len() {
        while let Some((visit, _)) = due.next_if(|&(_, position)| position == id) {
            rewriter.gather(visit);
        }
        if id < old.len() && gathers[id].is_none() {
            let mut node = old[id].clone();
            node.args.iter_mut().for_each(|arg| *arg = arg_for(&mut rewriter, &renamed, *arg, id));
            renamed[id] = rewriter.push(node);
        }
    }
    graph.rename_results(|result| arg_for(&mut rewriter, &renamed, result, old.len()));
    graph.nodes = rewriter.new;
}

/// For each node that is a gathered weight, or a view or a cast of one, that gather.
fn gathers_behind(nodes: &[Node]) -> Vec<Option<NodeId>> {
    let mut gathers = Vec::with_capacity(nodes.len());
    for (id, node) in nodes.iter().enumerate() {
        gathers.push(match node.op {
            Op::Collective(_) => weight(nodes, id).map(|_| id),
            Op::Reshape | Op::Permute(_) | Op::Slice { .. } | Op::Broadcast | Op::Cast => {
                gathers[node.args[0]]
            }
            _ => None,
        });
    }
    gathers
}

fn weight(nodes: &[Node], gather: NodeId) -> Option<Weight> {
    match (&nodes[gather].op, &nodes[nodes[gather].args[0]].op) {
        (Op::Collective(op), &Op::Input(input)) if !op.reduces() => Some((input, op.dtype)),
        _ => None,
    }
}

/// The bytes that distances count in: see [`COMMON`].
fn unit(nodes: &[Node], gathers: &[Option<NodeId>]) -> usize {
    let sizes = gathers.iter().flatten().map(|&it| (weight(nodes, it), nodes[it].bytes()));
    let mut counts: BTreeMap<usize, usize> = BTreeMap::new();
    for size in FxHashMap::from_iter(sizes).into_values() {
        *counts.entry(size).or_default() += 1;
    }
    let common = counts.iter().rfind(|&(_, &count)| count >= COMMON);
    common.or(counts.last_key_value()).map_or(0, |(&size, _)| size)
}

/// The visits, and the one that each of the `uses` belongs to. A use is a user and a gather.
fn visits(
    nodes: &[Node],
    uses: impl Iterator<Item = (NodeId, NodeId)>,
    unit: usize,
) -> (Vec<Visit>, Vec<usize>) {
    let (mut visits, mut of_uses, mut arrived) = (Vec::new(), Vec::new(), 0usize);
    // Each weight's latest visit, and how many visits and bytes there had been by its last use.
    let mut latest = FxHashMap::default();
    for (user, gather) in uses {
        let visit = match latest.get(&weight(nodes, gather)) {
            // Two heads take turns on each chunk of logits in distillation.
            Some(&(visit, count, _)) if visits.len() - count <= 1 => visit,
            Some(&(visit, _, then)) if arrived - then <= STAY * unit => visit,
            _ => {
                let bytes = nodes[gather].bytes();
                visits.push(Visit { gather, first_use: user, bytes });
                arrived = arrived.saturating_add(bytes);
                visits.len() - 1
            }
        };
        latest.insert(weight(nodes, gather), (visit, visits.len(), arrived));
        of_uses.push(visit);
    }
    (visits, of_uses)
}

/// The node before which each visit's gather sets out: the first use of an earlier visit.
fn departures(visits: &[Visit], unit: usize) -> impl Iterator<Item = NodeId> {
    let (mut leader, mut ahead) = (0, 0);
    (0..visits.len()).map(move |own| {
        if own > 0 {
            ahead += visits[own].bytes;
        }
        while leader + 1 < own && ahead > LEAD * unit {
            leader += 1;
            ahead -= visits[leader].bytes;
        }
        visits[leader].first_use
    })
}

#[derive(Default)]
struct Rewriter<'a> {
    old: &'a [Node],
    new: Vec<Node>,
    /// The latest collective.
    previous: Option<NodeId>,
    /// The gather of each visit so far.
    whole: Vec<NodeId>,
    /// What stands for an old view in a visit.
    views: FxHashMap<(NodeId, usize), NodeId>,
}

impl Rewriter<'_> {
    fn push(&mut self, mut node: Node) -> NodeId {
        if let Op::Collective(_) = node.op {
            node.args.extend(self.previous.replace(self.new.len()));
        }
        self.new.push(node);
        self.new.len() - 1
    }

    /// A copy of the old node `id` on another argument, in the pass of `user`.
    fn repeat(&mut self, id: NodeId, arg: NodeId, user: NodeId) -> NodeId {
        let mut node = Node { args: [arg][..].into(), ..self.old[id].clone() };
        if let Some(Node { source: Source { backward, recomputed, .. }, .. }) = self.old.get(user) {
            (node.source.backward, node.source.recomputed) = (*backward, *recomputed);
        }
        self.push(node)
    }

    fn gather(&mut self, visit: &Visit) {
        let share = self.push(self.old[self.old[visit.gather].args[0]].clone());
        let whole = self.repeat(visit.gather, share, visit.first_use);
        self.whole.push(whole);
    }

    /// Recurses over the views that were recorded one on another.
    fn view(&mut self, id: NodeId, visit: usize, user: NodeId) -> NodeId {
        if let Op::Collective(_) = self.old[id].op {
            return self.whole[visit];
        }
        if !self.views.contains_key(&(id, visit)) {
            let arg = self.view(self.old[id].args[0], visit, user);
            let view = self.repeat(id, arg, user);
            self.views.insert((id, visit), view);
        }
        self.views[&(id, visit)]
    }
}
