//! Decomposition: replaces composites, pooling and the library ops that the target declines with
//! primitives. A formula computes in f32 and rounds once, as here for a bf16 `x`:
//!
//! ```text
//!                      a = cast(x, f32)
//! y = sigmoid(x)   →   b = 1 / (exp(-a) + 1)
//!                      y = cast(b, bf16)
//! ```

mod attention;
mod builder;
mod composites;
mod convolution;
mod pooling;
mod thin_images;
mod windows;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

pub(super) use self::builder::Builder;
use crate::graph::{Node, NodeId, Op, Source};
use crate::{Graph, Target};

/// The expanded graph, in which no result has two `Part` nodes, and the reasons for its fallbacks.
pub(super) fn expand(graph: &Graph, target: &dyn Target) -> (Graph, Vec<String>) {
    let mut nodes = Vec::with_capacity(graph.nodes.len() * 2);
    let mut renamed: Vec<NodeId> = Vec::with_capacity(graph.nodes.len());
    let mut parts: FxHashMap<(NodeId, usize), NodeId> = FxHashMap::default();
    let mut fallbacks = Vec::new();
    for (id, node) in graph.nodes.iter().enumerate() {
        let args: SmallVec<[NodeId; 3]> = node.args.iter().map(|&arg| renamed[arg]).collect();
        let source = Source { node: id as u32, ..node.source };
        let mut builder = Builder { nodes: &mut nodes, source };
        let unchanged = |builder: &mut Builder| {
            builder.push(Node { args: args.clone(), source, ..node.clone() })
        };
        renamed.push(match node.op {
            Op::Composite(composite) => {
                let result = composites::expand(&mut builder, composite, &args);
                builder.cast(result, node.dtype)
            }
            Op::Part(position) => {
                *parts.entry((node.args[0], position)).or_insert_with(|| unchanged(&mut builder))
            }
            Op::Attention(options) | Op::AttentionGrad(options) => {
                match attention::why_expanded(builder.nodes, &args, options, target) {
                    None => unchanged(&mut builder),
                    Some(reason) => {
                        if !fallbacks.contains(&reason) {
                            fallbacks.push(reason);
                        }
                        let results = match node.op {
                            Op::Attention(_) => attention::forward(&mut builder, &args, options),
                            _ => attention::backward(&mut builder, &args, options),
                        };
                        parts.extend(results.iter().enumerate().map(|(i, &part)| ((id, i), part)));
                        results[0]
                    }
                }
            }
            Op::Convolution(result, ref window) => {
                let (op, operands) = ((result, **window), (node, [args[0], args[1]]));
                convolution::expand(&mut builder, op, operands, target, &mut fallbacks)
                    .unwrap_or_else(|| unchanged(&mut builder))
            }
            Op::Pool(kind, ref window) => {
                let results = pooling::expand(&mut builder, (kind, **window), node, &args);
                parts.extend(results.iter().enumerate().map(|(i, &part)| ((id, i), part)));
                results[0]
            }
            _ => unchanged(&mut builder),
        });
    }
    let mut expanded = Graph {
        nodes,
        inputs: graph.inputs.clone(),
        scalars: graph.scalars,
        outputs: graph.outputs.clone(),
        writes: graph.writes.clone(),
        economy: graph.economy,
    };
    expanded.rename_results(|id| renamed[id]);
    (expanded, fallbacks)
}
