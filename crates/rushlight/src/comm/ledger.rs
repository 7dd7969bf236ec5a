//! A communicator's state machine and its account of operations, shared by all its threads.
//!
//! The ledger's lock is never held during a call to a transport, a device or a callback, so a
//! failure can always be declared, and wakes everyone who waits.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use rushlight_ir::streams::Marker;

use super::link::Link;
use super::{Transport, failure, name_ranks};
use crate::engine::Reports;
use crate::sync::lock;
use crate::{Error, Result, Stream};

/// How often deadlines and the transport are checked.
pub(super) const TICK: Duration = Duration::from_millis(20);
/// How often a waiter asks the device whether a queued operation has ended.
const POLL: Duration = Duration::from_micros(50);
/// Once the program has been asked to stop, an operation is stuck if it takes this much longer than
/// twice the usual.
const INTERRUPTED_SLACK: Duration = Duration::from_millis(1500);
/// A wait of this length is then reported at once, since `mpirun` kills a second after it asks.
const NOTABLE_WAIT: Duration = Duration::from_millis(800);
/// A longer gap between two checks means that this process was suspended.
const SUSPENSION: Duration = Duration::from_secs(1);
/// What is left of a long wait after each further operation.
const MEMORY: f64 = 0.998;

/// Where a communicator is in its life. It only ever moves down this list.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum State {
    /// Nothing has been started.
    NotCreated,
    /// The ranks are connecting. Operations may be submitted already.
    Creating,
    /// A first transfer among all ranks has succeeded.
    Ready,
    /// Every call returns the first error.
    Failed,
    /// It has been closed or dropped.
    Destroyed,
}

pub(super) type Callback = Box<dyn FnOnce(Result<()>) + Send>;

