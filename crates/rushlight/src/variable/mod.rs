//! Variables and parameters: the only things on a device that change.

mod packed;
mod parameter;
mod pending;
mod shares;

use std::fmt;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use rushlight_ir::backend::Buffer;
use rushlight_ir::graph::Op;

use self::packed::Packed;
pub use self::parameter::Parameter;
pub(crate) use self::parameter::{Substitutes, WeakParameter, substituting};
pub(crate) use self::pending::PendingWrite;
pub(crate) use self::shares::Placement;
use self::shares::Whole;
use crate::engine::Engine;
use crate::engine::node::{Data, Kind, Stored, Tracking};
use crate::scope::Scope;
use crate::sharding::Meeting;
use crate::sync::lock;
use crate::{DType, Device, Result, Tensor};

/// What a core's own cache holds between reading it and sending it on.
const PIECE_BYTES: usize = 1 << 20;

/// Memory at a fixed address whose value changes from step to step: a parameter, optimizer state,
/// a cache. A clone is the same variable.
///
/// A tensor taken from a variable keeps its value whatever is assigned later.
///
/// ```
/// # use rushlight::prelude::*;
/// # let device = Device::cpu()?;
/// let total = Variable::new(&Tensor::zeros([2], DType::F32, &device))?;
/// let before = total.tensor();
/// total.assign(&(total.tensor() + 1.5));
/// assert_eq!(total.tensor().to_vec::<f32>()?, [1.5, 1.5]);
/// assert_eq!(before.to_vec::<f32>()?, [0.0, 0.0]);
/// # Ok::<(), rushlight::Error>(())
/// ```
#[derive(Clone)]
pub struct Variable(Arc<Shared>);

/// Tells variables apart, for as long as the process runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct VariableId(u64);

pub(crate) struct Shared {
    id: VariableId,
    trainable: AtomicBool,
    /// Whether it was made [on the host](crate::on_host), where whatever replaces it goes too.
    prefers_host: bool,
    state: Mutex<State>,
}

struct State {
    buffer: Buffer,
    /// The version that the buffer holds.
    stored: Tensor,
    /// The version that the next flush writes.
    assigned: Option<Tensor>,
    /// Whether the device's list of assigned variables has this one.
    is_listed: bool,
    /// The same value in the type that autocast asked for.
    narrow_copy: Option<Variable>,
    /// The value in four or eight bits. The buffer is then empty, and `stored` tells only the type and the device.
    packed: Option<Arc<Packed>>,
    placement: Option<Placement>,
    /// Present if the buffer and the versions are only this rank's share.
    whole: Option<Whole>,
}

impl State {
    fn new(engine: &mut Engine, value: &Tensor, prefers_host: bool) -> Result<State> {
        let buffer = engine.allocate_variable(value.0.bytes(), prefers_host)?;
        State::in_buffer(engine, buffer, value)
    }

    fn in_buffer(engine: &mut Engine, buffer: Buffer, value: &Tensor) -> Result<State> {
        let stored = value.alias(Kind::Version, Tracking::Untracked);
        if let Some(bytes) = value.host_bytes() {
            engine.upload(&buffer, &bytes)?;
            stored.0.set_stored(Stored { buffer: buffer.clone(), run: 0, is_variable: true });
        } else {
            stored.0.state().data = Some(Data::Reserved(buffer.clone()));
        }
        Ok(State {
            buffer,
            stored,
            assigned: None,
            is_listed: false,
            narrow_copy: None,
            packed: None,
            placement: None,
            whole: None,
        })
    }

    fn shape(&self) -> &[usize] {
        match (&self.packed, &self.whole) {
            (Some(packed), _) => packed.shape(),
            (_, Some(whole)) => &whole.shape,
            _ => self.stored.shape(),
        }
    }

    /// Whether the buffer holds the value, and no tensor stands for that.
    fn is_unseen(&self) -> bool {
        self.packed.is_none() && self.assigned.is_none() && Arc::strong_count(&self.stored.0) == 1
    }

    fn current(&self) -> &Tensor {
        self.assigned.as_ref().unwrap_or(&self.stored)
    }
}

impl Drop for State {
    fn drop(&mut self) {
        self.stored.device().shared().moves.fetch_add(1, Ordering::Relaxed);
    }
}

impl Variable {
    /// A variable that starts as `value`. Its memory is taken now; `value` is computed when first needed.
    pub fn new(value: &Tensor) -> Result<Variable> {
        Variable::placed(value, None)
    }

