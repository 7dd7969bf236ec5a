//! Runs a command within another program, which gets its output and keeps its process.

use std::cell::RefCell;
use std::ffi::OsString;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use rushlight_train::GraderFunction;

use crate::signals::Signals;
use crate::{Command, Unparsed, output};

/// What a command would print. Nothing that a terminal would obey is in it.
pub enum Output {
    /// For standard output.
    Result(String),
    /// A line for standard error.
    Note(String),
    /// How far a part of the work is.
    Progress {
        /// Its units so far.
        done: u64,
        /// Its units in all.
        total: u64,
        /// The same in words.
        text: String,
        /// Whether a log should have it.
        notable: bool,
    },
}

/// Why a command did not finish.
pub enum Failure {
    /// Its arguments are wrong.
    Usage(String),
    /// It has failed.
    Error(rushlight::Error),
    /// It has panicked.
    Bug(String),
    /// It was interrupted with nothing to save.
    Interrupted,
    /// Another one is at work in this process.
    Busy,
}

type Sink = Arc<dyn Fn(Output) + Send + Sync>;

/// The logger is the whole process's, so one command runs at a time.
static SINK: Mutex<Option<Sink>> = Mutex::new(None);

thread_local! {
    /// Only the command's own thread may be ended by unwinding.
    static SIGNALS: RefCell<Option<Signals>> = const { RefCell::new(None) };
}

struct Interrupted;

/// Runs the command with `arguments` on this thread, and has dropped all that it held when it returns.
/// Setting `interrupt` has a run save and stop, and ends other work at its next progress.
pub fn run(
    arguments: Vec<OsString>,
    grader: Option<GraderFunction>,
    interrupt: Arc<AtomicBool>,
    sink: impl Fn(Output) + Send + Sync + 'static,
) -> Result<(), Failure> {
    let mut command =
        crate::parse(arguments).map_err(|(Unparsed::Help(text) | Unparsed::Mistake(text))| {
            Failure::Usage(output::printable(text))
        })?;
    match &mut command {
        Command::Train(flags) => flags.given.grading.grader_function = grader,
        Command::Eval(flags) => flags.grading.grader_function = grader,
        _ if grader.is_some() => {
            return Err(Failure::Usage("only training and evaluation take a grader".into()));
        }
        _ => {}
    }
    match &mut *SINK.lock().unwrap_or_else(PoisonError::into_inner) {
        Some(_) => return Err(Failure::Busy),
        free => *free = Some(Arc::new(sink)),
    }
    output::install();
    let signals = Signals::of_guest(interrupt);
    SIGNALS.set(Some(signals.clone()));
    let ended =
        panic::catch_unwind(AssertUnwindSafe(|| crate::run(command, &signals, Instant::now())));
    SIGNALS.take();
    SINK.lock().unwrap_or_else(PoisonError::into_inner).take();
    match ended {
        Ok(result) => result.map_err(|error| {
            Failure::Error(rushlight::Error::new(error.kind(), output::printable(&error)))
        }),
        Err(cause) if cause.is::<Interrupted>() => Err(Failure::Interrupted),
        Err(cause) => {
            let text = cause
                .downcast_ref::<String>()
                .map(String::as_str)
                .or(cause.downcast_ref::<&str>().copied());
            Err(Failure::Bug(output::printable(text.unwrap_or_default())))
        }
    }
}

/// The names of the flags of `command`, without their dashes.
pub fn flags_of(command: &str) -> Vec<String> {
    let cli = <crate::Cli as clap::CommandFactory>::command();
    let flags = cli.find_subcommand(command).into_iter().flat_map(clap::Command::get_arguments);
    flags.filter_map(|flag| flag.get_long().map(str::to_owned)).collect()
}

/// Hands the `output` to the host, if there is one.
pub(crate) fn takes(output: impl FnOnce() -> Output) -> bool {
    let sink = SINK.lock().unwrap_or_else(PoisonError::into_inner).clone();
    sink.map(|sink| sink(output())).is_some()
}

/// Where a process of its own would have exited, a guest unwinds.
pub(crate) fn end_if_interrupted() {
    if SIGNALS.with_borrow(|signals| signals.as_ref().is_some_and(Signals::ends_at_once)) {
        panic::resume_unwind(Box::new(Interrupted));
    }
}
