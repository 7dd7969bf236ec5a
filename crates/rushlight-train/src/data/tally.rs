//! Counts rows for a message about them.

use serde::{Deserialize, Serialize};

/// How many rows something is true of, and where the first is.
#[derive(Default, Deserialize, Serialize)]
pub(crate) struct Tally {
    pub count: usize,
    pub first: String,
}

impl Tally {
    pub(super) fn add(&mut self, place: impl FnOnce() -> String) {
        if self.count == 0 {
            self.first = place();
        }
        self.count += 1;
    }
}
