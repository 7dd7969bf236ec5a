//! Library ops, each by what it says about its operands.

use super::{Lowering, View};
use crate::graph::{Node, NodeId, Op};
use crate::layout::Layout;
use crate::library::{
    AttentionOptions, AttentionProblem, Collective, Form, GroupedProduct, Library, LibraryOp, Role,
    Sort, Use,
};
use crate::passes::flow::{Map, Read, ValueId, Work};

impl Lowering<'_> {
    pub(super) fn library(&mut self, op: Library, node: &Node) -> View {
        self.library_on(op, &node.args, node)
    }

    /// `op` on `args`, each of which is first copied if its layout does not suit.
    pub(super) fn library_on(&mut self, op: Library, args: &[NodeId], node: &Node) -> View {
        let alignment = self.limits.attention_alignment;
        let (results, arguments): (Vec<_>, Vec<_>) =
            op.operands().into_iter().partition(|operand| operand.usage == Use::Written);
        assert_eq!(arguments.len(), args.len(), "{op} lists other arguments than its node has");
        let mut reads = Vec::with_capacity(args.len());
        for (operand, &arg) in arguments.iter().zip(args) {
            let given = &self.graph.nodes[arg];
            debug_assert_eq!(
                (given.numel(), given.dtype),
                (operand.numel(), operand.dtype),
                "{op}"
            );
            reads.push(match operand.usage {
                Use::Updated if self.is_variable(arg) => self.read(arg),
                Use::Updated => self.place_within(arg, Layout::dense(&operand.shape)),
                _ => self.read_as(arg, |layout| operand.suits(layout, alignment)),
            });
        }
        let has_parts = op.describe(|op| op.has_parts());
        let work = Work::Library(Box::new(op));
        if !has_parts {
            return self.value(work, reads, node.numel(), node.dtype);
        }
        let view = self.value(work, reads, 0, node.dtype);
        for result in results {
            self.value(Work::Part, [view.read.clone()], result.numel(), result.dtype);
        }
        view
    }

    /// It also reads the one before it, which only keeps their order.
    pub(super) fn collective(&mut self, op: Collective, node: &Node) -> View {
        let ([given, len], mut input) = (op.lengths(), self.read(node.args[0]));
        let is_dense = input.layout.is_contiguous() && input.layout.offset == 0;
        let is_slot = matches!(self.flow.values[input.value].work, Work::Scalar(_));
        if !is_dense || is_slot || self.graph.nodes[node.args[0]].dtype != op.dtype {
            input = self.value(Work::Map(Map::Cast), [input], given, op.dtype).read;
        }
        let reads = [input].into_iter().chain(self.collective.take());
        let work = Work::Library(Box::new(Library::Collective(op)));
        let output = self.value(work, reads, len, op.dtype).read;
        let read = Read::whole(output.value, node.numel());
        self.collective = Some(output);
        View { read, is_only_path: false }
    }

    /// Two grouped products over the same groups become one longer sum, which saves storing either.
    pub(super) fn add_to_grouped(
        &mut self,
        sum: NodeId,
        other: NodeId,
        node: &Node,
    ) -> Option<View> {
        let [first, second] = [sum, other].map(|id| &self.graph.nodes[id]);
        let (Op::GroupedProduct(own), Op::GroupedProduct(further)) = (&first.op, &second.op) else {
            return None;
        };
        let folds = first.args[0] == second.args[0]
            && [first, second].iter().all(|it| (&it.shape, it.dtype) == (&node.shape, node.dtype))
            && own.is_turned == further.is_turned
            && further.four_bits.is_none()
            // Back ends choose their kernels by the first.
            && (own.inputs >= further.inputs || own.four_bits.is_some())
            && self.is_last_use(sum)
            && self.is_last_use(other);
        let op = GroupedProduct { further_inputs: further.inputs, ..**own };
        if !folds || op.operands().len() > self.limits.kernel_operands {
            return None;
        }
        let args = [&first.args[..], &second.args[1..]].concat();
        Some(self.library_on(Library::GroupedProduct(op), &args, node))
    }

    /// Whether `node` is all of a variable on the device, which an op may update where it lies.
    fn is_variable(&self, node: NodeId) -> bool {
        let read = self.read(node);
        let Work::Input(input) = self.flow.values[read.value].work else { return false };
        let input = self.graph.inputs[input];
        input.is_variable && !input.on_host && self.flow.is_whole(&read)
    }

    /// Whether `value` is a result that its op can write through the strides of `layout`.
    pub(super) fn library_writes_through(&self, value: ValueId, layout: &Layout) -> bool {
        let Work::Part = self.flow.values[value].work else { return false };
        let Read { value: whole, .. } = self.flow.values[value].reads[0];
        let Work::Library(op) = &self.flow.values[whole].work else { return false };
        let result = op.results().nth(value - whole - 1).expect("each part is a result");
        matches!(result.form, Form::Heads(_))
            && result.suits(layout, self.limits.attention_alignment)
    }

    pub(super) fn attention_problem(
        &self,
        options: AttentionOptions,
        node: &Node,
    ) -> AttentionProblem {
        let [q, k] = [Role::Queries, Role::Keys]
            .map(|role| &self.graph.nodes[*options.argument(role, &node.args)]);
        AttentionProblem::of(&q.shape, &k.shape, q.dtype, options)
    }

    pub(super) fn sort(&mut self, descending: bool, node: &Node) -> View {
        let (keys, last) = (&self.graph.nodes[node.args[0]], node.shape.len() - 1);
        let (cols, kept) = (keys.shape[last], node.shape[last]);
        let sort = Sort { rows: keys.numel() / cols, cols, kept, descending, dtype: keys.dtype };
        self.library(Library::Sort(sort), node)
    }
}
