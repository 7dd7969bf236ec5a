//! Attention that the target has a kernel for.

use super::{Lowering, View};
use crate::DType;
use crate::graph::{AttentionOptions, Node, Op};
use crate::layout::Layout;
use crate::passes::flow::{Read, ValueId, Work};
use crate::passes::operands::{HeadOrder, attention_problem, head_strides};
use crate::plan::AttentionProblem;

impl Lowering<'_> {
    pub(super) fn attention(&mut self, options: AttentionOptions, node: &Node) -> View {
        let nodes = &self.graph.nodes;
        let problem = attention_problem(&nodes[node.args[0]], &nodes[node.args[1]], options);
        let (shapes, alignment) = (problem.shapes(), self.head_alignment(&problem));
        let reads: Vec<Read> = (node.args.iter().enumerate())
            .map(|(position, &arg)| {
                self.read_as(arg, |layout| match shapes.get(position) {
                    Some(&shape) => {
                        head_strides(layout, shape, HeadOrder::HeadsFirst, alignment).is_some()
                    }
                    None => layout.is_contiguous() && layout.offset == 0,
                })
            })
            .collect();
        let [queries, keys, values] = shapes.map(|shape| (shape.iter().product(), problem.dtype));
        let (work, parts) = match node.op {
            Op::Attention(_) => (
                Work::Attention(problem),
                vec![queries, (queries.0 / problem.head_size, DType::F32)],
            ),
            _ => (Work::AttentionGrad(problem), vec![queries, keys, values]),
        };
        let view = self.value(work, reads, 0, problem.dtype);
        for (len, dtype) in parts {
            self.value(Work::Part, [view.read.clone()], len, dtype);
        }
        view
    }

    /// Whether `value` is a gradient that the attention kernel can write through `layout`.
    pub(super) fn attention_writes_through(&self, value: ValueId, layout: &Layout) -> bool {
        let Work::Part = self.flow.values[value].work else { return false };
        let op = self.flow.values[value].reads[0].value;
        let Work::AttentionGrad(problem) = &self.flow.values[op].work else { return false };
        let shape = problem.shapes()[value - op - 1];
        head_strides(layout, shape, HeadOrder::PositionsFirst, self.head_alignment(problem))
            .is_some()
    }

    fn head_alignment(&self, problem: &AttentionProblem) -> usize {
        self.limits.attention_alignment.div_ceil(problem.dtype.size())
    }
}
