//! Taking locks.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks are taken in this order: engine, variable, the list of assigned variables, node.
/// A caller's panic never leaves one's contents half changed, so poisoning means nothing here.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
