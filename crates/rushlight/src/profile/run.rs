//! What the engine tells a profiler of one run.

use rushlight_ir::Graph;
use rushlight_ir::backend::{Buffer, Program};

/// A run that has been submitted.
pub(crate) struct Run<'a> {
    /// What tells its graph from others.
    pub key: u64,
    pub graph: &'a Graph,
    pub program: &'a dyn Program,
    pub inputs: &'a [Buffer],
    /// The bytes of the device's other buffers.
    pub outside_arenas: usize,
}
