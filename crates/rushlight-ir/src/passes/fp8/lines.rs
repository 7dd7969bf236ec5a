//! Recognizes one matrix in the operands of different steps.

use crate::kernel::Access;
use crate::layout::{Axis, Layout};
use crate::plan::{Narrowing, Place};

/// A matrix as it lies in memory: `lines` runs of `length` elements, `pitch` apart.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Lines {
    pub place: Place,
    pub lines: usize,
    pub length: usize,
    pub pitch: usize,
}

impl Lines {
    pub fn of(&Narrowing { from, lines, length, pitch, .. }: &Narrowing) -> Lines {
        Lines { place: from, lines, length, pitch }
    }

    /// Whether a kernel's operand goes over just these elements, in any order.
    pub fn is_all_of(&self, place: Place, access: &Access) -> bool {
        let mut axes = [&access.rows[..], &access.cols[..]].concat();
        axes.sort_by_key(|axis| std::cmp::Reverse(axis.stride));
        let own = [(self.lines, self.pitch), (self.length, 1)];
        let own = own.into_iter().map(|(size, stride)| Axis { size, stride }).collect();
        let [theirs, own] = [axes.into(), own].map(|axes| Layout { offset: 0, axes }.coalesced());
        place == self.place && theirs == own
    }
}
