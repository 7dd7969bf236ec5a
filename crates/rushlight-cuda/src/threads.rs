//! Small helpers for work that several threads share.

use std::panic::resume_unwind;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;

/// Locks `mutex`. What this crate guards stays valid when a holder panics.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs `first` on this thread while `second` runs on another.
pub(crate) fn join<A, B: Send>(
    first: impl FnOnce() -> A,
    second: impl FnOnce() -> B + Send,
) -> (A, B) {
    thread::scope(|scope| {
        let second = scope.spawn(second);
        (first(), second.join().unwrap_or_else(|panic| resume_unwind(panic)))
    })
}

fn cores() -> usize {
    thread::available_parallelism().map_or(1, usize::from)
}

/// Lets as many threads work at once as there are cores, and no two on the same key.
#[derive(Default)]
pub(crate) struct Turnstile {
    inside: Mutex<Vec<u128>>,
    left: Condvar,
}

/// Leaves a [`Turnstile`] as it is dropped.
pub(crate) struct Inside<'a>(&'a Turnstile, u128);

impl Turnstile {
    pub fn enter(&self, key: u128) -> Inside<'_> {
        let most = cores();
        let is_barred = |inside: &mut Vec<u128>| inside.len() >= most || inside.contains(&key);
        let inside = self.left.wait_while(lock(&self.inside), is_barred);
        inside.unwrap_or_else(PoisonError::into_inner).push(key);
        Inside(self, key)
    }
}

impl Drop for Inside<'_> {
    fn drop(&mut self) {
        lock(&self.0.inside).retain(|&key| key != self.1);
        self.0.left.notify_all();
    }
}

/// `work` of each item, in order, computed on all cores.
pub(crate) fn parallel_map<T: Sync, R: Send>(items: &[T], work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    let next = AtomicUsize::new(0);
    let results = Mutex::new(Vec::with_capacity(items.len()));
    let worker = || loop {
        let index = next.fetch_add(1, Ordering::Relaxed);
        let Some(item) = items.get(index) else { break };
        let result = work(item);
        lock(&results).push((index, result));
    };
    thread::scope(|scope| {
        for _ in 1..cores().min(items.len()) {
            scope.spawn(worker);
        }
        worker();
    });
    let mut results = std::mem::take(&mut *lock(&results));
    results.sort_by_key(|&(index, _)| index);
    results.into_iter().map(|(_, result)| result).collect()
}
