//! Overlaps communication with the backward pass: moves what was recorded after that pass into it,
//! so that gradients set out for the other ranks, or join their sums, as soon as they exist.
//!
//! ```text
//! a = gradient           a = gradient
//! b = gradient           x = all_reduce(a)
//! x = all_reduce(a)  →   b = gradient          runs beside the first sum
//! y = all_reduce(b)      y = all_reduce(b)
//! f(x)                   f(x)
//! ```

use crate::Graph;
use crate::graph::{NodeId, Op};

/// Puts each such node just behind its last argument. One that reads a sum over the ranks goes behind
/// the next such sum, or the device would wait for it at once.
pub(super) fn into_backward(mut graph: Graph) -> Graph {
    let reduces = |&id: &NodeId| matches!(graph.nodes[id].op, Op::Collective(op) if op.reduces());
    let reductions = Vec::from_iter((0..graph.nodes.len()).filter(reduces));
    let only_adds_up = graph.outputs.is_empty() && graph.economy.memory_bytes.is_some();
    if reductions.is_empty() && !only_adds_up {
        return graph;
    }
    let Some(end) = graph.nodes.iter().rposition(|node| node.source.backward) else { return graph };
    // For each node, the node up to `end` that it is to follow. The sort keeps the order of ties.
    let mut follows: Vec<NodeId> = (0..=end).collect();
    for (id, node) in graph.nodes.iter().enumerate().skip(end + 1) {
        let goes_behind = |&arg: &NodeId| {
            if let Ok(number) = reductions.binary_search(&arg)
                && let Some(&next) = reductions.get(number + 1)
                && next < id
            {
                next
            } else {
                arg
            }
        };
        follows.push(node.args.iter().map(|arg| follows[goes_behind(arg)]).max().unwrap_or(0));
    }
    let mut nodes: Vec<_> = graph.nodes.drain(..).enumerate().collect();
    nodes.sort_by_key(|&(id, _)| follows[id]);
    let mut renamed = vec![NodeId::MAX; nodes.len()];
    for (id, mut node) in nodes {
        node.args.iter_mut().for_each(|arg| *arg = renamed[*arg]);
        renamed[id] = graph.nodes.len();
        graph.nodes.push(node);
    }
    graph.rename_results(|id| renamed[id]);
    graph
}