type Work = Box<dyn FnOnce(&Link<'_>) -> Result<()> + Send>;

pub(super) struct Job {
    /// What messages call it.
    pub name: Arc<str>,
    pub work: Work,
}

/// An operation in the device's stream.
pub(super) struct InFlight {
    pub ticket: u64,
    pub name: Arc<str>,
    pub peer: Option<usize>,
    pub run: u64,
    pub end: Arc<dyn Marker>,
    pub has_output: bool,
    /// Whether other work may have been given its output.
    pub is_handed_on: bool,
}

pub(super) struct Ledger {
    pub state: State,
    /// How creation ended, and how the communicator did.
    pub outcomes: [Option<Result<()>>; 2],
    pub callbacks: [Vec<Callback>; 2],
    pub jobs: VecDeque<Job>,
    /// Jobs are numbered from 1. These count those that were submitted, and that the worker has run.
    pub submitted: u64,
    pub worked: u64,
    /// The worker's present job, and its one peer if it has only one.
    pub working: Option<(Arc<str>, Option<usize>)>,
    pub in_flight: VecDeque<InFlight>,
    /// Since when the oldest unfinished operation has been the oldest.
    pub since: Instant,
    last_check: Instant,
    /// The longest wait of late. On a GPU it includes the work before the operation.
    usual_wait: Duration,
    pub interrupt: Option<Arc<AtomicBool>>,
    has_warned: bool,
    /// Whether the transport has been closed or aborted.
    pub is_released: bool,
}

/// Positions in [`Ledger::outcomes`].
pub(super) const CREATION: usize = 0;
pub(super) const END: usize = 1;

impl Ledger {
    pub fn new() -> Ledger {
        Ledger {
            state: State::NotCreated,
            outcomes: [None, None],
            callbacks: Default::default(),
            jobs: VecDeque::new(),
            submitted: 0,
            worked: 0,
            working: None,
            in_flight: VecDeque::new(),
            since: Instant::now(),
            last_check: Instant::now(),
            usual_wait: Duration::ZERO,
            interrupt: None,
            has_warned: false,
            is_released: false,
        }
    }

    /// The first error, or that of a closed communicator.
    pub fn usable(&self) -> Result<()> {
        match &self.outcomes[END] {
            None => Ok(()),
            Some(outcome) => outcome.clone().and(Err(failure("the communicator is closed"))),
        }
    }

    pub fn is_done(&self, ticket: u64) -> bool {
        ticket <= self.worked && self.in_flight.front().is_none_or(|first| first.ticket > ticket)
    }

    /// Restarts the clock after the oldest operation has ended.
    pub fn note_end(&mut self) {
        self.usual_wait = self.usual_wait.mul_f64(MEMORY).max(self.since.elapsed());
        self.since = Instant::now();
    }

    /// A scheduler suspends all ranks of a job at once, and that time is no rank's fault.
    fn discount_suspension(&mut self) {
        let now = Instant::now();
        let gap = now - std::mem::replace(&mut self.last_check, now);
        if gap > SUSPENSION {
            self.since = now.min(self.since + gap);
        }
    }

    /// Restarts the clock, unless an older operation is still on the device.
    pub fn note_progress(&mut self) {
        if self.in_flight.is_empty() {
            self.since = Instant::now();
        }
    }
}

pub(super) struct Shared {
    pub id: u64,
    pub stream: Stream,
    pub transport: Box<dyn Transport>,
    pub timeout: Duration,
    pub is_checked: bool,
    pub reports: Reports,
    pub ledger: Mutex<Ledger>,
    pub changed: Condvar,
}

impl Shared {
    pub fn ledger(&self) -> MutexGuard<'_, Ledger> {
        lock(&self.ledger)
    }

    pub fn pause<'a>(
        &self,
        ledger: MutexGuard<'a, Ledger>,
        longest: Duration,
    ) -> MutexGuard<'a, Ledger> {
        self.changed.wait_timeout(ledger, longest).unwrap_or_else(PoisonError::into_inner).0
    }

    /// Waits until `is_met`, or until the communicator ends, which the watchdog sees to in time.
    pub fn wait_until(&self, is_met: impl Fn(&Ledger) -> bool) -> Result<MutexGuard<'_, Ledger>> {
        let mut ledger = self.ledger();
        while !is_met(&ledger) {
            ledger.usable()?;
            let longest = if ledger.in_flight.is_empty() { TICK } else { POLL };
            drop(self.pause(ledger, longest));
            self.retire();
            ledger = self.ledger();
        }
        Ok(ledger)
    }

    /// Forgets the operations that the device has ended.
    pub fn retire(&self) {
        loop {
            let oldest = self.ledger().in_flight.front().map(|it| it.end.clone());
            let Some(end) = oldest.filter(|end| end.is_reached()) else { return };
            if let Err(error) = end.wait() {
                return self.fail(Error::from_backend(self.stream.device().info().id(), error));
            }
            let mut ledger = self.ledger();
            // An abort ends operations too, and always comes after the change of state.
            if ledger.state >= State::Failed {
                return;
            }
            let ended = ledger.in_flight.pop_front_if(|oldest| Arc::ptr_eq(&oldest.end, &end));
            if ended.is_some() {
                ledger.note_end();
                self.changed.notify_all();
            }
        }
    }

    /// The name and the peer of the oldest unfinished operation.
    fn oldest(ledger: &Ledger) -> Option<(Arc<str>, Option<usize>)> {
        let queued = ledger.in_flight.front().map(|oldest| (oldest.name.clone(), oldest.peer));
        queued.or_else(|| ledger.working.clone())
    }

    /// Fails the communicator if its oldest operation is overdue.
    pub fn check_deadline(&self) {
        let mut ledger = self.ledger();
        ledger.discount_suspension();
        let is_interrupted = ledger.interrupt.as_ref().is_some_and(|it| it.load(Ordering::Relaxed));
        let hurried = INTERRUPTED_SLACK + 2 * ledger.usual_wait;
        let limit = if is_interrupted { self.timeout.min(hurried) } else { self.timeout };
        let Some((name, peer)) = Shared::oldest(&ledger) else { return };
        let waited = ledger.last_check - ledger.since;
        let warns = is_interrupted && waited >= NOTABLE_WAIT && !ledger.has_warned;
        if ledger.usable().is_err() || (waited < limit && !warns) {
            return;
        }
        ledger.has_warned |= warns;
        drop(ledger);
        let (rank, size, mut awaited) =
            (self.transport.rank(), self.transport.size(), self.transport.awaited());
        if awaited.is_empty() {
            match peer {
                Some(peer) => awaited.push(peer),
                None if size == 2 => awaited.push(1 - rank),
                None => {}
            }
        }
        let culprit = if awaited.is_empty() { "another rank".into() } else { name_ranks(&awaited) };
        if waited < limit {
            return log::warn!("rank {rank}: {name} is still waiting for {culprit}");
        }
        let reason = if is_interrupted { "was interrupted" } else { "timed out" };
        self.fail(failure(format!(
            "rank {rank}: {name} {reason} after {:.1} s over {}, waiting for {culprit}",
            limit.as_secs_f64(),
            self.transport.name()
        )));
    }

    /// Fails the communicator if its transport has met an error.
    pub fn check_transport(&self) {
        let is_live = matches!(self.ledger().state, State::Creating | State::Ready);
        if is_live && let Err(error) = self.transport.check() {
            let oldest = Shared::oldest(&self.ledger());
            self.fail_in(oldest.as_ref().map_or("the communicator", |(name, _)| name), &error);
        }
    }

    pub fn fail_in(&self, name: &str, error: &Error) {
        let (rank, size) = (self.transport.rank(), self.transport.size());
        let with = if size == 2 { format!(" with rank {}", 1 - rank) } else { String::new() };
        let message = format!("rank {rank}: {name}{with} failed: {error}");
        self.fail(Error::new(error.kind(), message));
    }

    pub fn fail(&self, error: Error) {
        self.end(Err(error));
    }

    /// Ends the communicator, unless it has ended. Success means that the transport is closed.
    pub fn end(&self, outcome: Result<()>) {
        let mut ledger = self.ledger();
        if ledger.outcomes[END].is_some() {
            return;
        }
        ledger.state = if outcome.is_ok() { State::Destroyed } else { State::Failed };
        ledger.is_released = outcome.is_ok();
        ledger.outcomes[CREATION].get_or_insert_with(|| outcome.clone());
        ledger.outcomes[END] = Some(outcome.clone());
        let handed_on = ledger.in_flight.iter().find(|it| it.is_handed_on);
        if let (Some(lost), Err(error)) = (handed_on, &outcome) {
            lock(&self.reports).push((lost.run, error.clone()));
        }
        let (jobs, callbacks) =
            (std::mem::take(&mut ledger.jobs), std::mem::take(&mut ledger.callbacks));
        drop(ledger);
        self.changed.notify_all();
        call_back(callbacks.into_iter().flatten(), &outcome);
        drop(jobs);
    }

    /// Moves from creating to ready, unless it has failed meanwhile.
    pub fn become_ready(&self) -> Result<()> {
        let mut ledger = self.ledger();
        ledger.usable()?;
        (ledger.state, ledger.outcomes[CREATION]) = (State::Ready, Some(Ok(())));
        ledger.usual_wait = Duration::ZERO;
        let callbacks = std::mem::take(&mut ledger.callbacks[CREATION]);
        drop(ledger);
        self.changed.notify_all();
        // Not on the worker, for which a callback may wait.
        if !callbacks.is_empty() {
            thread::spawn(move || call_back(callbacks, &Ok(())));
        }
        Ok(())
    }
}

fn call_back(callbacks: impl IntoIterator<Item = Callback>, outcome: &Result<()>) {
    for callback in callbacks {
        // The panic has been printed, and must not cost the other callbacks their turn.
        drop(catch_unwind(AssertUnwindSafe(|| callback(outcome.clone()))));
    }
}
