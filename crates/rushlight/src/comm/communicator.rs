//! A communicator's life, from creation to release.

use std::fmt;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Condvar, Mutex};
use std::time::{Duration, Instant};

use super::ledger::{CREATION, Callback, END, Job, Ledger, Shared, TICK};
use super::link::Link;
use super::{Handle, State, Transport, failure, worker};
use crate::sharding::Line;
use crate::sync::lock;
use crate::{Device, Error, ErrorKind, Result, Sharding, Stream};

/// Submitting waits while this many operations have not started.
const MOST_WAITING: usize = 4096;
/// The longest that a drop waits for the transport to let go.
const RELEASE_TIME: Duration = Duration::from_secs(5);

/// The settings of a [`Communicator`].
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Options {
    timeout: Duration,
    is_checked: bool,
}

impl Options {
    /// A timeout of ten minutes, and checks.
    pub fn new() -> Options {
        Options { timeout: Duration::from_secs(600), is_checked: true }
    }

    /// Sets how long creation may take, and each operation once those before it have ended.
    pub fn timeout(self, timeout: Duration) -> Options {
        Options { timeout, ..self }
    }

    /// Sets whether ranks compare each operation's kind, size and type before they run it. That
    /// takes a round trip, and on a GPU a wait for the work before. Without it, a mismatch may be a
    /// timeout or wrong numbers. All ranks must choose the same.
    pub fn checked(self, is_checked: bool) -> Options {
        Options { is_checked, ..self }
    }
}

impl Default for Options {
    fn default() -> Options {
        Options::new()
    }
}

/// One rank's membership of a group. A clone is the same communicator.
///
/// Operations run in the order of submission, which must be the same on all ranks that take part.
/// The first error is kept, and every later call returns it. Dropping the last clone closes an idle
/// communicator and aborts a busy one.
#[derive(Clone)]
pub struct Communicator(Arc<Owner>);

struct Owner(Arc<Shared>, Sharding);

impl Communicator {
    /// A communicator for `device` that is [not created](State::NotCreated) yet.
    pub fn new(
        transport: Box<dyn Transport>,
        device: &Device,
        options: Options,
    ) -> Result<Communicator> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let Options { timeout, is_checked } = options;
        // Its kernels come to the GPU after a whole backward pass, which they are to overlap.
        let stream = Stream::with_urgency("ranks", device, true)?;
        if transport.uses_device_memory() && stream.cuda_handle().is_none() {
            let message = format!("{} cannot reach the memory of {device}", transport.name());
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        let reports = device.engine().health.reports.clone();
        let (ledger, changed) = (Mutex::new(Ledger::new()), Condvar::new());
        let (rank, size) = (transport.rank(), transport.size());
        let shared = Arc::new(Shared {
            id,
            stream,
            transport,
            timeout,
            is_checked,
            reports,
            ledger,
            changed,
        });
        let sharding = Sharding::new(rank, size, Line::new(Some(Box::new(shared.clone()))));
        Ok(Communicator(Arc::new(Owner(shared, sharding))))
    }

    /// What tells it from the other communicators of this process.
    pub fn id(&self) -> u64 {
        self.shared().id
    }

    /// This rank's number, from 0.
    pub fn rank(&self) -> usize {
        self.shared().transport.rank()
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.shared().transport.size()
    }

    /// The other ranks.
    pub fn peers(&self) -> impl Iterator<Item = usize> + use<> {
        let rank = self.rank();
        (0..self.size()).filter(move |&peer| peer != rank)
    }

    /// The device of this rank's tensors.
    pub fn device(&self) -> &Device {
        self.stream().device()
    }

    /// For variables that are [sharded](crate::sharded) among its ranks.
    pub fn sharding(&self) -> &Sharding {
        &self.0.1
    }

    /// The stream of its operations. A profile calls it `ranks`.
    pub fn stream(&self) -> &Stream {
        &self.shared().stream
    }

    /// The [name](Transport::name) of its transport.
    pub fn transport(&self) -> &str {
        self.shared().transport.name()
    }

    /// Where it is in its life.
    pub fn state(&self) -> State {
        self.shared().ledger().state
    }

    /// Starts to create it, unless that has begun, and does not wait. A first operation does so too.
    pub fn start(&self) {
        self.shared().start();
    }

    /// Starts it if need be, and waits until it is ready.
    pub fn wait_until_ready(&self) -> Result<()> {
        self.start();
        self.shared().wait_until(|ledger| ledger.state >= State::Ready)?.usable()
    }

    /// Has `callback` called once, with the outcome of creation: at once if that is known, and
    /// otherwise on any thread. No lock is held, so it may use the communicator.
    pub fn when_created(&self, callback: impl FnOnce(Result<()>) + Send + 'static) {
        self.when(CREATION, Box::new(callback));
    }

    /// Like [`Communicator::when_created`], for its end: the first error, or success once it is
    /// closed. A clone that the callback holds keeps the communicator from being dropped.
    pub fn when_ended(&self, callback: impl FnOnce(Result<()>) + Send + 'static) {
        self.when(END, Box::new(callback));
    }

