//! The nodes that this thread has recorded since its last event, which that event must follow.

use std::cell::RefCell;
use std::sync::{Arc, Weak};

use rushlight_ir::graph::Op;
use rustc_hash::FxHashSet;

use super::node::{Kind, Node};
use crate::{Device, Tensor};

thread_local! {
    static RECENT: RefCell<Vec<Weak<Node>>> = const { RefCell::new(Vec::new()) };
}

pub(super) fn note(node: &Arc<Node>) {
    // A thread that is ending records no more events.
    let _ = RECENT.try_with(|recent| {
        let mut recent = recent.borrow_mut();
        if recent.len() == recent.capacity() {
            recent.retain(|node| node.strong_count() > 0);
            let alive = recent.len();
            recent.shrink_to(2 * alive + 64);
            recent.reserve(alive + 64);
        }
        recent.push(Arc::downgrade(node));
    });
}

/// Takes the unevaluated tensors of `device` that are held and that no other tensor follows from.
pub(crate) fn take_results(device: &Device) -> Vec<Tensor> {
    let recent = RECENT.try_with(RefCell::take).unwrap_or_default();
    let alive = recent.iter().filter_map(Weak::upgrade).map(Tensor);
    let (mut own, others): (Vec<_>, Vec<_>) = alive.partition(|tensor| tensor.device() == device);
    others.iter().for_each(|tensor| note(&tensor.0));

    let mut used = FxHashSet::default();
    for tensor in &own {
        let state = tensor.0.state();
        used.extend(state.recipe.iter().flat_map(|recipe| &recipe.args).map(|arg| arg.0.serial));
    }
    own.retain(|tensor| !used.contains(&tensor.0.serial));
    own.iter().map(Tensor::behind_aliases).filter(is_work).collect()
}

/// A constant is none, and a variable's value is written by the flush itself.
fn is_work(tensor: &Tensor) -> bool {
    let state = tensor.0.state();
    let kind = state.recipe.as_ref().map(|recipe| &recipe.kind);
    state.data.is_none() && matches!(kind, Some(Kind::Op(op)) if !matches!(op, Op::Const(_)))
}
