//! Convolution as a matmul over the unfolded image, for the cases that a target has no kernel for.

use super::builder::Builder;
use super::thin_images;
use super::windows::{Sliding, combine};
use crate::convolution::{ConvolutionProblem, Role, Window};
use crate::graph::{Node, NodeId, Op};
use crate::ops::ReduceOp;
use crate::{DType, Target};

/// The result of `node`, unless the target computes it. The target's reason goes to `fallbacks`.
pub(super) fn expand(
    b: &mut Builder,
    (result, window): (Role, Window),
    (node, args): (&Node, [NodeId; 2]),
    target: &dyn Target,
    fallbacks: &mut Vec<String>,
) -> Option<NodeId> {
    let arg_nodes = args.map(|arg| &b.nodes[arg]);
    if node.numel() == 0 || arg_nodes.iter().any(|arg| arg.numel() == 0) {
        return Some(b.zeros(&node.shape, node.dtype));
    }
    let arg_shapes = arg_nodes.map(|arg| &arg.shape[..]);
    let problem = ConvolutionProblem::of(result, window, node.dtype, &node.shape, arg_shapes);
    let sliding = Sliding { window, image: problem.image, stops: problem.stops() };
    // Windows that tile the image unfold to no more than it, and those of one tap to itself.
    if !sliding.is_tiled() || problem.groups > 1 {
        if let Some(result) = thin_images::widen(b, problem, args, target) {
            return Some(result);
        }
        let cause = target.decline_convolution(&problem)?;
        let reason = format!("convolution unfolds its input: {cause}");
        if !fallbacks.contains(&reason) {
            fallbacks.push(reason);
        }
    }
    let result = Matrices { problem, sliding }.multiply(b, args);
    let result = b.cast(result, node.dtype);
    Some(b.reshape(result, &node.shape))
}

/// A convolution's tensors as a matrix for each group.
struct Matrices {
    problem: ConvolutionProblem,
    sliding: Sliding,
}

impl Matrices {
    fn multiply(&self, b: &mut Builder, [first, second]: [NodeId; 2]) -> NodeId {
        let dtype = self.problem.dtype;
        match self.problem.result {
            Role::Output => {
                let (taps, weight) = (self.unfolded(b, first), self.weight(b, second));
                let weight = b.transpose(weight, 1, 2);
                let output = b.matmul(taps, weight, dtype);
                b.transpose(output, 0, 1)
            }
            Role::Weight => {
                let (taps, output) = (self.unfolded(b, first), self.output(b, second));
                let output = b.transpose(output, 1, 2);
                b.matmul(output, taps, dtype)
            }
            Role::Input => {
                let (weight, output) = (self.weight(b, first), self.output(b, second));
                // Where windows overlap, the taps are terms of a sum that is rounded once.
                let taps = b.matmul(
                    output,
                    weight,
                    if self.sliding.is_tiled() { dtype } else { DType::F32 },
                );
                self.folded(b, taps)
            }
        }
    }

    /// `[groups, filters, filter length]`.
    fn weight(&self, b: &mut Builder, weight: NodeId) -> NodeId {
        let ConvolutionProblem { filters, groups, .. } = self.problem;
        b.reshape(weight, &[groups, filters / groups, self.problem.filter_len()])
    }

    /// `[groups, stops, filters]`.
    fn output(&self, b: &mut Builder, output: NodeId) -> NodeId {
        let ConvolutionProblem { filters, groups, .. } = self.problem;
        let by_stop = b.reshape(output, &[self.problem.all_stops(), groups, filters / groups]);
        b.transpose(by_stop, 0, 1)
    }

    /// `[groups, stops, filter length]`.
    fn unfolded(&self, b: &mut Builder, image: NodeId) -> NodeId {
        let (stops, groups) = (self.problem.all_stops(), self.problem.groups);
        let [taps, depth] = self.filter();
        let pairs = self.sliding.by_stop(b);
        let read = self.sliding.unfold(b, image, (&pairs, &self.sliding.all_taps()), 0.0);
        let read = b.reshape(read, &[stops * taps, groups, depth]);
        let by_group = b.transpose(read, 0, 1);
        b.reshape(by_group, &[groups, stops, taps * depth])
    }

    /// The transpose of [`Matrices::unfolded`].
    fn folded(&self, b: &mut Builder, by_group: NodeId) -> NodeId {
        let ConvolutionProblem { batch, channels, groups, window, .. } = self.problem;
        let ([taps, depth], [down, across]) = (self.filter(), self.sliding.stops);
        let by_group = b.reshape(by_group, &[groups, self.problem.all_stops() * taps, depth]);
        let values = b.transpose(by_group, 0, 1);
        let values =
            b.reshape(values, &[batch, down, across, window[0].size, window[1].size, channels]);
        if self.sliding.is_tiled() {
            return self.sliding.untile(b, values);
        }
        // A gather needs one stride for the channels, and would copy its source for each share.
        let values = if groups > 1 {
            b.node(Op::Cast, &[values], &b.shape(values), DType::F32)
        } else {
            values
        };
        let pairs = self.sliding.by_pixel(b, true);
        let terms = pairs.shares(b).into_iter().map(|share| {
            let (term, exists) = (pairs.gather(b, values, &share), pairs.exist(b, &share));
            b.keep(exists, term, 0.0)
        });
        let terms: Vec<NodeId> = terms.collect();
        combine(b, ReduceOp::Sum, &terms)
    }

    /// The taps of a filter, and its channels.
    fn filter(&self) -> [usize; 2] {
        let depth = self.problem.channels / self.problem.groups;
        [self.problem.filter_len() / depth, depth]
    }
}
