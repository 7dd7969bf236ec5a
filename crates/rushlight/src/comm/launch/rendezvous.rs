//! What both ways of the start-up exchange over the network start from.

/// The longest message.
pub(super) const MOST_BYTES: usize = 1024;

/// Where rank 0 can be reached, and who is calling.
#[derive(Clone, Debug)]
pub(super) struct Rendezvous {
    pub host: String,
    pub port: u16,
    /// Whether the launcher serves a store there. If not, rank 0 opens the port.
    pub is_store: bool,
    /// What tells this job from others.
    pub token: String,
    pub rank: usize,
    pub size: usize,
}
