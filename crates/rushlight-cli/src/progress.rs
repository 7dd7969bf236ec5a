//! Progress as a bar on a terminal, and as plain lines elsewhere.

use std::fmt::Display;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use indicatif::{DecimalBytes, HumanCount, ProgressBar, ProgressStyle};
use rushlight_models::Download;
use rushlight_train::Event;

use crate::host::{self, Output};
use crate::output;

const BETWEEN_LINES: Duration = Duration::from_secs(5);
/// Smaller files arrive before anyone could read about them.
const SHOWN_DOWNLOAD_BYTES: u64 = 1 << 20;

/// There is one standard error, which the logger must share with the bar.
static CURRENT: Mutex<Option<Task>> = Mutex::new(None);

struct Task {
    bar: ProgressBar,
    last_line: Instant,
}

fn current() -> MutexGuard<'static, Option<Task>> {
    CURRENT.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Shows `text` beside the bar. Without a terminal it is printed every few seconds, and whenever
/// it is `notable`.
pub fn show(done: u64, total: u64, text: impl Display, notable: bool) {
    host::end_if_interrupted();
    if host::takes(|| Output::Progress { done, total, text: output::printable(&text), notable }) {
        return;
    }
    let mut current = current();
    let task = current.get_or_insert_with(|| {
        let style =
            ProgressStyle::with_template("[{bar:16}] {wide_msg}").expect("a valid template");
        let bar = ProgressBar::new(total).with_style(style.progress_chars("=> "));
        Task { bar, last_line: Instant::now() }
    });
    if !task.bar.is_hidden() {
        task.bar.set_length(total);
        task.bar.set_position(done);
        task.bar.set_message(output::printable(text));
    } else if notable || task.last_line.elapsed() >= BETWEEN_LINES {
        task.last_line = Instant::now();
        drop(current);
        output::note(text);
    }
}

/// Removes the bar.
pub fn clear() {
    if let Some(task) = current().take() {
        task.bar.finish_and_clear();
    }
}

/// Runs `print` with the bar out of its way.
pub fn above_bar<T>(print: impl FnOnce() -> T) -> T {
    match &*current() {
        Some(task) => task.bar.suspend(print),
        None => print(),
    }
}

pub fn download(Download { file, done, total, .. }: Download<'_>) {
    if total >= SHOWN_DOWNLOAD_BYTES {
        let text =
            format_args!("downloading {file}: {} of {}", DecimalBytes(done), DecimalBytes(total));
        show(done, total, text, done == 0 || done == total);
    }
}

/// Shows the events of every command that reads data.
pub fn data(event: Event<'_>) {
    match event {
        Event::Reading { path, layout, task, .. } => {
            output::note(format_args!("{}: {layout} (task: {task})", path.display()))
        }
        Event::Remark { path, remark, .. } => {
            output::note(format_args!("{}: {remark}", path.display()))
        }
        Event::Downloading { download: progress, .. } => download(progress),
        Event::Tokenizing { tokens, .. } => show(
            0,
            1,
            format_args!("tokenizing: {} tokens so far", HumanCount(tokens as u64)),
            false,
        ),
        Event::CheckingImages { done, total, .. } => {
            show(done as u64, total as u64, format_args!("checking images: {done}/{total}"), false)
        }
        Event::Evaluating { done, total, .. } => {
            show(done as u64, total as u64, format_args!("evaluating: row {done}/{total}"), false)
        }
        Event::Scoring { done, total, .. } => show(
            done as u64,
            total as u64,
            format_args!("scoring with the reference: row {done}/{total}"),
            false,
        ),
        Event::Compiling { done, total, .. } => show(
            done as u64,
            total as u64,
            format_args!("compiling: size {}/{total}", done + 1),
            false,
        ),
        _ => {}
    }
}
