//! The threads that join the caller's in a step, and stay awake for the next.
//!
//! A step of decoding takes a few microseconds, which is less than waking a thread does.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicPtr, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{hint, ptr, thread};

use rayon_core::{ThreadPool, ThreadPoolBuildError, ThreadPoolBuilder};

use crate::lock::lock;

/// How long a thread waits before it sleeps.
const PATIENCE: Duration = Duration::from_micros(200);
/// How often it looks before it offers its core to others.
const LOOKS: usize = 32;

type Work<'a> = &'a (dyn Fn(usize) + Sync);

pub struct Crew {
    /// Locked while there is work on the board.
    pool: Mutex<ThreadPool>,
    board: Arc<Board>,
}

#[derive(Default)]
struct Board {
    /// Points to a [`Work`], which lives until every seat that was taken is finished.
    work: AtomicPtr<()>,
    free_seats: AtomicUsize,
    finished_seats: AtomicUsize,
    /// The threads that watch the board or are about to.
    awake: AtomicUsize,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

impl Crew {
    pub fn new(threads: usize) -> Result<Crew, ThreadPoolBuildError> {
        let name = |index| format!("rushlight-cpu-{index}");
        let pool = ThreadPoolBuilder::new().num_threads(threads).thread_name(name).build()?;
        Ok(Crew { pool: Mutex::new(pool), board: Arc::default() })
    }

    /// Calls `work(0)`, and offers the numbers from 1 to `seats` to other threads meanwhile. It
    /// waits only for those that were taken, so a thread that is slow to wake delays nothing.
    pub fn share(&self, seats: usize, work: Work<'_>) {
        let (pool, board) = (lock(&self.pool), &self.board);
        board.work.store(ptr::from_ref(&work).cast_mut().cast(), Relaxed);
        board.finished_seats.store(0, Relaxed);
        board.free_seats.store(seats, SeqCst);
        for _ in board.awake.fetch_max(seats, SeqCst)..seats {
            let board = Arc::clone(board);
            pool.spawn(move || board.watch());
        }
        board.keep_panic(|| work(0));
        let taken = seats - board.free_seats.swap(0, AcqRel);
        while !soon(|| board.finished_seats.load(Acquire) == taken) {
            thread::sleep(PATIENCE / 4);
        }
        if let Some(panic) = lock(&board.panic).take() {
            resume_unwind(panic);
        }
    }
}

impl Board {
    fn watch(&self) {
        loop {
            self.take_seats();
            self.awake.fetch_sub(1, SeqCst);
            // Whoever has just freed a seat may have counted on this thread.
            if self.free_seats.load(SeqCst) == 0 {
                return;
            }
            self.awake.fetch_add(1, SeqCst);
        }
    }

    fn take_seats(&self) {
        while soon(|| self.free_seats.load(Relaxed) > 0) {
            let one_fewer = |free: usize| free.checked_sub(1);
            if let Ok(seat) = self.free_seats.try_update(Acquire, Relaxed, one_fewer) {
                // SAFETY: `share` set this before it freed the seat, and waits until that is finished.
                let work = unsafe { *self.work.load(Relaxed).cast::<Work<'_>>() };
                self.keep_panic(|| work(seat));
                self.finished_seats.fetch_add(1, Release);
            }
        }
    }

    /// Nothing may unwind while another thread borrows the work.
    fn keep_panic(&self, body: impl FnOnce()) {
        if let Err(panic) = catch_unwind(AssertUnwindSafe(body)) {
            *lock(&self.panic) = Some(panic);
        }
    }
}

/// Whether `holds` becomes true within [`PATIENCE`].
fn soon(holds: impl Fn() -> bool) -> bool {
    let start = Instant::now();
    while start.elapsed() < PATIENCE {
        for _ in 0..LOOKS {
            if holds() {
                return true;
            }
            hint::spin_loop();
        }
        thread::yield_now();
    }
    holds()
}
