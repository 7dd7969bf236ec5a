//! Matmuls, and the transposes, biases and accumulations that fold into them.

use rustc_hash::FxHashSet;
use smallvec::smallvec;

use super::{Lowering, View};
use crate::DType;
use crate::graph::{Node, NodeId, Op};
use crate::layout::{Axis, Layout};
use crate::passes::chunk::FEWEST_ROWS;
use crate::passes::flow::{Map, Product, Read, Value, ValueId, Work};
use crate::passes::operands::{MatrixStrides, is_slight_sum};
use crate::plan::Fp8;

/// A head has at least so many outputs for each input, which few feed-forward layers have.
const HEAD_WIDENING: usize = 6;

impl Lowering<'_> {
    pub(super) fn matmul(&mut self, node: &Node) -> View {
        let last = node.shape.len() - 1;
        let (m, n) = (node.shape[last - 1], node.shape[last]);
        let k = self.graph.nodes[node.args[0]].shape[last];
        if k == 0 {
            return self.filled(0.0, node);
        }
        let batch = node.numel() / (m * n);
        let fp8 = node.source.fp8.then(|| [0, 1].map(|factor| self.fp8_format(node.args[factor])));
        let product = Product { batch, m, n, k, has_bias: false, has_addend: false, fp8 };
        let factors = [0, 1].map(|factor| {
            let shape = product.shapes()[factor];
            self.read_as(node.args[factor], |layout| MatrixStrides::of(layout, shape).is_some())
        });
        self.value(Work::Matmul(product), factors, node.numel(), node.dtype)
    }

    /// The backward pass also rearranges forward values, which makes no gradients of them.
    fn fp8_format(&self, factor: NodeId) -> Fp8 {
        let (mut stack, mut seen) = (vec![factor], FxHashSet::default());
        while let Some(id) = stack.pop() {
            let Node { op, args, source, .. } = &self.graph.nodes[id];
            if matches!(op, Op::Reshape | Op::Permute(_) | Op::Cast | Op::Concat(_)) {
                stack.extend(args.iter().filter(|&&arg| seen.insert(arg)));
            } else if source.backward && !source.recomputed && !args.is_empty() {
                return Fp8::E5M2;
            }
        }
        Fp8::E4M3
    }

    /// `(a b)ᵀ` as `bᵀ aᵀ`, so that a weight's gradient comes out in the weight's layout.
    pub(super) fn transposed_matmul(&mut self, arg: NodeId, order: &[usize]) -> Option<View> {
        let (id, product) = self.owned_matmul(arg)?;
        let rank = order.len();
        let swaps_last_two = rank >= 2
            && order.iter().copied().eq((0..rank - 2).chain([rank - 1, rank - 2]))
            && self.graph.nodes[arg].shape[rank - 2..] == [product.m, product.n];
        // A repeated product must be the very one that it repeats, or its bits could differ.
        let is_repeated = self.graph.nodes[arg].source.recomputed;
        if !swaps_last_two || product.has_bias || product.has_addend || is_repeated {
            return None;
        }
        let old = &self.flow.values[id];
        let factors = [1, 0].map(|factor| {
            let Read { value, layout } = &old.reads[factor];
            let matrix = layout.reshaped(&product.shapes()[factor]).expect("a factor is a matrix");
            Read { value: *value, layout: matrix.permuted(&[0, 2, 1]).coalesced() }
        });
        let fp8 = product.fp8.map(|[a, b]| [b, a]);
        let swapped = Product { m: product.n, n: product.m, fp8, ..product };
        Some(self.value(Work::Matmul(swapped), factors, old.len, old.dtype))
    }

    /// Has a matmul with a huge factor give f32 itself, so that it can be summed up in chunks.
    pub(super) fn widened_matmul(&mut self, cast: &Node) -> Option<View> {
        let (id, product) = self.owned_matmul(cast.args[0])?;
        let old = &self.flow.values[id];
        let has_huge_rows_of_terms = |factor: usize| {
            let Read { value, layout } = &old.reads[factor];
            let strides = MatrixStrides::of(layout, product.shapes()[factor]);
            layout.len() * old.dtype.size() > self.largest_product
                && !self.flow.values[*value].is_leaf()
                && strides.is_some_and(|strides| strides.transposed == (factor == 0))
        };
        let widens = cast.dtype == DType::F32
            && cast.numel() == old.len
            && old.reads.len() == 2
            && product.k > FEWEST_ROWS
            && product.k > product.m.min(product.n)
            && (0..2).any(has_huge_rows_of_terms);
        if !widens {
            return None;
        }
        let (factors, len) = (old.reads.clone(), old.len);
        Some(self.value(Work::Matmul(product), factors, len, DType::F32))
    }

    /// Folds `sum + other` into the matmul that `sum` is, if `other` is a bias, a variable, an
    /// adapter's product, or the earlier terms of a weight's gradient.
    ///
    /// Other addends stay apart: the kernel that uses the sum adds them at no cost.
    pub(super) fn add_to_matmul(
        &mut self,
        sum: NodeId,
        other: NodeId,
        node: &Node,
    ) -> Option<View> {
        let nodes = &self.graph.nodes;
        let is_widened =
            nodes[sum].op == Op::Cast && nodes[sum].dtype == DType::F32 && self.is_last_use(sum);
        let (id, mut product) =
            self.owned_matmul(if is_widened { nodes[sum].args[0] } else { sum })?;
        let same_types = [nodes[sum].dtype, nodes[other].dtype] == [node.dtype; 2];
        if !same_types || nodes[sum].numel() != node.numel() || product.has_addend {
            return None;
        }
        let read = self.broadcast(other, &node.shape);
        let is_variable = matches!(
            self.flow.values[read.value].work,
            Work::Input(input) if self.graph.inputs[input].is_variable
        );
        let rows = Axis { size: product.batch * product.m, stride: 0 };
        let bias = Layout { offset: 0, axes: smallvec![rows, Axis { size: product.n, stride: 1 }] };
        // A huge head goes by chunks, which an addend of its own length would prevent.
        let (narrow, wide) = (product.n.min(product.k), product.n.max(product.k));
        let is_huge_head = wide >= HEAD_WIDENING * narrow
            && product.m * wide * node.dtype.size() > self.largest_product;
        let is_adapter = !is_widened
            && !is_huge_head
            && self.owned(other).is_some_and(|id| self.is_slight_beside(id, product));
        let is_term = is_widened
            && self.sums_over_rows(id)
            && self.owned(other).is_some_and(|id| self.sums_over_rows(id));
        if (is_variable || is_adapter || is_term)
            && self.flow.is_whole(&read)
            && (rows.size > 1 || product.has_bias)
        {
            product.has_addend = true;
        } else if read.layout == bias.coalesced() && !product.has_bias && !is_widened {
            product.has_bias = true;
        } else {
            return None;
        }
        let earlier = self.flow.values[id].reads.clone();
        // A bias has the type of the result.
        if is_widened && earlier.len() > 2 {
            return None;
        }
        let reads = earlier.into_iter().chain([read]);
        Some(self.value(Work::Matmul(product), reads, node.numel(), node.dtype))
    }

    /// Whether a value is a product that is slight beside `large`, or several of those side by side.
    fn is_slight_beside(&self, id: ValueId, large: Product) -> bool {
        let is_slight = |id: ValueId| match self.flow.values[id].work {
            Work::Matmul(own) => is_slight_sum(own.k, large.k),
            _ => false,
        };
        match &self.flow.values[id] {
            Value { work: Work::Concat, reads, .. } => reads.iter().all(|it| is_slight(it.value)),
            _ => is_slight(id),
        }
    }

    /// Whether a value is a product over the rows of both its factors, as a weight's gradient is, or
    /// the cast of one. Those of a weight with many uses would otherwise all wait for one kernel.
    fn sums_over_rows(&self, id: ValueId) -> bool {
        let mut value = &self.flow.values[id];
        if matches!(value.work, Work::Map(Map::Cast)) {
            value = &self.flow.values[value.reads[0].value];
        }
        let Work::Matmul(product) = value.work else { return false };
        MatrixStrides::of(&value.reads[0].layout, product.shapes()[0])
            .is_some_and(|it| it.transposed)
    }

    fn owned_matmul(&self, node: NodeId) -> Option<(ValueId, Product)> {
        let id = self.owned(node)?;
        match self.flow.values[id].work {
            Work::Matmul(product) => Some((id, product)),
            _ => None,
        }
    }
}
