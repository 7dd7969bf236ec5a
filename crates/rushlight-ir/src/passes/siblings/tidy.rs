//! What comes before and after the merging of products.

use rustc_hash::FxHashMap;

use crate::Graph;
use crate::graph::{Node, NodeId, Op};

/// Has products whose factors are equal views or roundings of one node use the first of those.
pub(super) fn share_factors(nodes: &mut [Node]) {
    let mut first_of_kind = FxHashMap::default();
    let mut firsts: Vec<NodeId> = Vec::with_capacity(nodes.len());
    for id in 0..nodes.len() {
        let node = &nodes[id];
        let arg = node.args.first().map(|&arg| firsts[arg]);
        let is_shared = match node.op {
            Op::Input(_) | Op::Reshape | Op::Permute(_) => true,
            Op::Cast => node.dtype.size() < nodes[node.args[0]].dtype.size(),
            _ => false,
        };
        firsts.push(match arg {
            // Two transposes cancel.
            Some(arg) if is_transpose(node) && is_transpose(&nodes[arg]) => {
                firsts[nodes[arg].args[0]]
            }
            _ if is_shared => {
                let kind = (node.op.clone(), arg, node.shape.clone(), node.dtype);
                *first_of_kind.entry(kind).or_insert(id)
            }
            _ => id,
        });
        // Through a transpose, the backward pass would keep a second copy of a factor.
        if node.op == Op::Matmul || is_transpose(node) {
            nodes[id].args.iter_mut().for_each(|arg| *arg = firsts[*arg]);
        }
    }
}

fn is_transpose(node: &Node) -> bool {
    matches!(&node.op, Op::Permute(order) if order[..] == [1, 0])
}

/// Gives `graph` these nodes, in their order but for arguments moving before their uses. Nothing
/// changes if one part of a merged product turns out to need another.
pub(super) fn replace_if_acyclic(graph: &mut Graph, nodes: Vec<Node>) {
    let mut positions: Vec<Option<NodeId>> = vec![None; nodes.len()];
    let mut is_open = vec![false; nodes.len()];
    let mut sorted: Vec<Node> = Vec::with_capacity(nodes.len());
    let mut stack: Vec<NodeId> = (0..graph.nodes.len()).rev().collect();
    while let Some(&id) = stack.last() {
        if let Some(&arg) = nodes[id].args.iter().find(|&&arg| positions[arg].is_none()) {
            is_open[id] = true;
            if is_open[arg] {
                return;
            }
            stack.push(arg);
            continue;
        }
        stack.pop();
        if positions[id].is_none() {
            let args = nodes[id].args.iter().filter_map(|&arg| positions[arg]).collect();
            positions[id] = Some(sorted.len());
            sorted.push(Node { args, ..nodes[id].clone() });
        }
    }
    graph.rename_results(|id| positions[id].expect("every node has been placed"));
    graph.nodes = sorted;
}