    fn with_state(state: State, prefers_host: bool) -> Variable {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let id = VariableId(NEXT_ID.fetch_add(1, Ordering::Relaxed));
        let (trainable, state) = (AtomicBool::new(false), Mutex::new(state));
        Variable(Arc::new(Shared { id, trainable, prefers_host, state }))
    }

    /// The current value, with all assignments so far.
    #[track_caller]
    pub fn tensor(&self) -> Tensor {
        let state = self.state();
        let (current, packed) = (state.current().clone(), state.packed.clone());
        let is_share = state.whole.is_some();
        drop(state);
        match packed {
            Some(packed) => packed.decode().to(current.dtype()),
            None if is_share => self.whole_of(current),
            None => current,
        }
    }

    /// Records that the variable takes `value`. The next flush writes it; no gradient flows through.
    ///
    /// If that flush fails to compile or to allocate, the variable keeps its earlier value.
    ///
    /// # Panics
    /// If `value` has another shape, type or device, or if the variable is packed.
    #[track_caller]
    pub fn assign(&self, value: &Tensor) {
        self.check_fits(value);
        let version = self.own_part(value).alias(Kind::Version, Tracking::Untracked);
        self.assign_locked(&mut self.state(), version);
    }

    /// Assigns `new` where `gate` is true. The choice is itself the version, which spares an optimizer
    /// a node for each write.
    #[track_caller]
    pub(crate) fn assign_if(&self, gate: &Tensor, new: &Tensor) {
        self.check_fits(new);
        let new = self.own_part(new);
        let mut state = self.state();
        let version = untracked(Op::Select, &[gate, &new, state.current()], new.dtype());
        self.assign_locked(&mut state, version);
    }

    #[track_caller]
    fn assign_locked(&self, state: &mut State, version: Tensor) {
        assert!(state.packed.is_none(), "assign: a packed parameter can only be loaded");
        if let Some(copy) = &state.narrow_copy {
            let narrow = untracked(Op::Cast, &[&version], copy.dtype());
            copy.assign_locked(&mut copy.state(), narrow);
        }
        if !std::mem::replace(&mut state.is_listed, true) {
            lock(&version.device().shared().assigned).push(Arc::downgrade(&self.0));
        }
        state.assigned = Some(version);
    }

    /// Gives the variable `value` now, so that the host need not keep it.
    ///
    /// # Panics
    /// If `value` has another shape, type or device.
    #[track_caller]
    pub fn load(&self, value: &Tensor) -> Result<()> {
        self.check_fits(value);
        if self.state().packed.is_some() {
            self.replace(&Tensor::zeros(value.shape(), value.dtype(), value.device()))?;
        }
        let value = &self.own_part(value);
        let mut engine = value.device().engine();
        let mut state = self.state();
        if state.is_unseen() && value.host_bytes().is_some() {
            let mut loaded = State::in_buffer(&mut engine, state.buffer.clone(), value)?;
            (loaded.placement, loaded.whole) = (state.placement.take(), state.whole.take());
            *state = loaded;
            return Ok(());
        }
        // Dropping the copy spares computing a first value only to overwrite it.
        state.narrow_copy = None;
        self.assign_locked(&mut state, value.alias(Kind::Version, Tracking::Untracked));
        drop((state, engine));
        value.device().flush()
    }

    /// [`load`](Self::load) from the little-endian bytes of its [own range](Self::own_range). They come
    /// in pieces, so that the host never holds the whole.
    ///
    /// `read` fills each piece in turn, with a whole number of elements. Other threads may load other
    /// variables meanwhile. After an error, the values are undefined.
    pub fn load_own_from(&self, mut read: impl FnMut(&mut [u8]) -> Result<()>) -> Result<()> {
        let (device, dtype) = (self.device(), self.dtype());
        if !self.state().is_unseen() {
            self.replace(&Tensor::zeros(self.shape(), dtype, &device))?;
        }
        let zeros = self.state().stored.zeros_like();
        let (buffer, bytes) = (self.state().buffer.clone(), zeros.0.bytes());
        let (mut piece, own) =
            (vec![0; bytes.min(PIECE_BYTES)], self.own_range().len() * dtype.size());
        for offset in (0..bytes).step_by(PIECE_BYTES) {
            let piece = &mut piece[..PIECE_BYTES.min(bytes - offset)];
            let (values, padding) = piece.split_at_mut(piece.len().min(own.saturating_sub(offset)));
            padding.fill(0);
            read(values)?;
            device.engine().upload_at(&buffer, offset, piece)?;
        }
        let stored = zeros.alias(Kind::Version, Tracking::Untracked);
        stored.0.set_stored(Stored { buffer, run: 0, is_variable: true });
        let _no_flush_meanwhile = device.engine();
        let mut state = self.state();
        (state.stored, state.narrow_copy) = (stored, None);
        Ok(())
    }

