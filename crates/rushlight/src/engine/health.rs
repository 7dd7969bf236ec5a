//! Which runs can be trusted. The host hears of a fault only at a later read, so every run since
//! the last clean read that checked an index is then in doubt, with all that follows from it.

use std::ops::RangeInclusive;
use std::sync::{Arc, Mutex};

use crate::sync::lock;
use crate::{Error, Result};

/// Transfers between ranks that were given up after their results had been handed on, by run. They
/// are reported without the engine's lock, whose holder may be waiting for that very transfer.
pub(crate) type Reports = Arc<Mutex<Vec<(u64, Error)>>>;

#[derive(Default)]
pub(crate) struct Health {
    latest_run: u64,
    /// Every run up to this one is either known to be good or listed as failed.
    settled: u64,
    /// Downloads queued before this many faults were cleared report an old fault.
    faults_cleared: u64,
    failed: Vec<(RangeInclusive<u64>, Error)>,
    pub reports: Reports,
    /// The runs that may have used what such a transfer left.
    after_lost_transfers: Vec<(RangeInclusive<u64>, Error)>,
}

/// The moment at which a download was queued.
#[derive(Clone, Copy)]
pub(crate) struct Mark {
    latest_run: u64,
    faults_cleared: u64,
}

impl Health {
    pub fn next_run(&mut self) -> u64 {
        self.latest_run += 1;
        self.latest_run
    }

    pub fn mark(&self) -> Mark {
        Mark { latest_run: self.latest_run, faults_cleared: self.faults_cleared }
    }

    /// Fails if what `run` wrote must not be used.
    pub fn check(&self, run: u64) -> Result<()> {
        outside(&self.failed, run).and_then(|()| outside(&self.after_lost_transfers, run))
    }

    /// Must not come between checking a run's inputs and numbering it.
    pub fn take_reports(&mut self) {
        for (run, error) in lock(&self.reports).drain(..) {
            self.after_lost_transfers.push((run..=self.latest_run, error));
            // Later marks lie outside the range.
            self.latest_run += 1;
        }
    }

    /// Fails if a download that was queued at `mark` may hold what a lost transfer left.
    pub fn check_transfers(&mut self, mark: Mark) -> Result<()> {
        self.take_reports();
        outside(&self.after_lost_transfers, mark.latest_run)
    }

    pub fn launch_failed(&mut self, run: u64, error: Error) {
        self.failed.push((run..=run, error));
    }

    pub fn was_clean_at(&mut self, mark: Mark) {
        self.settled = self.settled.max(mark.latest_run);
    }

    /// Returns whether the fault is news, in which case the caller clears it on the device.
    pub fn had_fault_at(&mut self, mark: Mark, error: Error) -> bool {
        let is_news = mark.faults_cleared == self.faults_cleared;
        if is_news {
            self.failed.push((self.settled + 1..=self.latest_run, error));
            self.settled = self.latest_run;
            self.faults_cleared += 1;
        }
        is_news
    }
}

fn outside(failed: &[(RangeInclusive<u64>, Error)], run: u64) -> Result<()> {
    match failed.iter().find(|(runs, _)| runs.contains(&run)) {
        Some((_, error)) => Err(error.clone()),
        None => Ok(()),
    }
}
