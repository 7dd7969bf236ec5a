//! Lowering: turns a graph of primitives into a [`Flow`].
//!
//! A view becomes the layout of a read, so it costs nothing. A matmul takes in the transposes and
//! the additions around it, and the parts of a concatenation are written straight into it.
//!
//! ```text
//! t = transpose(w)
//! p = matmul(x, t)       →   y = matmul(x, w read by columns, bias b)
//! y = p + broadcast(b)
//! z = exp(slice(y))          z = exp(y read from an offset)
//! ```

mod indexing;
mod library;
mod matmul;
mod reduce;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::flow::{Flow, Home, Map, Read, Value, ValueId, Work};
use crate::backend::Limits;
use crate::convolution::ConvolutionProblem;
use crate::graph::{Node, NodeId, Op, Source};
use crate::layout::Layout;
use crate::library::Library;
use crate::ops::BinaryOp;
use crate::{DType, Graph, Literal};

pub(super) fn lower(graph: &Graph, limits: &Limits, largest_product: usize) -> Flow {
    let mut lowering = Lowering {
        graph,
        limits,
        largest_product,
        flow: Flow::default(),
        uses: uses(graph),
        views: vec![None; graph.nodes.len()],
        inputs: FxHashMap::default(),
        collective: None,
        source: Source::caller(),
    };
    for (id, node) in graph.nodes.iter().enumerate() {
        if lowering.uses[id] > 0 && node.numel() > 0 {
            lowering.source = node.source;
            lowering.views[id] = Some(lowering.node(node));
        }
    }
    for write in &graph.writes {
        lowering.settle(write.value, Home::Variable(write.input));
    }
    for (position, &output) in graph.outputs.iter().enumerate() {
        lowering.settle(output, Home::Output(position));
    }
    lowering.flow
}

/// For each node, how many live nodes and results use it.
fn uses(graph: &Graph) -> Vec<usize> {
    let mut uses = vec![0; graph.nodes.len()];
    graph.results().for_each(|root| uses[root] += 1);
    for (id, node) in graph.nodes.iter().enumerate().rev() {
        if uses[id] > 0 && node.numel() > 0 {
            node.args.iter().for_each(|&arg| uses[arg] += 1);
        }
    }
    uses
}

struct Lowering<'a> {
    graph: &'a Graph,
    limits: &'a Limits,
    largest_product: usize,
    flow: Flow,
    uses: Vec<usize>,
    /// `None` for a node that is empty or unused.
    views: Vec<Option<View>>,
    inputs: FxHashMap<usize, View>,
    /// The result of the latest collective.
    collective: Option<Read>,
    source: Source,
}

/// Where a node's elements are, in row-major order.
#[derive(Clone)]
struct View {
    read: Read,
    /// Whether every use of the value goes through this node.
    is_only_path: bool,
}

