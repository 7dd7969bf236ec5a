//! Which module recorded a node, worked out from the parameters that the graph reads. Recording
//! therefore needs to keep nothing for it.

use rushlight_ir::Graph;
use rushlight_ir::graph::{Node, Op};
use rustc_hash::FxHashMap;

use super::phase::Phase;

pub(super) struct Attribution<'a> {
    graph: &'a Graph,
    last_backward: Option<usize>,
    /// The forward nodes by their serials.
    forward: FxHashMap<u32, &'a Node>,
    /// The forward nodes that read a parameter, in order, each with that parameter's module.
    anchors: Vec<(i32, &'a str)>,
}

impl<'a> Attribution<'a> {
    /// `paths` has the parameter, if any, behind each input.
    pub fn new(graph: &'a Graph, paths: &[Option<&'a str>]) -> Attribution<'a> {
        let last_backward = graph.nodes.iter().rposition(|node| node.source.backward);
        let mut found = Attribution {
            graph,
            last_backward,
            forward: FxHashMap::default(),
            anchors: Vec::new(),
        };
        // For each node, the module whose parameter it is or is a view of.
        let mut viewed: Vec<Option<&str>> = Vec::with_capacity(graph.nodes.len());
        for (id, node) in graph.nodes.iter().enumerate() {
            let read = node.args.iter().find_map(|&arg| viewed[arg]);
            viewed.push(match node.op {
                Op::Input(input) => paths[input].map(parent),
                ref op if only_moves(op) => read,
                _ => None,
            });
            if found.phase(id) == Phase::Forward && !node.args.is_empty() {
                found.forward.insert(node.source.serial, node);
                if let Some(module) = read {
                    found.anchors.push((found.time(node), module));
                }
            }
        }
        found
    }

    /// Serials wrap, but those of one graph lie close together.
    fn time(&self, node: &Node) -> i32 {
        let last = self.graph.nodes.last().map_or(0, |last| last.source.serial);
        node.source.serial.wrapping_sub(last).cast_signed()
    }

    pub fn phase(&self, id: usize) -> Phase {
        match self.last_backward {
            _ if self.graph.nodes[id].source.backward => Phase::Backward,
            Some(last) if id > last => Phase::Update,
            _ => Phase::Forward,
        }
    }

    /// The node whose gradient this one belongs to, if that is in the same graph.
    pub fn differentiated(&self, id: usize) -> Option<&'a Node> {
        let source = self.graph.nodes[id].source;
        if source.backward { self.forward.get(&source.serial).copied() } else { None }
    }

    /// A node's module, and whether the node reads a parameter of it.
    ///
    /// Any other node goes to the smallest module that holds the parameters read just before and
    /// after it: an activation between `mlp.up` and `mlp.down` goes to `mlp`.
    pub fn module(&self, id: usize) -> (bool, &'a str) {
        let node = &self.graph.nodes[id];
        let time = self.time(node);
        let position = self.anchors.partition_point(|&(anchor, _)| anchor < time);
        let before = position.checked_sub(1).map(|before| self.anchors[before].1);
        match (before, self.anchors.get(position)) {
            _ if self.phase(id) == Phase::Update => (false, ""),
            (_, Some(&(anchor, module))) if anchor == time => (true, module),
            // The use of a parameter is no node of the graph, and comes just before its reader.
            (_, Some(&(_, module)))
                if node.source.backward && self.differentiated(id).is_none() =>
            {
                (true, module)
            }
            (Some(before), Some(&(_, after))) => (false, common_module(before, after)),
            _ => (false, ""),
        }
    }
}

/// Whether `op` computes nothing new.
pub(super) fn only_moves(op: &Op) -> bool {
    matches!(
        op,
        Op::Input(_)
            | Op::Scalar(_)
            | Op::Const(_)
            | Op::Cast
            | Op::Reshape
            | Op::Permute(_)
            | Op::Broadcast
            | Op::Slice { .. }
            | Op::Part(_)
    )
}

fn parent(path: &str) -> &str {
    path.rsplit_once('.').map_or("", |(parent, _)| parent)
}

fn common_module<'a>(first: &'a str, second: &str) -> &'a str {
    let shared = first.split('.').zip(second.split('.')).take_while(|(a, b)| a == b);
    &first[..shared.map(|(name, _)| name.len() + 1).sum::<usize>().saturating_sub(1)]
}

/// `path` with `*` for the position in a list, so that the layers of a stack count together.
pub(super) fn without_numbers(path: &str) -> String {
    let names = path.split('.').map(|name| if name.parse::<usize>().is_ok() { "*" } else { name });
    names.collect::<Vec<_>>().join(".")
}
