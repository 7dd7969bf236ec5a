//! Trading arithmetic for memory: a backward pass that records part of the forward pass again.

use std::borrow::Cow;

use rushlight_ir::graph::{Op, Source};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::Tensor;
use crate::engine::node::{Kind, Node, Recipe, Tracking};
use crate::scope::Scope;

/// Runs `record`, and has the backward pass compute its intermediate results again instead of
/// keeping them: PyTorch's `checkpoint`.
///
/// `record` runs once, so its assignments happen once and its random draws repeat exactly. Only the
/// tensors that it uses from outside, and the positions that its sorts find, stay in memory. Inside another `recompute`, it is computed once
/// more when its own turn comes, so that the outer one need not hold its results.
///
/// ```
/// # use rushlight::prelude::*;
/// # let device = Device::cpu()?;
/// let (up, down) = (Linear::new(8, 32, &device)?, Linear::new(32, 8, &device)?);
/// let x = Tensor::randn([4, 8], &device);
/// let y = recompute(|| &x + down.forward(&up.forward(&x).gelu()));
/// assert!(y.sum().backward().get(up.weight()).is_some());
/// # Ok::<(), rushlight::Error>(())
/// ```
#[track_caller]
pub fn recompute(record: impl FnOnce() -> Tensor) -> Tensor {
    let region = Region { is_block: true, ..Region::begin() };
    region.end(record())
}

/// [`recompute`], but the results of attention are kept. They are small, and on long rows they take
/// much of the time.
#[track_caller]
pub fn recompute_around_attention(record: impl FnOnce() -> Tensor) -> Tensor {
    let region = Region { is_block: true, keeps_attention: true, ..Region::begin() };
    region.end(record())
}

/// [`recompute`] without the closure, which would hide the caller's line.
#[derive(Clone, Copy)]
pub(crate) struct Region {
    /// The serial of its first node.
    since: u64,
    /// False for a few operations within a layer, whose inputs are too many to wait on the host.
    is_block: bool,
    keeps_attention: bool,
}

impl Region {
    pub fn begin() -> Region {
        Region { since: Node::next_serial(), is_block: false, keeps_attention: false }
    }

    #[track_caller]
    pub fn end(&self, result: Tensor) -> Tensor {
        if !result.requires_grad() || result.0.serial < self.since {
            return result;
        }
        result.alias(Kind::Recomputed(*self), Tracking::Tracked)
    }
}

/// The nodes that stand in for those of the region that a backward pass is in, by their serials.
#[derive(Default)]
pub(super) struct Copies(FxHashMap<u64, Tensor>);

impl Copies {
    /// The copy of `tensor`, or itself if it has none.
    pub fn of<'a>(&'a self, tensor: &'a Tensor) -> &'a Tensor {
        self.0.get(&tensor.0.serial).unwrap_or(tensor)
    }

    pub fn of_all<'a>(&self, tensors: &'a [Tensor]) -> Cow<'a, [Tensor]> {
        if self.0.is_empty() {
            return tensors.into();
        }
        tensors.iter().map(|tensor| self.of(tensor).clone()).collect()
    }

    /// Copies the nodes of a region that are behind its `result`. Those that no gradient rule comes
    /// to read are never computed.
    pub fn record(&mut self, result: &Tensor, Region { since, is_block, keeps_attention }: Region) {
        let mut region = Vec::new();
        let mut seen = FxHashSet::default();
        let mut stack = vec![result.clone()];
        while let Some(tensor) = stack.pop() {
            let serial = tensor.0.serial;
            if serial < since || !seen.insert(serial) {
                continue;
            }
            let state = tensor.0.state();
            let is_computed = |recipe: &&Recipe| {
                // A second derivative must reach a watched tensor itself.
                let stays =
                    matches!(recipe.kind, Kind::Version | Kind::Parameter(_) | Kind::Watched);
                // Keys that came out a last bit apart could be sorted into another order.
                let is_sort = matches!(recipe.kind, Kind::Op(Op::ArgSort { .. }));
                !stays && !is_sort && !recipe.args.is_empty()
            };
            if let Some(recipe) = state.pending_recipe().filter(is_computed) {
                stack.extend(recipe.args.iter().cloned());
                if !(keeps_attention && matches!(recipe.kind, Kind::Op(Op::Attention(_)))) {
                    region.push((tensor.clone(), recipe.clone(), state.tracking));
                }
            }
        }
        region.sort_unstable_by_key(|(tensor, ..)| tensor.0.serial);
        for (tensor, Recipe { kind, args }, tracking) in region {
            let source =
                Source { backward: true, recomputed: true, in_block: is_block, ..tensor.0.source };
            let _scope = Scope { gradient_of: Some(source), ..Scope::current() }.enter();
            let recipe = Recipe { kind, args: self.of_all(&args).iter().cloned().collect() };
            self.0.insert(tensor.0.serial, tensor.like(recipe, tracking));
        }
    }
}
