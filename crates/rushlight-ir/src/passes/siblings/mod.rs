//! Horizontal fusion of matmuls. Products are *siblings* if they multiply one input by different
//! weights, as those of q, k and v do. They merge into one product forward and two backward:
//!
//! ```text
//! q = x wq                   [q k] = x [wq wk]
//! k = x wk
//! dx = dq wqᵀ + dk wkᵀ   →   dx = [dq dk] [wq wk]ᵀ
//! dwq = xᵀ dq                [dwq dwk] = xᵀ [dq dk]
//! dwk = xᵀ dk
//! ```
//!
//! The thin products of adapters merge among themselves, which pays even where the large weights
//! are not worth copying.

mod addends;
mod tidy;

use std::hash::Hash;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::expand::Builder;
use crate::Graph;
use crate::graph::{Node, NodeId, Op};
use crate::ops::BinaryOp;

/// What divides the width of each part, so that the next one starts aligned.
const UNIT: usize = 8;
/// Products that were recorded further apart stay apart, or one's result would be kept for long.
const DISTANCE: usize = 1024;
/// A weight is thin if one of its sides is this many times the other.
const THINNESS: usize = 16;
/// The user of an output or of a variable's new value.
const OUTSIDE: NodeId = NodeId::MAX;

pub(super) fn merge(graph: &mut Graph) {
    tidy::share_factors(&mut graph.nodes);
    let (nodes, joined) = (graph.nodes.clone(), FxHashMap::default());
    let mut merger = Merger { users: users(graph), is_weight: weights(&nodes), nodes, joined };
    let sum = |merger: &Merger, id| {
        merger.is_summable(id).then(|| (merger.sum_of(id), merger.is_thin(id, 0)))
    };
    for group in merger.groups(sum) {
        merger.merge_sum(group);
    }
    let left_factor = |merger: &Merger, id: NodeId| {
        let node = &merger.nodes[id];
        let kind = (node.args[0], merger.is_thin(id, 1), merger.has_bias(id));
        node.shape[1].is_multiple_of(unit(node)).then_some(kind)
    };
    for group in merger.groups(left_factor) {
        merger.merge_projections(&group);
    }
    if merger.nodes.len() > graph.nodes.len() {
        tidy::replace_if_acyclic(graph, merger.nodes);
    }
}

fn unit(product: &Node) -> usize {
    if product.source.fp8 { crate::plan::Fp8::UNIT } else { UNIT }
}

/// For each node, the live nodes that use it.
fn users(graph: &Graph) -> Vec<SmallVec<[NodeId; 2]>> {
    let mut users = vec![SmallVec::new(); graph.nodes.len()];
    graph.results().for_each(|root| users[root].push(OUTSIDE));
    for (id, node) in graph.nodes.iter().enumerate().rev() {
        if !users[id].is_empty() {
            node.args.iter().for_each(|&arg| users[arg].push(id));
        }
    }
    users
}

/// For each node, whether it is an input or follows from inputs element by element, as a scaled or
/// rounded weight does.
fn weights(nodes: &[Node]) -> Vec<bool> {
    let mut is_weight = Vec::with_capacity(nodes.len());
    for node in nodes {
        is_weight.push(match node.op {
            Op::Input(_) | Op::Scalar(_) | Op::Const(_) => true,
            Op::Cast | Op::Reshape | Op::Permute(_) | Op::Binary(BinaryOp::Mul) => {
                node.args.iter().all(|&arg| is_weight[arg])
            }
            _ => false,
        });
    }
    is_weight
}

struct Merger {
    /// A merged node is appended, so arguments may come after their uses.
    nodes: Vec<Node>,
    /// Of the nodes that are not yet merged.
    users: Vec<SmallVec<[NodeId; 2]>>,
    is_weight: Vec<bool>,
    /// Each concatenation of weights, which both passes share.
    joined: FxHashMap<(usize, Vec<NodeId>), NodeId>,
}

