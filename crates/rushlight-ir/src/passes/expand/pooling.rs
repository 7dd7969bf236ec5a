//! Pooling, which no target has a kernel for: each result is a few gathers in a fused kernel.

use super::builder::Builder;
use super::windows::{Sliding, combine};
use crate::DType;
use crate::convolution::{Pooling, Window, tap_type};
use crate::graph::{Node, NodeId, Op};
use crate::ops::BinaryOp::{Eq, Ne, Or};
use crate::ops::ReduceOp;

/// The results of `node`.
pub(super) fn expand(
    b: &mut Builder,
    (kind, window): (Pooling, Window),
    node: &Node,
    args: &[NodeId],
) -> Vec<NodeId> {
    let dtypes = [node.dtype, tap_type(&window)];
    if node.numel() == 0 {
        return dtypes.map(|dtype| b.zeros(&node.shape, dtype)).into();
    }
    let [from, to] = [&b.shape(args[0]), &node.shape].map(|shape| [shape[1], shape[2]]);
    let (x, chosen) = (args[0], args.get(1).copied());
    let results = match kind {
        Pooling::Max => max(b, Sliding { window, image: from, stops: to }, x),
        Pooling::Sum => vec![sum(b, Sliding { window, image: from, stops: to }, x, chosen)],
        Pooling::Spread => vec![spread(b, Sliding { window, image: to, stops: from }, x, chosen)],
    };
    let finish = |(result, dtype)| {
        let result = b.cast(result, dtype);
        b.reshape(result, &node.shape)
    };
    results.into_iter().zip(dtypes).map(finish).collect()
}

fn max(b: &mut Builder, sliding: Sliding, image: NodeId) -> Vec<NodeId> {
    let pairs = sliding.by_stop(b);
    let shares = pairs.shares(b);
    // Without gaps in the window, a tap outside the image reads one of the window's other pixels.
    let may_repeat = !sliding.is_tiled() && sliding.window.iter().all(|slide| slide.dilation == 1);
    let unfold = |share| {
        let values = if may_repeat {
            pairs.gather(b, image, share)
        } else {
            sliding.unfold(b, image, (&pairs, share), f64::NEG_INFINITY)
        };
        b.wide(values)
    };
    let values: Vec<NodeId> = shares.iter().map(unfold).collect();
    let greatest = combine(b, ReduceOp::Max, &values);
    let last = sliding.window[0].size * sliding.window[1].size - 1;
    let candidates = shares.iter().zip(values).map(|(share, value)| {
        let (is_equal, is_nan) = (b.binary(Eq, value, greatest), b.binary(Ne, value, value));
        let (attains, mut taps) = (b.binary(Or, is_equal, is_nan), pairs.taps(b, share));
        if !sliding.is_tiled() {
            let exists = pairs.exist(b, share);
            taps = b.keep(exists, taps, last as f64);
        }
        b.keep(attains, taps, last as f64)
    });
    let candidates: Vec<NodeId> = candidates.collect();
    vec![greatest, combine(b, ReduceOp::Min, &candidates)]
}

fn sum(b: &mut Builder, sliding: Sliding, image: NodeId, chosen: Option<NodeId>) -> NodeId {
    let pairs = sliding.by_stop(b);
    let chosen = chosen.map(|chosen| for_all_taps(b, chosen));
    let terms = pairs.shares(b).into_iter().map(|share| {
        let values = sliding.unfold(b, image, (&pairs, &share), 0.0);
        let (values, taps) = (b.wide(values), pairs.taps(b, &share));
        where_chosen(b, values, taps, chosen)
    });
    let terms: Vec<NodeId> = terms.collect();
    combine(b, ReduceOp::Sum, &terms)
}

fn spread(b: &mut Builder, sliding: Sliding, stops: NodeId, chosen: Option<NodeId>) -> NodeId {
    if sliding.is_tiled() {
        let [down, across] = sliding.window.map(|slide| slide.size);
        let values = for_all_taps(b, stops);
        let mut shape = b.shape(values);
        (shape[3], shape[4]) = (down, across);
        let values = b.node(Op::Broadcast, &[values], &shape, b.dtype(values));
        let taps = b.node(Op::Iota, &[], &[down, across, 1], DType::I32);
        let chosen = chosen.map(|chosen| for_all_taps(b, chosen));
        let values = where_chosen(b, values, taps, chosen);
        return sliding.untile(b, values);
    }
    let pairs = sliding.by_pixel(b, false);
    let terms = pairs.shares(b).into_iter().map(|share| {
        let (values, exists) = (pairs.gather(b, stops, &share), pairs.exist(b, &share));
        let (values, taps) = (b.wide(values), pairs.taps(b, &share));
        // No tap has a negative number, so the comparison covers the pairs that do not exist.
        let Some(chosen) = chosen else { return b.keep(exists, values, 0.0) };
        let (chosen, taps) = (pairs.gather(b, chosen, &share), b.keep(exists, taps, -1.0));
        where_chosen(b, values, taps, Some(chosen))
    });
    let terms: Vec<NodeId> = terms.collect();
    combine(b, ReduceOp::Sum, &terms)
}

/// A value of each stop, in a shape that broadcasts over the taps.
fn for_all_taps(b: &mut Builder, stops: NodeId) -> NodeId {
    let shape = b.shape(stops);
    b.reshape(stops, &[shape[0], shape[1], shape[2], 1, 1, shape[3]])
}

fn where_chosen(b: &mut Builder, values: NodeId, taps: NodeId, chosen: Option<NodeId>) -> NodeId {
    let Some(chosen) = chosen else { return values };
    let is_chosen = b.binary(Eq, taps, chosen);
    b.keep(is_chosen, values, 0.0)
}
