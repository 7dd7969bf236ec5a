//! What a step needs to know of the run that it is queued in.

use rushlight_ir::library::{Call, Role};
use rushlight_ir::plan::Place;

use crate::driver::{Address, Stream};

/// The address of a place in the current run.
pub(crate) type Resolve<'a> = &'a dyn Fn(Place) -> Address;

/// Where and on what a step runs.
pub(crate) struct Run<'a> {
    pub resolve: Resolve<'a>,
    pub workspace: Address,
    /// The record of the first index out of range.
    pub fault: Address,
    pub stream: &'a Stream,
}

impl Run<'_> {
    pub fn address(&self, call: &Call, role: Role) -> Address {
        (self.resolve)(call.place(role))
    }

    /// Kernels take 0 for an operand that their op lacks.
    pub fn address_or_zero(&self, call: &Call, role: Role) -> Address {
        call.optional(role).map_or(0, self.resolve)
    }
}