    /// Moves the variable to new memory that holds `value`, of any shape, type and device. On another
    /// device, a sharded one is whole.
    pub fn replace(&self, value: &Tensor) -> Result<()> {
        let old_device = self.device();
        let placement = if old_device == *value.device() { self.placement() } else { None };
        let state = State::placed(value, self.0.prefers_host, placement)?;
        let _no_flush_meanwhile = old_device.engine();
        *self.state() = state;
        Ok(())
    }

    /// What tells this variable from others.
    pub fn id(&self) -> VariableId {
        self.0.id
    }

    /// The sizes of its dimensions.
    pub fn shape(&self) -> Vec<usize> {
        self.state().shape().to_vec()
    }

    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.state().stored.dtype()
    }

    /// The device that holds it.
    pub fn device(&self) -> Device {
        self.state().stored.device().clone()
    }

    /// Its memory, with that of its narrow copy or its packed parts.
    pub(crate) fn buffers(&self) -> Vec<Buffer> {
        let state = self.state();
        let copies = state.narrow_copy.iter().flat_map(Variable::buffers);
        let parts = state.packed.iter().flat_map(|it| it.variables()).flat_map(Variable::buffers);
        copies.chain(parts).chain([state.buffer.clone()]).collect()
    }

    /// Whether its buffer may change with no assignment being recorded.
    pub(crate) fn is_unseen(&self) -> bool {
        let state = self.state();
        state.is_unseen() && state.narrow_copy.is_none()
    }

    /// Takes note that `run` has made such a change.
    pub(crate) fn was_overwritten(&self, run: u64) {
        let state = self.state();
        state.stored.0.set_stored(Stored { buffer: state.buffer.clone(), run, is_variable: true });
    }

    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.0.state)
    }

    #[track_caller]
    fn check_fits(&self, value: &Tensor) {
        let state = self.state();
        let current = state.current();
        current.check_same_device("assign", value);
        assert!(
            state.shape() == value.shape() && current.dtype() == value.dtype(),
            "assign: the variable is {} {:?} on {}, but the value is {value:?}",
            current.dtype(),
            state.shape(),
            current.device()
        );
    }

    /// `version` in `dtype` with no cast in the step, unless it is outdated or memory is short.
    #[track_caller]
    pub(crate) fn narrow_copy_of(&self, version: &Tensor, dtype: DType) -> Option<Tensor> {
        if self.state().whole.is_some() {
            return Meeting::again_in(version, dtype);
        }
        let lacks_copy = |state: &State| state.narrow_copy.is_none();
        // The engine's lock comes before a variable's, and only a new copy needs it.
        let needs_engine = lacks_copy(&self.state());
        let mut engine = if needs_engine { Some(version.device().engine()) } else { None };
        let mut state = self.state();
        if !Arc::ptr_eq(&state.current().0, &version.0) {
            return None;
        }
        if let Some(engine) = &mut engine
            && lacks_copy(&state)
        {
            let copy =
                State::new(engine, &untracked(Op::Cast, &[&state.stored], dtype), false).ok()?;
            let copy = Variable::with_state(copy, false);
            if let Some(assigned) = &state.assigned {
                copy.assign(&untracked(Op::Cast, &[assigned], dtype));
            }
            state.narrow_copy = Some(copy);
        }
        state.narrow_copy.as_ref().map(Variable::tensor).filter(|copy| copy.dtype() == dtype)
    }
}

/// An op in the shape of its last argument. It never flushes, so that it can be recorded under a lock.
#[track_caller]
fn untracked(op: Op, args: &[&Tensor], dtype: DType) -> Tensor {
    let _scope = Scope { tracks_gradients: false, ..Scope::current() }.enter();
    Tensor::record_only(op, args, args[args.len() - 1].own_shape(), dtype)
}

impl fmt::Debug for Variable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Variable({:?})", self.tensor())
    }
}
