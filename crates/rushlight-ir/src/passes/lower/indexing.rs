//! Gathers, index-adds, puts and concatenation.

use super::{Lowering, View};
use crate::graph::{Node, NodeId, Op};
use crate::layout::{Axis, Layout};
use crate::library::{IndexAdd, Library, PutRows};
use crate::passes::flow::{Home, Map, Product, Read, Value, Work};
use crate::passes::operands::MatrixStrides;

/// Rows that start at multiples of this many elements keep a matmul fast.
const ALIGNMENT: usize = 8;

impl Lowering<'_> {
    pub(super) fn gather(&mut self, axis: usize, node: &Node) -> View {
        let shape = &self.graph.nodes[node.args[0]].shape;
        let source = self.read_as(node.args[0], |layout| layout.reshaped(shape).is_some());
        let mut layout = source.layout.reshaped(shape).expect("the source has strides");
        let Axis { size: limit, stride } = layout.axes[axis];
        layout.axes[axis] = Axis { size: node.shape[axis], stride: 0 };
        let source = Read { value: source.value, layout: layout.coalesced() };
        let indices = self.broadcast(node.args[1], &node.shape);
        let work = Work::Map(Map::Gather { stride, limit });
        self.value(work, [source, indices], node.numel(), node.dtype)
    }

    /// The index-add `node`, onto `base`.
    pub(super) fn index_add(&mut self, base: NodeId, node: &Node) -> View {
        let (indices, values) = (node.args[1], node.args[2]);
        let count = self.graph.nodes[indices].numel();
        if count == 0 {
            return self.view(base, &Layout::dense(&node.shape));
        }
        let add = IndexAdd { rows: node.shape[0], width: node.shape[1], count };
        self.library_on(Library::IndexAdd(add), &[base, indices, values], node)
    }

    pub(super) fn put_rows(&mut self, node: &Node) -> View {
        let count = self.graph.nodes[node.args[1]].numel();
        if count == 0 {
            return self.view(node.args[0], &Layout::dense(&node.shape));
        }
        let put = PutRows { rows: node.shape[0], width: node.shape[1], count, dtype: node.dtype };
        self.library(Library::PutRows(put), node)
    }

    /// Folds `sum + other` into an index-add onto zeros, as a tied embedding's gradient is.
    pub(super) fn add_to_index_add(
        &mut self,
        sum: NodeId,
        other: NodeId,
        node: &Node,
    ) -> Option<View> {
        let nodes = &self.graph.nodes;
        let is_like_result =
            |id: NodeId| nodes[id].shape == node.shape && nodes[id].dtype == node.dtype;
        let folds = nodes[sum].op == Op::IndexAdd
            && matches!(nodes[nodes[sum].args[0]].op, Op::Const(literal) if literal.is_zero())
            && self.is_last_use(sum)
            && is_like_result(sum)
            && is_like_result(other)
            // A variable is better added to in place.
            && !matches!(nodes[other].op, Op::Input(_));
        if !folds {
            return None;
        }
        Some(self.index_add(other, &nodes[sum]))
    }

    pub(super) fn concat(&mut self, axis: usize, node: &Node) -> View {
        let nodes = &self.graph.nodes;
        let parts: Vec<NodeId> =
            node.args.iter().copied().filter(|&part| nodes[part].numel() > 0).collect();
        let dense = Layout::dense(&node.shape);
        if let [only] = parts[..] {
            return self.view(only, &dense);
        }
        let mut reads = Vec::with_capacity(parts.len());
        let mut start = 0;
        for part in parts {
            let size = nodes[part].shape[axis];
            let layout = dense.sliced(axis, start, size);
            match self.place_parts_within(part, &layout) {
                Some(inner_parts) => reads.extend(inner_parts),
                None => reads.push(self.place_within(part, layout)),
            }
            start += size;
        }
        self.value(Work::Concat, reads, node.numel(), node.dtype)
    }

    /// If `node` is a concatenation of maps, has those written to their places in `layout`.
    fn place_parts_within(&mut self, node: NodeId, layout: &Layout) -> Option<Vec<Read>> {
        let inner = &self.flow.values[self.owned(node)?];
        let Work::Concat = inner.work else { return None };
        let place_of = |read: &Read| match &self.flow.values[read.value] {
            Value { work: Work::Map(_), home: Home::Within(within), .. } => layout.after(within),
            _ => None,
        };
        let places: Vec<Layout> = inner.reads.iter().map(place_of).collect::<Option<_>>()?;
        let reads = inner.reads.to_vec();
        for (read, place) in reads.iter().zip(places) {
            self.flow.values[read.value].home = Home::Within(place);
        }
        Some(reads)
    }

    /// Has `node` written to `layout` of the value that is being made: directly if possible.
    pub(super) fn place_within(&mut self, node: NodeId, layout: Layout) -> Read {
        let layout = layout.coalesced();
        let is_direct = self.owned(node).is_some_and(|id| match self.flow.values[id].work {
            Work::Map(_) => true,
            Work::Matmul(product) => writes_through(product, &layout),
            _ => self.library_writes_through(id, &layout),
        });
        let read = if is_direct { self.read(node) } else { self.copy(self.read(node)) };
        self.flow.values[read.value].home = Home::Within(layout);
        read
    }
}

/// Whether a matmul can write its result to `layout`.
fn writes_through(product: Product, layout: &Layout) -> bool {
    let is_aligned = |strides: MatrixStrides| {
        !strides.transposed && (layout.offset | strides.pitch).is_multiple_of(ALIGNMENT)
    };
    (layout.is_contiguous() && layout.offset == 0)
        || (product.batch == 1
            && MatrixStrides::of(layout, product.shapes()[2]).is_some_and(is_aligned))
}