impl Merger {
    /// Sets of neighbouring products by a weight that have one key and one type, in the weights' order.
    fn groups<K: Eq + Hash>(&self, key: impl Fn(&Merger, NodeId) -> Option<K>) -> Vec<Vec<NodeId>> {
        let mut groups: Vec<Vec<NodeId>> = Vec::new();
        let mut latest: FxHashMap<_, usize> = FxHashMap::default();
        for id in (0..self.users.len()).filter(|&id| self.is_projection(id)) {
            let Some(key) = key(self, id) else { continue };
            let node = &self.nodes[id];
            let types = (node.dtype, self.nodes[node.args[0]].dtype, node.source.fp8);
            // A product that is recomputed would otherwise merge with its own first run.
            let key = (key, node.shape[0], types, node.source.backward);
            match latest.get(&key) {
                Some(&group) if id - groups[group][0] <= DISTANCE => groups[group].push(id),
                _ => {
                    latest.insert(key, groups.len());
                    groups.push(vec![id]);
                }
            }
        }
        groups.retain(|group| group.len() > 1);
        for group in &mut groups {
            group.sort_by_key(|&id| self.untransposed(self.nodes[id].args[1]));
        }
        groups
    }

    fn is_projection(&self, id: NodeId) -> bool {
        let node = &self.nodes[id];
        node.op == Op::Matmul
            && !self.users[id].is_empty()
            && node.shape.len() == 2
            && node.numel() > 0
            && self.nodes[node.args[0]].numel() > 0
            && self.is_weight.get(node.args[1]) == Some(&true)
    }

    /// Whether a product's weight is short along `axis`.
    fn is_thin(&self, product: NodeId, axis: usize) -> bool {
        let shape = &self.nodes[self.nodes[product].args[1]].shape;
        shape[axis] * THINNESS <= shape[1 - axis]
    }

    fn untransposed(&self, matrix: NodeId) -> NodeId {
        match &self.nodes[matrix].op {
            Op::Permute(order) if order[..] == [1, 0] => self.nodes[matrix].args[0],
            _ => matrix,
        }
    }

    fn only_user(&self, id: NodeId) -> Option<NodeId> {
        match self.users[id][..] {
            [user] if user != OUTSIDE => Some(user),
            _ => None,
        }
    }

    /// Whether each element of a node is the sum of the same elements of its arguments.
    fn only_sums(&self, id: NodeId) -> bool {
        let node = &self.nodes[id];
        matches!(node.op, Op::Reshape | Op::Cast | Op::Binary(BinaryOp::Add))
            && node.dtype.is_float()
            && node.args.iter().all(|&arg| self.nodes[arg].numel() == node.numel())
    }

    /// The nodes through which a product, and nothing but it, is added to others.
    fn path_of(&self, product: NodeId) -> impl Iterator<Item = NodeId> {
        let next = |&id: &NodeId| self.only_user(id).filter(|&user| self.only_sums(user));
        std::iter::successors(Some(product), next)
    }

    fn sum_of(&self, product: NodeId) -> NodeId {
        self.path_of(product).last().unwrap_or(product)
    }

    /// Whether whatever computes the left factor can write it into a concatenation instead.
    fn is_summable(&self, product: NodeId) -> bool {
        let left = self.nodes[product].args[0];
        let mut origin = left;
        while matches!(self.nodes[origin].op, Op::Reshape | Op::Permute(_)) {
            origin = self.nodes[origin].args[0];
            if self.only_user(origin).is_none() {
                return false;
            }
        }
        self.nodes[left].shape[1].is_multiple_of(unit(&self.nodes[product]))
            && self.users[left].len() == 1 + usize::from(self.weight_gradient(product).is_some())
            && match self.nodes[origin].op {
                Op::Matmul => self.is_thin(product, 0),
                Op::Input(_) | Op::Slice { .. } => false,
                _ => true,
            }
    }

    /// The product whose right factor is the left one of `product`.
    fn weight_gradient(&self, product: NodeId) -> Option<NodeId> {
        let left = self.nodes[product].args[0];
        self.users[left].iter().copied().find(|&user| {
            self.nodes.get(user).is_some_and(|node| node.op == Op::Matmul && node.args[1] == left)
        })
    }

    /// Joining the weights copies them, which must cost much less than going over `rows` again.
    fn pays(&self, group: &[NodeId], axis: usize) -> bool {
        let width = |&id: &NodeId| self.nodes[self.nodes[id].args[1]].shape[axis];
        2 * group.iter().map(width).sum::<usize>() <= self.nodes[group[0]].shape[0]
    }

