//! A grader of the user's own, as a process that answers each line of JSON with a number.
//!
//! Threads do the writing and the reading, so that no pipe can hold the run up past the timeout.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender, TrySendError};
use std::thread;
use std::time::{Duration, Instant};

use rushlight::Result;
use serde_json::Value;

use crate::data::limits::UNREAD_ANSWERS;
use crate::errors::invalid;

const USUAL_TIMEOUT_SECONDS: usize = 60;
const POLL: Duration = Duration::from_millis(10);
const LONGEST_LINE: u64 = 200;

pub(crate) struct GraderCommand {
    child: Child,
    /// Ends all that the grader has started when its input closes, as it does however we end.
    warden: Option<Child>,
    /// Dropping this closes the grader's input.
    questions: Option<SyncSender<String>>,
    replies: Receiver<String>,
    timeout: Duration,
    interrupt: Arc<AtomicBool>,
}

impl GraderCommand {
    pub fn start(
        command: &str,
        timeout_seconds: Option<usize>,
        interrupt: Arc<AtomicBool>,
    ) -> Result<Self> {
        let (mut child, warden) = spawn(command)
            .map_err(|error| invalid(format_args!("cannot start the grader: {error}")))?;
        let (mut input, output) =
            child.stdin.take().zip(child.stdout.take()).expect("both are piped");
        let ((questions, asked), (replied, replies)) =
            (mpsc::sync_channel::<String>(UNREAD_ANSWERS), mpsc::sync_channel(0));
        thread::spawn(move || asked.iter().try_for_each(|line| input.write_all(line.as_bytes())));
        thread::spawn(move || {
            let (mut output, mut line) = (BufReader::new(output), Vec::new());
            while output
                .by_ref()
                .take(LONGEST_LINE)
                .read_until(b'\n', &mut line)
                .is_ok_and(|read| read > 0)
                && replied.send(String::from_utf8_lossy(&line).trim().to_owned()).is_ok()
            {
                line.clear();
            }
        });
        let timeout = Duration::from_secs(timeout_seconds.unwrap_or(USUAL_TIMEOUT_SECONDS) as u64);
        Ok(Self { child, warden, questions: Some(questions), replies, timeout, interrupt })
    }

    /// The error says what the grader did.
    pub fn grade(&mut self, question: &Value) -> std::result::Result<f64, String> {
        // A grader that has closed its input shows by its reply.
        if let Some(questions) = &self.questions
            && let Err(TrySendError::Full(_)) = questions.try_send(format!("{question}\n"))
        {
            return Err(format!(
                "wrote grades for {UNREAD_ANSWERS} answers that it has not read; it must read a line for each grade"
            ));
        }
        match self.next_line() {
            Ok(line) => line.parse().ok().filter(|grade: &f64| grade.is_finite()).ok_or_else(|| {
                format!("wrote {line:?}, which is no number; it may write other things to its standard error")
            }),
            Err(RecvTimeoutError::Timeout) => Err(format!(
                "gave no grade within {} s; have it flush its output after each line, or raise --grader-timeout",
                self.timeout.as_secs()
            )),
            Err(RecvTimeoutError::Disconnected) => {
                Err("ended without a grade; it must go on reading lines until its input ends".into())
            }
        }
    }

    fn next_line(&self) -> std::result::Result<String, RecvTimeoutError> {
        let asked = Instant::now();
        while self.waits_since(asked) {
            match self.replies.recv_timeout(POLL) {
                Err(RecvTimeoutError::Timeout) => {}
                reply => return reply,
            }
        }
        Err(RecvTimeoutError::Timeout)
    }

    fn waits_since(&self, start: Instant) -> bool {
        start.elapsed() < self.timeout && !self.interrupt.load(Ordering::Relaxed)
    }

    /// Fails if a line follows the last grade.
    pub fn check_silence(&self) -> std::result::Result<(), String> {
        let Ok(line) = self.replies.recv_timeout(POLL) else { return Ok(()) };
        refuse_extra(&line)
    }

    /// Waits for it to end.
    pub fn finish(mut self) -> std::result::Result<(), String> {
        self.questions = None;
        let asked = Instant::now();
        while self.waits_since(asked) {
            match self.replies.recv_timeout(POLL) {
                Ok(line) => refuse_extra(&line)?,
                Err(RecvTimeoutError::Disconnected) => match self.child.try_wait() {
                    Ok(None) => thread::sleep(POLL),
                    Ok(Some(status)) if !status.success() => {
                        return Err(format!("ended with {status}"));
                    }
                    _ => return Ok(()),
                },
                Err(RecvTimeoutError::Timeout) => {}
            }
        }
        log::warn!("the grader did not end with its input, and was stopped");
        Ok(())
    }
}

/// A further line means that grades went to the wrong answers.
fn refuse_extra(line: &str) -> std::result::Result<(), String> {
    if line.is_empty() {
        return Ok(());
    }
    Err(format!("wrote more lines than there are answers, such as {line:?}"))
}

impl Drop for GraderCommand {
    fn drop(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).ok();
        // Waiting closes its input.
        if let Some(warden) = &mut self.warden {
            warden.wait().ok();
        }
    }
}

/// The grader and its warden, in a process group of their own.
#[cfg(unix)]
fn spawn(command: &str) -> io::Result<(Child, Option<Child>)> {
    use std::os::unix::process::CommandExt;
    let shell = |script: &str, group: u32, output: Stdio| {
        Command::new("sh")
            .args(["-c", script])
            .process_group(group as i32)
            .stdin(Stdio::piped())
            .stdout(output)
            .spawn()
    };
    let warden = shell("read -r line; kill -s KILL 0", 0, Stdio::null())?;
    Ok((shell(command, warden.id(), Stdio::piped())?, Some(warden)))
}

#[cfg(windows)]
fn spawn(command: &str) -> io::Result<(Child, Option<Child>)> {
    use std::os::windows::process::CommandExt;
    let mut shell = Command::new("cmd");
    Ok((
        shell.arg("/C").raw_arg(command).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?,
        None,
    ))
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    #[test]
    fn a_grader_that_writes_without_reading_is_refused() {
        let mut grader = GraderCommand::start("yes 1", None, Arc::default()).unwrap();
        // More than a pipe holds.
        assert_eq!(grader.grade(&"a".repeat(2 << 20).into()), Ok(1.0));
        let problem = (0..=UNREAD_ANSWERS).find_map(|_| grader.grade(&Value::Null).err());
        assert!(problem.unwrap().contains("1024 answers that it has not read"));
    }
}