impl Lowering<'_> {
    fn node(&mut self, node: &Node) -> View {
        let graph = self.graph;
        let of_argument = || Layout::dense(&graph.nodes[node.args[0]].shape);
        match &node.op {
            Op::Input(input) => self.input(*input, node),
            Op::Scalar(slot) => self.value(Work::Scalar(*slot), [], 1, node.dtype),
            Op::Const(literal) => self.map(Map::Const(*literal), node),
            Op::Iota => self.index(node.numel(), node.dtype),
            Op::Unary(op) => self.map(Map::Unary(*op), node),
            Op::Binary(BinaryOp::Add) => self.add(node),
            Op::Binary(op) => self.map(Map::Binary(*op), node),
            Op::Select => self.map(Map::Select, node),
            Op::Cast => self.widened_matmul(node).unwrap_or_else(|| self.map(Map::Cast, node)),
            Op::CheckIndex(limit) => self.map(Map::CheckIndex(*limit), node),
            Op::Random => self.random(node),
            Op::Reshape => self.view(node.args[0], &of_argument()),
            Op::Broadcast => self.view(node.args[0], &of_argument().broadcast(&node.shape)),
            Op::Slice { axis, start } => {
                self.view(node.args[0], &of_argument().sliced(*axis, *start, node.shape[*axis]))
            }
            Op::Permute(order) => (self.transposed_matmul(node.args[0], order))
                .unwrap_or_else(|| self.view(node.args[0], &of_argument().permuted(order))),
            Op::Reduce(op) => self.reduce(*op, node),
            Op::Concat(axis) => self.concat(*axis, node),
            Op::Gather(axis) => self.gather(*axis, node),
            Op::IndexAdd => self.index_add(node.args[0], node),
            Op::PutRows => self.put_rows(node),
            Op::PagedAttention(op) => self.library(Library::PagedAttention(**op), node),
            Op::PackedProduct(op) => self.library(Library::PackedProduct(**op), node),
            Op::GroupedProduct(op) => self.library(Library::GroupedProduct(**op), node),
            Op::GroupedOuter(op) => self.library(Library::GroupedOuter(**op), node),
            Op::DeltaRule(op) => self.library(Library::DeltaRule(**op), node),
            Op::DeltaRuleGrad(op) => self.library(Library::DeltaRuleGrad(**op), node),
            Op::DeltaSteps(op) => self.library(Library::DeltaSteps(**op), node),
            Op::Collective(op) => self.collective(*op, node),
            Op::ArgSort { descending } => self.sort(*descending, node),
            Op::Custom(kernel) => self.library(Library::Custom(kernel.clone()), node),
            Op::Matmul => self.matmul(node),
            Op::Convolution(result, window) => {
                let args = [0, 1].map(|arg| &graph.nodes[node.args[arg]].shape[..]);
                let problem =
                    ConvolutionProblem::of(*result, **window, node.dtype, &node.shape, args);
                self.library(Library::Convolution(problem), node)
            }
            Op::Attention(options) => {
                self.library(Library::Attention(self.attention_problem(*options, node)), node)
            }
            Op::AttentionGrad(options) => {
                self.library(Library::AttentionGrad(self.attention_problem(*options, node)), node)
            }
            Op::Part(position) => {
                let part = self.read(node.args[0]).value + 1 + position;
                View { read: Read::whole(part, node.numel()), is_only_path: true }
            }
            Op::Composite(_) | Op::Pool(..) => unreachable!("these have been expanded"),
        }
    }

    /// An input is one value however many nodes name it, so that a write can wait for all its reads.
    fn input(&mut self, input: usize, node: &Node) -> View {
        if !self.inputs.contains_key(&input) {
            let view = self.value(Work::Input(input), [], node.numel(), node.dtype);
            self.inputs.insert(input, View { is_only_path: false, ..view });
        }
        self.inputs[&input].clone()
    }

    fn add(&mut self, node: &Node) -> View {
        let (a, b) = (node.args[0], node.args[1]);
        let folded = [(a, b), (b, a)].into_iter().find_map(|(sum, other)| {
            (self.add_to_matmul(sum, other, node))
                .or_else(|| self.add_to_index_add(sum, other, node))
                .or_else(|| self.add_to_grouped(sum, other, node))
        });
        folded.unwrap_or_else(|| self.map(Map::Binary(BinaryOp::Add), node))
    }

    fn map(&mut self, map: Map, node: &Node) -> View {
        let reads: SmallVec<[Read; 3]> =
            node.args.iter().map(|&arg| self.broadcast(arg, &node.shape)).collect();
        self.value(Work::Map(map), reads, node.numel(), node.dtype)
    }

    fn index(&mut self, len: usize, dtype: DType) -> View {
        self.value(Work::Map(Map::Index(Layout::dense(&[len]).coalesced())), [], len, dtype)
    }

    fn random(&mut self, node: &Node) -> View {
        let (len, runs) = (node.numel(), self.graph.nodes[node.args[0]].numel());
        let shape = [runs, len / runs];
        let key = self.view(node.args[0], &Layout::dense(&[runs, 1]).broadcast(&shape)).read;
        let within_run = Map::Index(Layout::dense(&shape[1..]).broadcast(&shape).coalesced());
        let index = self.value(Work::Map(within_run), [], len, DType::I64).read;
        self.value(Work::Map(Map::Random), [key, index], len, node.dtype)
    }

    fn filled(&mut self, value: f64, node: &Node) -> View {
        let constant = Map::Const(Literal::of(value, node.dtype));
        self.value(Work::Map(constant), [], node.numel(), node.dtype)
    }

    fn value(
        &mut self,
        work: Work,
        reads: impl IntoIterator<Item = Read>,
        len: usize,
        dtype: DType,
    ) -> View {
        let reads = reads.into_iter().collect();
        let value = Value { work, reads, len, dtype, home: Home::Free, source: self.source };
        View { read: Read::whole(self.flow.push(value), len), is_only_path: true }
    }

    /// A dense copy of what `read` reads.
    fn copy(&mut self, read: Read) -> Read {
        let (len, dtype) = (read.layout.len(), self.flow.values[read.value].dtype);
        self.value(Work::Map(Map::Cast), [read], len, dtype).read
    }

    fn read(&self, node: NodeId) -> Read {
        self.views[node].as_ref().expect("the argument is not empty").read.clone()
    }

    /// The node's elements in a layout that `suits` accepts, as it must a dense one.
    fn read_as(&mut self, node: NodeId, suits: impl Fn(&Layout) -> bool) -> Read {
        if !suits(&self.read(node).layout) {
            let read = self.copy(self.read(node));
            self.views[node] = Some(View { read, is_only_path: true });
        }
        self.read(node)
    }

    /// The node's elements at the row-major indices that `indices` gives.
    fn view(&mut self, node: NodeId, indices: &Layout) -> View {
        let Read { value, layout } = self.read_as(node, |layout| layout.after(indices).is_some());
        let layout = layout.after(indices).expect("any view of a dense layout is strided");
        View { read: Read { value, layout }, is_only_path: self.is_last_use(node) }
    }

    fn broadcast(&mut self, node: NodeId, shape: &[usize]) -> Read {
        self.view(node, &Layout::dense(&self.graph.nodes[node].shape).broadcast(shape)).read
    }

    fn is_last_use(&self, node: NodeId) -> bool {
        self.uses[node] == 1 && self.views[node].as_ref().is_some_and(|view| view.is_only_path)
    }

    /// The value that `node` is all of, if the node being lowered is the only one to use it.
    fn owned(&self, node: NodeId) -> Option<ValueId> {
        let read = self.read(node);
        (self.is_last_use(node) && self.flow.is_whole(&read)).then_some(read.value)
    }

    /// Sends a node's elements to an output or a variable.
    fn settle(&mut self, node: NodeId, home: Home) {
        let Some(View { mut read, .. }) = self.views[node].clone() else { return };
        let (value, is_whole) = (&self.flow.values[read.value], self.flow.is_whole(&read));
        if is_whole && matches!(value.work, Work::Input(input) if home == Home::Variable(input)) {
            return;
        }
        if !is_whole || value.is_leaf() || value.home != Home::Free {
            self.source = self.graph.nodes[node].source;
            read = self.copy(read);
        }
        self.flow.values[read.value].home = home;
    }
}
