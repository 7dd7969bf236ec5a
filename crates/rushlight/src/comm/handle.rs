//! The result of an operation that is under way.

use std::fmt;
use std::sync::{Arc, Mutex};

use super::ledger::Shared;
use crate::Result;
use crate::sync::lock;

/// An operation that has been submitted. It goes on if the handle is dropped.
#[must_use = "an operation's failure is reported by its handle, or by the communicator's next call"]
pub struct Handle<T> {
    pub(super) shared: Arc<Shared>,
    pub(super) ticket: u64,
    pub(super) result: Arc<Mutex<Option<T>>>,
}

impl<T> Handle<T> {
    /// Whether [`Handle::wait`] would return at once. This never waits.
    pub fn is_complete(&self) -> bool {
        self.shared.retire();
        let ledger = self.shared.ledger();
        ledger.is_done(self.ticket) || ledger.usable().is_err()
    }

    /// Waits until the operation has ended, or the communicator has.
    pub fn wait(self) -> Result<T> {
        drop(self.shared.wait_until(|ledger| ledger.is_done(self.ticket))?);
        Ok(self.take())
    }

    /// Waits only until the operation is in the device's stream. Work that uses the result then
    /// waits for it on the device. On the host's memory, this is [`Handle::wait`].
    ///
    /// If the operation fails later, whatever the device has computed from it is unreadable, as is
    /// whatever came of indexing meanwhile. Reading gives the communicator's error.
    pub fn ordered(self) -> Result<T> {
        let mut ledger = self.shared.wait_until(|ledger| ledger.worked >= self.ticket)?;
        if !ledger.is_done(self.ticket) {
            ledger.usable()?;
        }
        for operation in ledger.in_flight.iter_mut().filter(|it| it.ticket == self.ticket) {
            operation.is_handed_on = operation.has_output;
        }
        drop(ledger);
        Ok(self.take())
    }

    /// [`Handle::ordered`] for a caller who shows nobody the result before the operation has ended.
    pub(super) fn queued(self) -> Result<T> {
        drop(self.shared.wait_until(|ledger| ledger.worked >= self.ticket)?);
        Ok(self.take())
    }

    fn take(self) -> T {
        lock(&self.result).take().expect("a job that has run has left its result")
    }
}

impl<T> fmt::Debug for Handle<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Handle(operation {} of communicator {})", self.ticket, self.shared.id)
    }
}
