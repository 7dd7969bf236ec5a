//! Signals that end a process: an exit at once, or while a run trains, a request to save and stop.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;
use std::{io, thread};

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

use crate::output;

/// `timeout` and some job schedulers signal a process and then its group. Signals this close
/// together are one request.
const ECHO: Duration = Duration::from_millis(10);

#[derive(Clone)]
pub struct Signals {
    /// Whether SIGINT or SIGTERM ends the process without a save.
    exits_at_once: Arc<AtomicBool>,
    /// The same for the [`notices`].
    has_nothing_to_save: Arc<AtomicBool>,
    /// The exit status that the last signal calls for, or 0.
    status: Arc<AtomicUsize>,
    interrupt: Arc<AtomicBool>,
    /// If so, the process is another program's, which has the signals and must not be ended.
    pub is_guest: bool,
}

impl Signals {
    /// For a command within another program, which sets `interrupt` in the place of a signal.
    pub fn of_guest(interrupt: Arc<AtomicBool>) -> Self {
        Self {
            exits_at_once: Arc::new(true.into()),
            has_nothing_to_save: Arc::new(true.into()),
            status: Arc::default(),
            interrupt,
            is_guest: true,
        }
    }

    /// From now on, a signal ends the process with 128 plus its number.
    pub fn install() -> Self {
        let signals = Self { is_guest: false, ..Self::of_guest(Arc::default()) };
        if let Err(error) = signals.register() {
            log::warn!("a signal will end a run without saving it: {error}");
        }
        signals
    }

    fn register(&self) -> io::Result<()> {
        // With a handler, a write beyond `ulimit -f` fails as one to a full disk does.
        #[cfg(unix)]
        flag::register(libc::SIGXFSZ, Arc::default())?;
        let requests = [SIGINT, SIGTERM].map(|signal| (signal, &self.exits_at_once));
        let notices = notices().into_iter().map(|signal| (signal, &self.has_nothing_to_save));
        for (signal, exits) in requests.into_iter().chain(notices) {
            let status = 128 + signal;
            flag::register_conditional_shutdown(signal, status, Arc::clone(exits))?;
            flag::register_usize(signal, Arc::clone(&self.status), status as usize)?;
            flag::register(signal, Arc::clone(&self.interrupt))?;
        }
        Ok(())
    }

    /// The flag that a deferred signal sets.
    pub fn interrupt(&self) -> Arc<AtomicBool> {
        Arc::clone(&self.interrupt)
    }

    /// Lets the next signal only set the flag. A SIGINT or SIGTERM after it exits at once again.
    pub fn defer_one(&self) {
        self.has_nothing_to_save.store(false, Ordering::SeqCst);
        self.exits_at_once.store(false, Ordering::SeqCst);
        if self.is_guest {
            return;
        }
        let signals = self.clone();
        // A handler may not print, and the main thread may be deep in a step.
        thread::spawn(move || {
            while !signals.interrupt.load(Ordering::SeqCst) {
                thread::sleep(ECHO);
            }
            thread::sleep(ECHO);
            signals.exits_at_once.store(true, Ordering::SeqCst);
            output::note(
                "interrupted: finishing the step and saving; a second signal exits at once",
            );
        });
    }

    /// Lets signals only set the status, for work that looks at it often and must tidy up.
    pub fn leave_to_work(&self) {
        self.has_nothing_to_save.store(self.is_guest, Ordering::SeqCst);
        self.exits_at_once.store(self.is_guest, Ordering::SeqCst);
    }

    /// Whether an interrupt has come at a time when the work may simply end.
    pub fn ends_at_once(&self) -> bool {
        self.interrupt.load(Ordering::SeqCst) && self.has_nothing_to_save.load(Ordering::SeqCst)
    }

    pub fn stop_deferring(&self) {
        self.has_nothing_to_save.store(true, Ordering::SeqCst);
        self.exits_at_once.store(true, Ordering::SeqCst);
    }

    /// Has the process exit as after SIGTERM, unless it got a signal itself.
    pub fn join_interrupted_ranks(&self) {
        let status = 128 + SIGTERM as usize;
        self.status.compare_exchange(0, status, Ordering::SeqCst, Ordering::SeqCst).ok();
    }

    /// The status for a run that lost its ranks: that of a deferred signal, or 1.
    pub fn failure_status(&self) -> u8 {
        self.status.load(Ordering::SeqCst).max(1) as u8
    }

    /// The status to exit with, if a signal was deferred.
    pub fn status(&self) -> Option<u8> {
        let status = self.status.load(Ordering::SeqCst);
        (status > 0).then_some(status as u8)
    }
}

/// The signals of a closed terminal, a limit on CPU time and job schedulers' warnings. They come
/// more than once without anyone insisting, so they never cut a save short. One that is ignored,
/// as SIGHUP is under `nohup`, stays so.
#[cfg(unix)]
fn notices() -> Vec<i32> {
    let is_ignored = |signal| {
        // SAFETY: zeros are a valid `sigaction`, and without a new action the call only fills it in.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(signal, std::ptr::null(), &mut action) == 0
                && action.sa_sigaction == libc::SIG_IGN
        }
    };
    let all = [libc::SIGHUP, libc::SIGXCPU, libc::SIGUSR1, libc::SIGUSR2];
    all.into_iter().filter(|&signal| !is_ignored(signal)).collect()
}

#[cfg(not(unix))]
fn notices() -> Vec<i32> {
    Vec::new()
}
