//! Whom a graph's collectives meet.

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::sharding::{Line, Meeting};

/// The ranks of a graph's collectives, and what its plan does not tell of those.
#[derive(Clone)]
pub(super) struct Party {
    pub line: Arc<Line>,
    pub ranks: usize,
    pub has_other_lines: bool,
    /// The numbers of the sharded variables that they are for.
    pub variables: BTreeSet<u64>,
    /// Whether the graph is itself the comparison of the ranks' plans.
    pub is_comparison: bool,
}

impl Party {
    pub fn of(meeting: &Meeting) -> Party {
        Party {
            line: meeting.line.clone(),
            ranks: meeting.op.ranks,
            has_other_lines: false,
            variables: BTreeSet::new(),
            is_comparison: false,
        }
    }

    pub fn add(&mut self, meeting: &Meeting) {
        self.has_other_lines |= !Arc::ptr_eq(&self.line, &meeting.line);
        self.variables.extend(meeting.variable);
    }
}
