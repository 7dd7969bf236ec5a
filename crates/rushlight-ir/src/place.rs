//! Addresses, which both a plan's steps and the operands of library ops have.

/// One of the buffers of a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[allow(missing_docs)]
pub enum Region {
    Input(usize),
    Output(usize),
    Arena(usize),
    /// Scratch memory on the host, which only copies touch.
    Host,
    /// The run's scalar slots, each at the start of [`crate::plan::SCALAR_SLOT_BYTES`] bytes.
    Scalars,
    /// What a run leaves for the plan's next one, to save it time. No result depends on it.
    Guesses,
}

/// An address: `offset` bytes into a region.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Place {
    pub region: Region,
    pub offset: usize,
}
