//! What the shaders on cooperative matrices share. Those are WGSL's way to tensor cores.

use rushlight_ir::DType;
use rushlight_ir::plan::Place;

use super::job::is_aligned;
use super::template::Template;
use crate::capabilities::Matrices;

/// The halves that a thread fetches at once, and that each staged line is padded by.
pub(super) const OCTET: usize = 8;
/// Tensor cores are taken to be at least this many times as fast as plain arithmetic.
pub(super) const SPEED: u64 = 2;

/// Whether a thread can fetch octets from an f16 tensor with these strides.
pub(super) fn has_octets(place: Place, strides: &[usize]) -> bool {
    is_aligned(place, DType::F16, OCTET, strides)
}

/// A workgroup's subgroups that multiply, and the room that it stages their factors and sums in.
#[derive(Clone, Copy)]
pub(super) struct Workgroup {
    pub matrices: Matrices,
    pub teams: usize,
    pub halves: usize,
    pub floats: usize,
}

impl Workgroup {
    /// Where subgroups turn out narrower, those beyond the teams only help to stage.
    pub fn threads(matrices: Matrices, teams: usize) -> usize {
        teams * matrices.most_lanes.max(32)
    }

    pub fn shared_bytes(&self) -> usize {
        2 * self.halves + 4 * self.floats
    }

    /// The declarations of `cooperative.wgsl`.
    pub fn code(&self) -> String {
        Template::default()
            .set("SIZE", self.matrices.size)
            .set("TEAMS", self.teams)
            .set("THREADS", Workgroup::threads(self.matrices, self.teams))
            .set("HALVES", self.halves)
            .set("FLOATS", self.floats)
            // Metal's are 8 wide, and go only through pointers to single numbers.
            .set("IN_QUADS", self.matrices.size > 8)
            .expand(include_str!("wgsl/cooperative.wgsl"))
    }
}
