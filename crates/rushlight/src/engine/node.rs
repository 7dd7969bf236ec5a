//! What a tensor handle points to: its data, the recipe for that data, or both.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rushlight_ir::Literal;
use rushlight_ir::backend::Buffer;
use rushlight_ir::graph::{Op, Source};
use rushlight_ir::layout::Shape;
use smallvec::SmallVec;

use super::recent;
use crate::autograd::{CustomRule, Region};
use crate::sharding::Meeting;
use crate::sync::lock;
use crate::variable::WeakParameter;
use crate::{DType, Device, Tensor};

static SERIAL: AtomicU64 = AtomicU64::new(0);

pub(crate) struct Node {
    pub shape: Shape,
    pub dtype: DType,
    pub device: Device,
    /// Grows with each node, so sorting by it restores the order of the program.
    pub serial: u64,
    pub source: Source,
    /// Where the latest walk to reach this node put it, which spares walks a hash map.
    pub walk_position: AtomicUsize,
    state: Mutex<State>,
}

#[derive(Default)]
pub(crate) struct State {
    pub data: Option<Data>,
    /// Outlives evaluation only while a backward pass may need it.
    pub recipe: Option<Recipe>,
    pub tracking: Tracking,
    /// The longest chain of unevaluated nodes that ends here.
    pub depth: usize,
}

impl State {
    /// The recipe, unless it has been followed already.
    pub fn pending_recipe(&self) -> Option<&Recipe> {
        match self.data {
            None | Some(Data::Reserved(_)) => self.recipe.as_ref(),
            Some(_) => None,
        }
    }
}

#[derive(Clone)]
pub(crate) enum Data {
    /// A user's number, passed to each run in a slot.
    Scalar(Literal),
    /// Bytes that the first run to need them uploads.
    Host(Arc<Vec<u8>>),
    /// A variable's memory, which the recipe fills when it is first needed.
    Reserved(Buffer),
    Stored(Stored),
}

#[derive(Clone)]
pub(crate) struct Stored {
    pub buffer: Buffer,
    /// The latest run that it depends on and that could have gone wrong, or 0 if there is none.
    pub run: u64,
    pub is_variable: bool,
}

#[derive(Clone)]
pub(crate) struct Recipe {
    pub kind: Kind,
    pub args: SmallVec<[Tensor; 3]>,
}

/// All kinds but `Op` and `Collective` have the value of their first argument.
#[derive(Clone)]
pub(crate) enum Kind {
    Op(Op),
    Collective(Box<Meeting>),
    Detach,
    /// A value of a variable. It comes to stand for the variable's memory once it is written there.
    Version,
    /// A use of a parameter, where gradients end.
    Parameter(WeakParameter),
    /// A tensor that [`Tensor::grad`] can be asked about.
    Watched,
    /// The result of a region, whose nodes a backward pass records again.
    Recomputed(Region),
    /// A result with a gradient rule of the user's. The inputs are its further arguments.
    Custom(CustomRule),
}

/// Ordered so that a result's tracking is the greatest of its arguments'.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Tracking {
    #[default]
    Untracked,
    Tracked,
    /// A backward pass has gone through here, and let go of what another would need.
    Spent,
}

impl Node {
    #[inline(always)]
    pub fn create(
        shape: Shape,
        dtype: DType,
        device: &Device,
        source: Source,
        state: State,
    ) -> Tensor {
        let serial = SERIAL.fetch_add(1, Ordering::Relaxed);
        device.shared().live_nodes.fetch_add(1, Ordering::Relaxed);
        let source =
            if source.backward { source } else { Source { serial: serial as u32, ..source } };
        let is_lazy = state.recipe.is_some();
        let (device, state, walk_position) = (device.clone(), Mutex::new(state), 0.into());
        let node = Arc::new(Node { shape, dtype, device, serial, source, walk_position, state });
        if is_lazy {
            recent::note(&node);
        }
        Tensor(node)
    }

    /// No node from now on has a lower serial.
    pub fn next_serial() -> u64 {
        SERIAL.load(Ordering::Relaxed)
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    pub fn bytes(&self) -> usize {
        self.shape.iter().product::<usize>() * self.dtype.size()
    }

    pub fn set_stored(&self, stored: Stored) {
        let mut state = self.state();
        state.data = Some(Data::Stored(stored));
        state.depth = 0;
        if state.tracking != Tracking::Tracked {
            state.recipe = None;
        }
    }

    pub fn spend(&self) {
        let mut state = self.state();
        state.tracking = Tracking::Spent;
        if state.data.is_some() {
            state.recipe = None;
        } else if let Some(Recipe { kind: kind @ Kind::Custom(_), args }) = &mut state.recipe {
            // A flush would store the tensors that the rule holds.
            *kind = Kind::Detach;
            args.truncate(1);
        }
    }

    /// Lets go of the arguments, moving those that die with this node to `dying`.
    fn release_args(&mut self, dying: &mut SmallVec<[Tensor; 8]>) {
        let state = self.state.get_mut().unwrap_or_else(PoisonError::into_inner);
        let Some(recipe) = &mut state.recipe else { return };
        while let Some(arg) = recipe.args.pop() {
            if Arc::strong_count(&arg.0) == 1 {
                dying.push(arg);
            }
        }
    }
}

impl Drop for Node {
    /// Uses its own stack, since a chain of nodes may be far deeper than the thread's.
    fn drop(&mut self) {
        self.device.shared().live_nodes.fetch_sub(1, Ordering::Relaxed);
        let mut dying = SmallVec::new();
        self.release_args(&mut dying);
        while let Some(tensor) = dying.pop() {
            // `Arc::get_mut` would refuse, since the list of recent nodes holds each weakly.
            if let Some(mut node) = Arc::into_inner(tensor.0) {
                node.release_args(&mut dying);
            }
        }
    }
}
