//! A device's queue, and what has gone wrong on it.
//!
//! Every call to wgpu runs inside error scopes. That turns its errors into ours without touching
//! the device's callbacks, which may be an application's.

use std::collections::{BTreeSet, VecDeque};
use std::pin::Pin;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Wake, Waker};

use rushlight_ir::{Error, Result};

use crate::polling;

/// The most runs and uploads that may be unfinished when another is queued.
const MOST_UNFINISHED: u64 = 3;

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) struct Queue {
    pub device: wgpu::Device,
    pub queue: wgpu::Queue,
    pub waiters: Arc<Waiters>,
    pub callbacks: Arc<Mutex<Callbacks>>,
    scopes: Mutex<Scopes>,
    queued: AtomicU64,
    finished: Arc<AtomicU64>,
}

/// A browser tells the outcome of an error scope only later.
#[derive(Default)]
struct Scopes {
    pending: VecDeque<Pin<Box<dyn Future<Output = Option<wgpu::Error>> + Send>>>,
    ended: u64,
    /// Nothing can be trusted after this.
    failure: Option<Error>,
}

/// The tasks that wait for a download.
#[derive(Default)]
pub(crate) struct Waiters(Mutex<Vec<Waker>>);

impl Waiters {
    pub fn add(&self, waker: &Waker) {
        let mut wakers = lock(&self.0);
        if !wakers.iter().any(|known| known.will_wake(waker)) {
            wakers.push(waker.clone());
        }
    }
}

impl Wake for Waiters {
    fn wake(self: Arc<Self>) {
        let wakers = std::mem::take(&mut *lock(&self.0));
        wakers.into_iter().for_each(Waker::wake);
    }
}

/// The callbacks that have not run. Threads that poll side by side may run them out of order, so
/// a point counts as reached only once all before it are.
#[derive(Default)]
pub(crate) struct Callbacks {
    issued: u64,
    outstanding: BTreeSet<u64>,
}

impl Callbacks {
    pub fn issued(&self) -> u64 {
        self.issued
    }

    pub fn have_run_up_to(&self, number: u64) -> bool {
        self.outstanding.first().is_none_or(|&first| first > number)
    }
}

/// What a callback holds until it has run.
pub(crate) struct Ticket {
    pub number: u64,
    callbacks: Arc<Mutex<Callbacks>>,
    waiters: Arc<Waiters>,
}

impl Ticket {
    pub fn new(queue: &Queue) -> Ticket {
        let mut callbacks = lock(&queue.callbacks);
        callbacks.issued += 1;
        let number = callbacks.issued;
        callbacks.outstanding.insert(number);
        Ticket { number, callbacks: queue.callbacks.clone(), waiters: queue.waiters.clone() }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        lock(&self.callbacks).outstanding.remove(&self.number);
        self.waiters.wake_by_ref();
    }
}

impl Queue {
    pub fn new(device: wgpu::Device, queue: wgpu::Queue) -> Queue {
        let (waiters, callbacks, scopes, queued, finished) = Default::default();
        Queue { device, queue, waiters, callbacks, scopes, queued, finished }
    }

    /// Fails once the device is lost, or an error has come too late to be undone.
    pub fn check(&self) -> Result<()> {
        self.ended_scopes();
        match lock(&self.scopes).failure.clone() {
            Some(failure) => Err(failure),
            None if polling::is_lost(&self.device) => Err(lost()),
            None => Ok(()),
        }
    }

    pub fn fail(&self, error: Error) -> Error {
        lock(&self.scopes).failure.get_or_insert(error).clone()
    }

    /// Calls `work`, and reports the errors that wgpu raises meanwhile.
    pub fn guard<T>(&self, work: impl FnOnce() -> T) -> Result<T> {
        self.guard_with(work, failed)
    }

    pub fn guard_with<T>(
        &self,
        work: impl FnOnce() -> T,
        translate: impl FnOnce(wgpu::Error) -> Error,
    ) -> Result<T> {
        use wgpu::ErrorFilter::{Internal, OutOfMemory, Validation};
        self.check()?;
        let scopes = [Validation, Internal, OutOfMemory].map(|f| self.device.push_error_scope(f));
        let result = work();
        let (waker, mut first_error) = (Waker::from(self.waiters.clone()), None);
        for scope in scopes.into_iter().rev() {
            let mut outcome = Box::pin(scope.pop());
            match outcome.as_mut().poll(&mut Context::from_waker(&waker)) {
                Poll::Ready(error) => first_error = first_error.or(error),
                Poll::Pending => lock(&self.scopes).pending.push_back(outcome),
            }
        }
        self.check()?;
        match first_error {
            Some(error) => Err(translate(error)),
            None => Ok(result),
        }
    }

    /// How many scopes so far had no outcome at once.
    pub fn started_scopes(&self) -> u64 {
        let scopes = lock(&self.scopes);
        scopes.ended + scopes.pending.len() as u64
    }

    /// How many of those have one now. The waiters are woken when the next does.
    pub fn ended_scopes(&self) -> u64 {
        let (mut scopes, waker) = (lock(&self.scopes), Waker::from(self.waiters.clone()));
        while let Some(outcome) = scopes.pending.front_mut()
            && let Poll::Ready(error) = outcome.as_mut().poll(&mut Context::from_waker(&waker))
        {
            scopes.pending.pop_front();
            scopes.ended += 1;
            scopes.failure = scopes.failure.take().or(error.map(failed));
        }
        scopes.ended
    }

    /// Marks the end of a run or upload, and waits until few enough are unfinished.
    pub fn keep_bounded(&self) {
        let (queued, finished) =
            (self.queued.fetch_add(1, Ordering::Relaxed) + 1, self.finished.clone());
        self.queue
            .on_submitted_work_done(move || _ = finished.fetch_max(queued, Ordering::Relaxed));
        polling::wait_until(&self.device, || {
            self.finished.load(Ordering::Relaxed) + MOST_UNFINISHED >= queued
        });
    }

    /// Waits for all queued work, which frees the buffers that were dropped while it used them.
    pub fn drain(&self) {
        let queued = self.queued.load(Ordering::Relaxed);
        polling::wait_until(&self.device, || self.finished.load(Ordering::Relaxed) >= queued);
    }
}

pub(crate) fn lost() -> Error {
    Error::Failed("the device was lost: its driver reset it, or it was removed or destroyed".into())
}

pub(crate) fn failed(error: wgpu::Error) -> Error {
    Error::Failed(match error {
        wgpu::Error::OutOfMemory { .. } => "the device ran out of memory in queued work".into(),
        _ => format!("wgpu reported: {}", error.to_string().trim_end()),
    })
}