    /// `g₁w₁ + g₂w₂` becomes `[g₁ g₂][w₁; w₂]`, and `xg₁` and `xg₂` become parts of `x[g₁ g₂]`.
    fn merge_sum(&mut self, group: Vec<NodeId>) {
        let gradients: Vec<NodeId> =
            group.iter().filter_map(|&id| self.weight_gradient(id)).collect();
        let kind = |id: NodeId| (self.nodes[id].args[0], self.nodes[id].dtype);
        let are_alike = gradients.is_empty()
            || (gradients.len() == group.len()
                && gradients.iter().all(|&id| kind(id) == kind(gradients[0])));
        if !are_alike || !self.pays(&group, 0) {
            return;
        }
        let lefts: Vec<NodeId> = group.iter().map(|&id| self.nodes[id].args[0]).collect();
        let joined = self.builder(group[0]).concat(&lefts, 1);
        let weights = self.joined_weights(&group, 0);
        for &absorbed in &group[1..] {
            self.leave_out_of_sum(absorbed);
        }
        self.nodes[group[0]].args = [joined, weights][..].into();
        if !gradients.is_empty() {
            self.split_gradients(&gradients, joined);
        }
        group.iter().for_each(|&id| self.users[id].clear());
    }

    fn leave_out_of_sum(&mut self, product: NodeId) {
        let path: Vec<NodeId> = self.path_of(product).collect();
        let adds = |pair: &&[NodeId]| self.nodes[pair[1]].args.len() == 2;
        let &[term, sum] = path.windows(2).find(adds).expect("the terms meet") else { return };
        self.nodes[sum].args.retain(|arg| *arg != term);
        let stays = self.nodes[self.nodes[sum].args[0]].dtype == self.nodes[sum].dtype;
        self.nodes[sum].op = if stays { Op::Reshape } else { Op::Cast };
    }

    fn merge_projections(&mut self, group: &[NodeId]) {
        let addends = self.addends(group);
        // A bias is free in a product of its own, and would cost a kernel after a merged one.
        if !self.pays(group, 1) || addends.sums.iter().any(|&sum| self.has_bias(sum)) {
            return;
        }
        let weights = self.joined_weights(group, 1);
        let whole = self.product_like(group[0], weights);
        let whole = self.add_joined(whole, &addends);
        let mut start = 0;
        for (&product, &sum) in group.iter().zip(&addends.sums) {
            let Node { shape, dtype, .. } = self.nodes[product].clone();
            let part =
                self.builder(sum).node(Op::Slice { axis: 1, start }, &[whole], &shape, dtype);
            (self.nodes[sum].op, self.nodes[sum].args) = (Op::Reshape, [part][..].into());
            start += shape[1];
        }
    }

    /// The right factors of `group`, joined along `axis` in the orientation that they are stored in.
    fn joined_weights(&mut self, group: &[NodeId], axis: usize) -> NodeId {
        let factors: Vec<NodeId> = group.iter().map(|&id| self.nodes[id].args[1]).collect();
        let stored: Vec<NodeId> = factors.iter().map(|&id| self.untransposed(id)).collect();
        let is_transposed = factors.iter().zip(&stored).all(|(factor, stored)| factor != stored);
        let key = if is_transposed { (1 - axis, stored) } else { (axis, factors) };
        let joined = match self.joined.get(&key) {
            Some(&joined) => joined,
            None => {
                let first = *group.iter().min().expect("a group has members");
                self.builder(first).concat(&key.1, key.0)
            }
        };
        self.joined.insert(key, joined);
        if is_transposed { self.builder(group[0]).transpose(joined, 0, 1) } else { joined }
    }

    /// Turns weights' gradients with one left factor into parts of its product with `right`. That is
    /// stored transposed, as the parts are wanted.
    fn split_gradients(&mut self, group: &[NodeId], right: NodeId) {
        let whole = self.product_like(group[0], right);
        let whole = self.builder(group[0]).transpose(whole, 0, 1);
        let mut start = 0;
        for &id in group {
            let Node { shape, dtype, .. } = self.nodes[id].clone();
            let slice = Op::Slice { axis: 0, start };
            let part = self.builder(id).node(slice, &[whole], &[shape[1], shape[0]], dtype);
            self.nodes[id].op = Op::Permute([1, 0][..].into());
            self.nodes[id].args = [part][..].into();
            start += shape[1];
        }
    }

    /// The left factor of `product` times `right`.
    fn product_like(&mut self, product: NodeId, right: NodeId) -> NodeId {
        let (left, dtype) = (self.nodes[product].args[0], self.nodes[product].dtype);
        self.builder(product).matmul(left, right, dtype)
    }

    fn builder(&mut self, on_behalf_of: NodeId) -> Builder<'_> {
        Builder { source: self.nodes[on_behalf_of].source, nodes: &mut self.nodes }
    }
}
