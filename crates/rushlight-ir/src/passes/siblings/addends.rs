//! Keeps the biases and adapters of merged products inside the product.
//!
//! `xw₁ + b₁` and `xw₂ + b₂` become parts of `x[w₁ w₂] + [b₁ b₂]`. Added after the slices, each would
//! cost a pass over the result.

use super::Merger;
use crate::graph::{NodeId, Op};
use crate::ops::BinaryOp;
use crate::passes::operands::is_slight_sum;

/// What is added to each of some sibling products.
pub(super) struct Addends {
    /// The last sum of each product, or the product itself.
    pub sums: Vec<NodeId>,
    /// For each addition in turn, each product's term.
    terms: Vec<Vec<NodeId>>,
}

impl Merger {
    /// Whether something is broadcast onto a product.
    pub(super) fn has_bias(&self, product: NodeId) -> bool {
        self.addition_after(product).is_some_and(|(sum, _)| !self.only_sums(sum))
    }

    /// The additions that all of `group` go through alike: of a bias, or of another product.
    pub(super) fn addends(&self, group: &[NodeId]) -> Addends {
        let mut found = Addends { sums: group.to_vec(), terms: Vec::new() };
        loop {
            let next = found.sums.iter().map(|&id| self.addition_after(id));
            let Some(next) = next.collect::<Option<Vec<_>>>() else { return found };
            let all = |suits: fn(&Merger, NodeId, NodeId) -> bool| {
                next.iter().zip(group).all(|(&(sum, term), &product)| {
                    let [sum_node, term_node, node] =
                        [sum, term, product].map(|id| &self.nodes[id]);
                    [sum_node.dtype, term_node.dtype] == [node.dtype; 2]
                        && sum_node.numel() == node.numel()
                        && sum_node.shape.last() == node.shape.last()
                        && suits(self, term, product)
                })
            };
            if !all(Merger::is_bias_of) && !all(Merger::is_adapter_of) {
                return found;
            }
            found.sums = next.iter().map(|&(sum, _)| sum).collect();
            found.terms.push(next.iter().map(|&(_, term)| term).collect());
        }
    }

    /// `whole` with the joined addends.
    pub(super) fn add_joined(&mut self, mut whole: NodeId, addends: &Addends) -> NodeId {
        for terms in &addends.terms {
            let terms = Vec::from_iter(terms.iter().map(|&term| self.unreshaped(term)));
            let axis = self.nodes[terms[0]].shape.len() - 1;
            let mut builder = self.builder(whole);
            let joined = builder.concat(&terms, axis);
            whole = builder.binary(BinaryOp::Add, whole, joined);
        }
        whole
    }

    /// The sum that alone uses `id`, reshaped or not, and its other term.
    fn addition_after(&self, mut id: NodeId) -> Option<(NodeId, NodeId)> {
        loop {
            // An earlier group may have taken the sum over, which then is a part of its product.
            let user = self.only_user(id).filter(|&user| self.nodes[user].args.contains(&id))?;
            match (&self.nodes[user].op, &self.nodes[user].args[..]) {
                (Op::Reshape, _) => id = user,
                (Op::Binary(BinaryOp::Add), &[a, b]) => {
                    return Some((user, if a == id { b } else { a }));
                }
                _ => return None,
            }
        }
    }

    fn unreshaped(&self, mut id: NodeId) -> NodeId {
        while self.nodes[id].op == Op::Reshape {
            id = self.nodes[id].args[0];
        }
        id
    }

    fn is_bias_of(&self, term: NodeId, product: NodeId) -> bool {
        let is_row = |id: NodeId| self.nodes[id].shape[..] == self.nodes[product].shape[1..];
        is_row(term) && is_row(self.unreshaped(term))
    }

    fn is_adapter_of(&self, term: NodeId, product: NodeId) -> bool {
        let (adapter, base) = (&self.nodes[self.unreshaped(term)], &self.nodes[product]);
        let terms_of = |args: &[NodeId]| self.nodes[args[0]].shape[1];
        adapter.op == Op::Matmul
            && adapter.shape == base.shape
            && self.nodes[term].numel() == base.numel()
            && self.nodes[term].shape.last() == base.shape.last()
            && is_slight_sum(terms_of(&adapter.args), terms_of(&base.args))
    }
}
