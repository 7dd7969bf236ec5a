//! The parts of a step that a profile tells apart.

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Phase {
    Forward,
    Backward,
    /// What a step records after its backward pass.
    Update,
    /// Between the host and the device.
    Copy,
}

impl Phase {
    pub fn name(self) -> &'static str {
        match self {
            Phase::Forward => "forward",
            Phase::Backward => "backward",
            Phase::Update => "update",
            Phase::Copy => "copy",
        }
    }
}
