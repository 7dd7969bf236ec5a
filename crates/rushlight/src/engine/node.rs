//! What a tensor handle points to: its data, the recipe for that data, or both.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use rushlight_ir::Literal;
use rushlight_ir::backend::Buffer;
use rushlight_ir::graph::{Op, Source};
use rushlight_ir::layout::Shape;
use smallvec::SmallVec;

use super::lock;
use crate::variable::WeakParameter;
use crate::{DType, Device, Tensor};

pub(crate) struct Node {
    pub shape: Shape,
    pub dtype: DType,
    pub device: Device,
    /// Grows with each node, so sorting by it restores the order of the program.
    pub serial: u64,
    pub source: Source,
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

/// All kinds but `Op` have the value of their one argument.
#[derive(Clone)]
pub(crate) enum Kind {
    Op(Op),
    Detach,
    /// A value of a variable. It comes to stand for the variable's memory once it is written there.
    Version,
    /// A use of a parameter, where gradients end.
    Parameter(WeakParameter),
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
    pub fn create(
        shape: Shape,
        dtype: DType,
        device: &Device,
        source: Source,
        state: State,
    ) -> Tensor {
        static SERIAL: AtomicU64 = AtomicU64::new(0);
        let serial = SERIAL.fetch_add(1, Ordering::Relaxed);
        device.shared().live_nodes.fetch_add(1, Ordering::Relaxed);
        let (device, state) = (device.clone(), Mutex::new(state));
        Tensor(Arc::new(Node { shape, dtype, device, serial, source, state }))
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
        }
    }

    fn take_args(&self) -> SmallVec<[Tensor; 3]> {
        self.state().recipe.take().map(|recipe| recipe.args).unwrap_or_default()
    }
}

impl Drop for Node {
    /// Uses its own stack, since a chain of nodes may be far deeper than the thread's.
    fn drop(&mut self) {
        self.device.shared().live_nodes.fetch_sub(1, Ordering::Relaxed);
        let mut stack = self.take_args();
        while let Some(tensor) = stack.pop() {
            if let Some(node) = Arc::into_inner(tensor.0) {
                stack.extend(node.take_args());
            }
        }
    }
}
