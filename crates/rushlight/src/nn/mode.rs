//! Training and evaluation modes.

use super::Flag;

/// A field through which a module learns of [`train`](super::Module::train) and
/// [`eval`](super::Module::eval). It starts in training mode and is not saved. A clone is the same
/// mode.
#[derive(Clone, Debug, Default)]
pub struct Mode {
    evaluating: Flag,
}

impl Mode {
    /// Training mode.
    pub fn new() -> Mode {
        Mode::default()
    }

    /// Whether the module is in training mode.
    pub fn is_training(&self) -> bool {
        !self.evaluating.get()
    }

    pub(super) fn set_training(&self, training: bool) {
        self.evaluating.set(!training);
    }
}

/// Gives each module its own earlier mode back when dropped, also during a panic.
#[derive(Debug)]
#[must_use = "evaluation mode ends when the guard is dropped"]
pub struct EvalGuard {
    earlier: Vec<(Mode, bool)>,
}

impl EvalGuard {
    pub(super) fn new(modes: &[&Mode]) -> EvalGuard {
        // A mode may be listed twice, so all are read before any is changed.
        let earlier = modes.iter().map(|&mode| (mode.clone(), mode.is_training())).collect();
        modes.iter().for_each(|mode| mode.set_training(false));
        EvalGuard { earlier }
    }
}

impl Drop for EvalGuard {
    fn drop(&mut self) {
        for (mode, training) in &self.earlier {
            mode.set_training(*training);
        }
    }
}