    fn when(&self, moment: usize, callback: Callback) {
        let mut ledger = self.shared().ledger();
        let Some(outcome) = ledger.outcomes[moment].clone() else {
            return ledger.callbacks[moment].push(callback);
        };
        drop(ledger);
        callback(outcome);
    }

    /// Fails if creation is past its deadline, an operation is stuck, or anything has failed. It
    /// waits for no peer. A watchdog makes the same checks by itself.
    pub fn health(&self) -> Result<()> {
        let shared = self.shared();
        shared.retire();
        shared.check_deadline();
        shared.check_transport();
        shared.ledger().usable()
    }

    /// While `flag` is set, as a signal handler may do, gives up on an operation that takes 1.5
    /// seconds more than twice the longest recent one. `None` undoes that.
    pub fn set_interrupt(&self, flag: Option<Arc<AtomicBool>>) {
        self.shared().ledger().interrupt = flag;
    }

    /// Fails it with `cause`, unless it has ended, and does not wait. Its operations are given up.
    pub fn abort(&self, cause: Error) {
        self.0.abort(cause);
    }

    /// Waits for its operations and for the other ranks to call this too, and releases everything.
    pub fn close(&self) -> Result<()> {
        let met = self.barrier().and_then(Handle::wait);
        self.0.destroy(met.is_ok(), self.shared().timeout);
        self.shared().ledger().outcomes[END].clone().unwrap_or(met)
    }

    pub(super) fn shared(&self) -> &Arc<Shared> {
        &self.0.0
    }

    pub(super) fn submit<T: Send + 'static>(
        &self,
        name: impl Into<Arc<str>>,
        work: impl FnOnce(&Link<'_>) -> Result<T> + Send + 'static,
    ) -> Result<Handle<T>> {
        self.shared().submit(name, work)
    }
}

impl Shared {
    pub fn start(self: &Arc<Shared>) {
        let mut ledger = self.ledger();
        if ledger.state == State::NotCreated {
            (ledger.state, ledger.submitted) = (State::Creating, 1);
            ledger.jobs.push_back(worker::creation());
            drop(ledger);
            worker::start(self);
        }
    }

    /// Has the worker run `work` after all earlier jobs. Messages call it `name`.
    pub fn submit<T: Send + 'static>(
        self: &Arc<Shared>,
        name: impl Into<Arc<str>>,
        work: impl FnOnce(&Link<'_>) -> Result<T> + Send + 'static,
    ) -> Result<Handle<T>> {
        self.start();
        let (shared, result) = (self.clone(), Arc::new(Mutex::new(None)));
        let place = result.clone();
        let work = move |link: &Link<'_>| work(link).map(|value| *lock(&place) = Some(value));
        let ticket = enqueue(&shared, Job { name: name.into(), work: Box::new(work) })?;
        Ok(Handle { shared, ticket, result })
    }
}

fn enqueue(shared: &Shared, job: Job) -> Result<u64> {
    let mut ledger = shared.wait_until(|ledger| ledger.jobs.len() < MOST_WAITING)?;
    ledger.usable()?;
    ledger.jobs.push_back(job);
    ledger.submitted += 1;
    shared.changed.notify_all();
    Ok(ledger.submitted)
}

impl Owner {
    fn abort(&self, cause: Error) {
        let mut ledger = self.0.ledger();
        // Leaving this state under the lock keeps `start` from adding a watchdog that aborts too.
        let has_no_watchdog = ledger.state == State::NotCreated;
        ledger.state = ledger.state.max(State::Creating);
        drop(ledger);
        self.0.fail(cause);
        if has_no_watchdog {
            worker::release(&self.0);
        }
    }

    /// Gives an orderly end up to `patience`, and aborts otherwise.
    fn destroy(&self, is_orderly: bool, patience: Duration) {
        let close = |link: &Link<'_>| {
            link.drain()?;
            link.shared.transport.close().map(|()| link.shared.end(Ok(())))
        };
        let job = Job { name: "the shutdown".into(), work: Box::new(close) };
        if is_orderly && enqueue(&self.0, job).is_ok() {
            self.wait_for_release(patience);
        }
        let rank = self.0.transport.rank();
        self.abort(failure(format!("rank {rank} dropped its communicator")));
        self.wait_for_release(RELEASE_TIME);
        self.0.ledger().state = State::Destroyed;
    }

    fn wait_for_release(&self, patience: Duration) {
        let (began, mut ledger) = (Instant::now(), self.0.ledger());
        while !ledger.is_released && began.elapsed() < patience {
            ledger = self.0.pause(ledger, TICK);
        }
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.0.retire();
        let ledger = self.0.ledger();
        let is_idle = ledger.state == State::Ready && ledger.is_done(ledger.submitted);
        drop(ledger);
        self.destroy(is_idle && !std::thread::panicking(), RELEASE_TIME);
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (rank, size, state) = (self.rank(), self.size(), self.state());
        let (device, transport) = (self.device(), self.transport());
        write!(f, "Communicator(rank {rank} of {size} on {device} over {transport}, {state:?})")
    }
}
