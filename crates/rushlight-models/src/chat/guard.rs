//! Bounds what the template engine's fuel does not: the time and the stack that it takes to
//! compare, print and drop nested lists.

use std::cell::RefCell;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread;
use std::time::Duration;

/// Each level of nesting costs a unit of fuel to make, and at most this much stack to walk.
const STACK_BYTES_PER_FUEL: usize = 1 << 10;
/// A rendering is tried with each amount of fuel in turn, so that the address space for a deep
/// stack is taken only for the few that need it.
pub(super) const FUEL: [usize; 3] = [32_000, 256_000, 2_000_000];
/// The time is counted in ticks, so that a process that was suspended loses only one.
const TICK: Duration = Duration::from_millis(100);
const MOST_TICKS: usize = 100;

type Work = Box<dyn FnOnce() + Send>;

thread_local! {
    /// For work with the least fuel, which is nearly all.
    static WORKER: RefCell<Option<Sender<Work>>> = const { RefCell::new(None) };
}

/// The result of `work`, from a thread with the stack that `fuel` calls for. There is none if no
/// such thread is to be had, or if the work takes too long, in which case the thread is left behind.
pub(super) fn run<T: Send + 'static>(
    fuel: usize,
    work: impl FnOnce() -> T + Send + 'static,
) -> Option<T> {
    let is_usual = fuel == FUEL[0];
    let waiting = if is_usual { WORKER.take() } else { None };
    let worker = waiting.or_else(|| start(fuel))?;
    let (done, result) = mpsc::channel();
    worker.send(Box::new(move || drop(done.send(work())))).ok()?;
    let mut waits = (0..MOST_TICKS).map(|_| result.recv_timeout(TICK));
    let result = waits.find(|wait| !matches!(wait, Err(RecvTimeoutError::Timeout)))?.ok()?;
    if is_usual {
        WORKER.set(Some(worker));
    }
    Some(result)
}

fn start(fuel: usize) -> Option<Sender<Work>> {
    let (worker, queue) = mpsc::channel::<Work>();
    let thread = thread::Builder::new().name("rushlight-template".into());
    let thread = thread.stack_size(fuel * STACK_BYTES_PER_FUEL);
    thread.spawn(move || queue.into_iter().for_each(|work| work())).ok().map(|_| worker)
}
