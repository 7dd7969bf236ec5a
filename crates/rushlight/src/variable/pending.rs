//! Assignments on their way into a variable's memory.

use std::sync::{Arc, Weak};

use rushlight_ir::backend::Buffer;

use super::{State, Variable};
use crate::engine::node::Stored;
use crate::sync::lock;
use crate::{Device, Tensor};

/// An assignment that a flush is carrying out.
pub(crate) struct PendingWrite {
    pub variable: Variable,
    pub buffer: Buffer,
    pub old: Tensor,
    pub new: Tensor,
}

impl PendingWrite {
    /// Takes the assignments that have been recorded on `device`, each variable once.
    pub fn drain(device: &Device) -> Vec<PendingWrite> {
        let assigned = std::mem::take(&mut *lock(&device.shared().assigned));
        let mut seen = rustc_hash::FxHashSet::default();
        let variables = assigned.iter().filter_map(Weak::upgrade).filter(|v| seen.insert(v.id));
        let writes = variables.map(Variable).filter_map(|variable| {
            let mut state = variable.state();
            state.is_listed = false;
            let new = state.assigned.clone().filter(|new| new.device() == device)?;
            let (buffer, old) = (state.buffer.clone(), state.stored.clone());
            drop(state);
            Some(PendingWrite { variable, buffer, old, new })
        });
        writes.collect()
    }

    pub fn commit(&self, run: u64) {
        self.new.0.set_stored(Stored { buffer: self.buffer.clone(), run, is_variable: true });
        let mut state = self.variable.state();
        state.stored = self.new.clone();
        self.forget(&mut state);
    }

    pub fn abandon(&self) {
        self.forget(&mut self.variable.state());
    }

    fn forget(&self, state: &mut State) {
        // Another thread may have assigned again since the flush began.
        state.assigned.take_if(|assigned| Arc::ptr_eq(&assigned.0, &self.new.0));
    }
}
