//! Layout propagation: keeps images channels last from one convolution to the next.
//!
//! A convolution or a pooling is recorded between two permutations, since users put channels
//! first. The one behind it *floats*: it moves down past every op that can work in either order,
//! until it meets the one before the next convolution and the two cancel.
//!
//! ```text
//! a = convolution(x)                      a = convolution(x)
//! b = relu(channels_first(a))         →   b = relu(a)
//! c = convolution(channels_last(b))       c = convolution(b)
//! ```

use smallvec::{SmallVec, smallvec};

use crate::Graph;
use crate::convolution::Role;
use crate::graph::{Node, NodeId, Op};
use crate::layout::{Layout, Shape};

/// Moves the permutations in `graph`, which is `recorded` expanded.
pub(super) fn float_permutations(graph: &mut Graph, recorded: &Graph) {
    let follows_window = |node: &Node| {
        let original = &recorded.nodes[node.source.node as usize];
        matches!(original.op, Op::Permute(_)) && gives_image(recorded, original.args[0])
    };
    if !graph.nodes.iter().any(follows_window) {
        return;
    }
    let mut new = Rewriter::default();
    let mut renamed: Vec<NodeId> = Vec::with_capacity(graph.nodes.len());
    for mut node in std::mem::take(&mut graph.nodes) {
        node.args.iter_mut().for_each(|arg| *arg = renamed[*arg]);
        renamed.push(match &node.op {
            Op::Permute(order) if follows_window(&node) => new.float(node.args[0], order, &node),
            _ => new.move_past(&node).unwrap_or_else(|| new.push(node)),
        });
    }
    graph.nodes = new.nodes;
    graph.rename_results(|id| renamed[id]);
}

fn gives_image(graph: &Graph, id: NodeId) -> bool {
    match graph.nodes[id].op {
        Op::Convolution(result, _) => result != Role::Weight,
        Op::Part(_) => gives_image(graph, graph.nodes[id].args[0]),
        ref op => matches!(op, Op::Pool(..)),
    }
}

#[derive(Default)]
struct Rewriter {
    nodes: Vec<Node>,
    floats: Vec<bool>,
}

impl Rewriter {
    fn push(&mut self, node: Node) -> NodeId {
        self.nodes.push(node);
        self.floats.push(false);
        self.nodes.len() - 1
    }

    fn view(&mut self, op: Op, arg: NodeId, shape: Shape, of: &Node) -> NodeId {
        let dtype = self.nodes[arg].dtype;
        self.push(Node { op, args: smallvec![arg], shape, dtype, source: of.source })
    }

    /// `inner` permuted to the shape of `node`. It floats if that moves any element.
    fn float(&mut self, inner: NodeId, order: &[usize], node: &Node) -> NodeId {
        let moved = order.iter().zip(&node.shape).filter(|(_, size)| **size > 1);
        if node.numel() == 0 || moved.map(|(from, _)| from).is_sorted() {
            return self.view(Op::Reshape, inner, node.shape.clone(), node);
        }
        let id = self.view(Op::Permute(order.into()), inner, node.shape.clone(), node);
        self.floats[id] = true;
        id
    }

    /// What a floating permutation permutes, and its order.
    fn floating(&self, id: NodeId) -> Option<(NodeId, Shape)> {
        match &self.nodes[id].op {
            Op::Permute(order) if self.floats[id] => Some((self.nodes[id].args[0], order.clone())),
            _ => None,
        }
    }

    /// Computes `node` before the permutation of its largest floating argument, if it can.
    fn move_past(&mut self, node: &Node) -> Option<NodeId> {
        let floating = node.args.iter().filter(|&&arg| self.floats[arg]);
        let (inner, order) =
            self.floating(*floating.max_by_key(|&&arg| self.nodes[arg].numel())?)?;
        let op = match node.op {
            Op::Permute(ref outer) => {
                let both: Shape = outer.iter().map(|&axis| order[axis]).collect();
                return Some(self.float(inner, &both, node));
            }
            Op::Reshape => return self.reshape(inner, &order, node),
            _ if order.len() != node.shape.len() => return None,
            Op::Unary(_) | Op::Binary(_) | Op::Select | Op::Cast => node.op.clone(),
            Op::Broadcast | Op::Reduce(_) => node.op.clone(),
            Op::Slice { axis, start } => Op::Slice { axis: order[axis], start },
            Op::Concat(axis) => Op::Concat(order[axis]),
            Op::Gather(axis) => Op::Gather(order[axis]),
            _ => return None,
        };
        let args: SmallVec<_> =
            node.args.iter().map(|&arg| self.before(arg, &order, node)).collect();
        let inner = self.push(Node { op, args, shape: undone(&node.shape, &order), ..*node });
        Some(self.float(inner, &order, node))
    }

    /// What `order` permutes to `arg`, an argument of `node`.
    fn before(&mut self, arg: NodeId, order: &[usize], node: &Node) -> NodeId {
        match self.floating(arg) {
            Some((inner, own)) if own[..] == *order => inner,
            _ if self.nodes[arg].shape.is_empty() => arg,
            _ => {
                let mut shape: Shape = smallvec![1; order.len() - self.nodes[arg].shape.len()];
                shape.extend_from_slice(&self.nodes[arg].shape);
                let inner_shape = undone(&shape, order);
                let full_rank = self.view(Op::Reshape, arg, shape, node);
                let inverse = undone(&Shape::from_iter(0..order.len()), order);
                self.view(Op::Permute(inverse), full_rank, inner_shape, node)
            }
        }
    }

    /// A permutation moves past a reshape that merges only dimensions that are neighbours before it.
    fn reshape(&mut self, inner: NodeId, order: &[usize], node: &Node) -> Option<NodeId> {
        let layout =
            Layout::dense(&self.nodes[inner].shape).permuted(order).reshaped(&node.shape)?;
        // A dimension of size 1 stays behind its neighbour, in case it is broadcast and merged.
        let strides = layout.axes.iter().scan(usize::MAX, |stride, axis| {
            *stride = if axis.size == 1 { *stride } else { axis.stride };
            Some(*stride)
        });
        let strides: Shape = strides.collect();
        let mut by_stride: Shape = (0..strides.len()).collect();
        by_stride.sort_by_key(|&axis| std::cmp::Reverse(strides[axis]));
        let order = undone(&Shape::from_iter(0..strides.len()), &by_stride);
        let inner = self.view(Op::Reshape, inner, undone(&node.shape, &order), node);
        Some(self.float(inner, &order, node))
    }
}

/// The list that `order` permutes to `list`.
fn undone(list: &[usize], order: &[usize]) -> Shape {
    let mut before: Shape = list.into();
    order.iter().zip(list).for_each(|(&from, &entry)| before[from] = entry);
    before
}
