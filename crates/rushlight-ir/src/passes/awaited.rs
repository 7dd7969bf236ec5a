//! Finishes early the variables that another stream waits for, such as buckets of gradients, and
//! sums of gradients where memory is short.

use crate::graph::NodeId;
use crate::plan::Region;
use crate::{Graph, Plan};

/// Moves each node that was recorded after the backward pass to just behind its last argument.
/// Steps keep the order of the nodes, so a bucket is then full as soon as its gradients exist.
pub(super) fn hoist_into_backward(mut graph: Graph) -> Graph {
    let only_adds_up = graph.outputs.is_empty() && graph.economy.memory_bytes.is_some();
    if graph.awaited.is_empty() && !only_adds_up {
        return graph;
    }
    let Some(end) = graph.nodes.iter().rposition(|node| node.source.backward) else { return graph };
    let mut follows: Vec<NodeId> = (0..=end).collect();
    for node in &graph.nodes[end + 1..] {
        follows.push(node.args.iter().map(|&arg| follows[arg]).max().unwrap_or(0));
    }
    let mut nodes: Vec<_> = graph.nodes.drain(..).enumerate().collect();
    nodes.sort_by_key(|&(id, _)| follows[id]);
    let mut renamed = vec![NodeId::MAX; nodes.len()];
    for (id, mut node) in nodes {
        node.args.iter_mut().for_each(|arg| *arg = renamed[*arg]);
        renamed[id] = graph.nodes.len();
        graph.nodes.push(node);
    }
    let results = graph.outputs.iter_mut().chain(graph.writes.iter_mut().map(|w| &mut w.value));
    results.for_each(|id| *id = renamed[*id]);
    graph
}

impl Plan {
    /// Each of `inputs` with the number of steps after which none touches it, earliest first.
    pub fn finishing_order(&self, inputs: &[usize]) -> Vec<(usize, usize)> {
        let mut ends = vec![0; self.inputs.len()];
        for (end, mut step) in (1..).zip(self.steps.iter().cloned()) {
            for place in step.places_mut() {
                if let Region::Input(input) = place.region {
                    ends[input] = end;
                }
            }
        }
        let mut order: Vec<_> = inputs.iter().map(|&input| (input, ends[input])).collect();
        order.sort_by_key(|&(_, end)| end);
        order
    }
}
