//! `rushlight._engine`, which runs the command for the Python package.
//!
//! A command works on a thread of its own and never calls Python. The caller takes its messages one by
//! one, so output, graders and interrupts all happen on the caller's thread, as a notebook expects.

#![cfg(feature = "python")]

use pyo3::prelude::*;

#[pymodule]
mod _engine {
    use std::ffi::OsString;
    use std::path::PathBuf;
    use std::sync::atomic::{AtomicBool, Ordering};
    use std::sync::mpsc::{self, Receiver, Sender};
    use std::sync::{Arc, Mutex, PoisonError};
    use std::thread;
    use std::time::Duration;

    use pyo3::prelude::*;
    use rushlight::ErrorKind;
    use rushlight_cli::host::{self, Failure, Output};
    use rushlight_train::GraderFunction;

    /// That of a main thread on Linux.
    const STACK_BYTES: usize = 8 << 20;
    const PATIENCE: Duration = Duration::from_millis(50);

    /// Its kind, its text, and for progress the share that is done.
    type Message = (&'static str, String, f64);

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pyfunction]
    fn find_libraries_in(prefix: PathBuf, sites: Vec<PathBuf>) {
        rushlight_cuda::run_within_python(prefix, sites);
    }

    #[pyfunction]
    fn flags_of(command: &str) -> Vec<String> {
        host::flags_of(command)
    }

    #[pyfunction]
    fn main(python: Python<'_>, arguments: Vec<OsString>) -> u8 {
        python.detach(|| rushlight_cli::main(arguments))
    }

    #[pyclass(frozen)]
    struct Work {
        messages: Mutex<Receiver<Message>>,
        grades: Sender<Result<f64, String>>,
        interrupt: Arc<AtomicBool>,
    }

    #[pymethods]
    impl Work {
        #[new]
        fn start(arguments: Vec<OsString>, has_grader: bool) -> PyResult<Self> {
            let ((sender, messages), (grades, replies)) = (mpsc::channel(), mpsc::channel());
            let (asker, replies) = (sender.clone(), Mutex::new(replies));
            let grader = has_grader.then(|| {
                GraderFunction::new(move |question| {
                    asker.send(("question", question.to_string(), 0.0)).ok();
                    let reply = replies.lock().unwrap_or_else(PoisonError::into_inner).recv();
                    reply.unwrap_or_else(|_| Err("is gone".into()))
                })
            });
            let (interrupt, printer) = (Arc::<AtomicBool>::default(), sender.clone());
            let flag = Arc::clone(&interrupt);
            thread::Builder::new().name("rushlight".into()).stack_size(STACK_BYTES).spawn(
                move || {
                    let print = move |output| drop(printer.send(message(output)));
                    sender.send(last_message(host::run(arguments, grader, flag, print))).ok();
                },
            )?;
            Ok(Self { messages: Mutex::new(messages), grades, interrupt })
        }

        /// The next message, if one comes soon. The interpreter is free meanwhile.
        fn next(&self, python: Python<'_>) -> Option<Message> {
            python.detach(|| {
                self.messages
                    .lock()
                    .unwrap_or_else(PoisonError::into_inner)
                    .recv_timeout(PATIENCE)
                    .ok()
            })
        }

        fn grade(&self, grade: f64) {
            self.grades.send(Ok(grade)).ok();
        }

        fn refuse_grade(&self, problem: String) {
            self.grades.send(Err(problem)).ok();
        }

        fn interrupt(&self) {
            self.interrupt.store(true, Ordering::SeqCst);
        }
    }

    fn message(output: Output) -> Message {
        match output {
            Output::Result(text) => ("result", text, 0.0),
            Output::Note(text) => ("note", text, 0.0),
            Output::Progress { done, total, text, notable } => (
                if notable { "milestone" } else { "progress" },
                text,
                done as f64 / total.max(1) as f64,
            ),
        }
    }

    fn last_message(ended: Result<(), Failure>) -> Message {
        let (kind, text) = match ended {
            Ok(()) | Err(Failure::Interrupted) => ("ended", String::new()),
            Err(Failure::Usage(text)) => ("usage", text),
            Err(Failure::Error(error)) if error.kind() == ErrorKind::OutOfMemory => {
                ("memory", error.to_string())
            }
            Err(Failure::Error(error)) => ("error", error.to_string()),
            Err(Failure::Bug(text)) => ("error", format!("Rushlight has a bug: {text}")),
            Err(Failure::Busy) => {
                ("error", "another call of Rushlight is still at work in this process".into())
            }
        };
        (kind, text, 0.0)
    }
}
