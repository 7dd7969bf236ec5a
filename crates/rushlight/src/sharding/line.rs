//! What ties a recorded collective to the communicator that will carry it.

use std::sync::{Arc, Mutex, MutexGuard};

use rushlight_ir::library::Collective;
use rushlight_ir::streams::{Marker, Queue};
use rustc_hash::FxHashSet;

use crate::engine::Engine;
use crate::engine::node::{Kind, Recipe};
use crate::sync::lock;
use crate::{DType, Device, Result, Tensor};

/// A communicator, as plans and checkpoints see it.
pub(crate) trait Carrier: Send + Sync {
    fn device(&self) -> &Device;

    /// Whether its user has asked that ranks compare what they run.
    fn is_checked(&self) -> bool;

    /// Waits until no earlier operation has a use for the engine.
    fn await_turn(&self);

    /// See [`rushlight_ir::library::Peers`], as for the next two.
    fn queue(&self) -> Option<&Queue>;

    fn exchange(&self, op: Collective, input: Vec<u8>) -> Result<Vec<u8>>;

    /// If `op` is given up later, nothing from `run` on can be trusted.
    fn launch(
        &self,
        op: Collective,
        stream_and_addresses: (usize, [u64; 2]),
        run: u64,
        mark: &dyn Fn() -> Result<Arc<dyn Marker>>,
    ) -> Result<()>;
}

/// Its [`Sharding`](super::Sharding) holds it once, and so does each recorded collective.
pub(crate) struct Line {
    /// Planned ranks have none.
    carrier: Option<Box<dyn Carrier>>,
    /// The sequences of collectives that all ranks were seen to have.
    pub agreed: Mutex<FxHashSet<u64>>,
}

impl Line {
    pub fn new(carrier: Option<Box<dyn Carrier>>) -> Arc<Line> {
        let line = Arc::new(Line { carrier, agreed: Mutex::default() });
        if let Some(carrier) = line.carrier() {
            let mut lines = lock(&carrier.device().shared().lines);
            lines.retain(|other| other.strong_count() > 0);
            lines.push(Arc::downgrade(&line));
        }
        line
    }

    pub fn carrier(&self) -> Option<&dyn Carrier> {
        self.carrier.as_deref()
    }
}

/// A recorded collective.
#[derive(Clone)]
pub(crate) struct Meeting {
    pub op: Collective,
    pub line: Arc<Line>,
    /// The number of the sharded variable that it is for, which plans do not depend on.
    pub variable: Option<u64>,
}

impl Meeting {
    /// It never flushes, so that it can be recorded under a lock.
    #[track_caller]
    pub fn record(self, input: &Tensor, shape: &[usize]) -> Tensor {
        let dtype = DType::of_ir(self.op.dtype);
        let (kind, args) =
            (Kind::Collective(Box::new(self)), [input.clone()].into_iter().collect());
        let tracking = input.0.state().tracking;
        input.beside(Recipe { kind, args }, tracking, shape, dtype)
    }

    /// If `whole` is an unevaluated gather, the same gather of a share that is first cast to `dtype`.
    #[track_caller]
    pub fn again_in(whole: &Tensor, dtype: DType) -> Option<Tensor> {
        let recipe = whole.0.state().pending_recipe().cloned()?;
        let Kind::Collective(meeting) = recipe.kind else { return None };
        let op = Collective { dtype: dtype.ir(), ..meeting.op };
        Some(Meeting { op, ..*meeting }.record(&recipe.args[0], whole.shape()))
    }
}

impl Device {
    /// Returns once a flush may run the collectives that are recorded. Those wait behind their
    /// communicator's earlier operations, which in turn would wait for the engine's lock.
    pub(crate) fn await_ranks(&self) {
        let lines = lock(&self.shared().lines);
        let recorded = lines.iter().filter(|line| line.strong_count() > 1);
        let recorded = Vec::from_iter(recorded.filter_map(std::sync::Weak::upgrade));
        drop(lines);
        recorded.iter().filter_map(|line| line.carrier()).for_each(Carrier::await_turn);
    }

    pub(crate) fn engine_for_flush(&self) -> MutexGuard<'_, Engine> {
        self.await_ranks();
        self.engine()
    }
}
