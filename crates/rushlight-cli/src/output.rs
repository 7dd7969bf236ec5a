//! Results go to standard output, and all else to standard error. Nothing that a terminal would
//! obey reaches either.

use std::cell::Cell;
use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::sync::{LazyLock, Once};
use std::time::Duration;

use log::{Level, LevelFilter, Log, Metadata, Record};
use rushlight::{Error, ErrorKind, Result};

use crate::host::{self, Output};
use crate::progress;

/// Asked at the start, since a terminal that has closed no longer says that it is one.
static BEGAN_ON_TERMINAL: LazyLock<bool> = LazyLock::new(|| io::stdout().is_terminal());

thread_local! {
    static IS_QUIET: Cell<bool> = const { Cell::new(false) };
}

/// Leaves progress and warnings to rank 0, which has the same to say.
pub fn quiet_this_thread() {
    IS_QUIET.set(true);
}

/// `text`, with the characters that a terminal would obey spelled out: the controls but for tabs
/// and line ends, and those that reorder text. They are spelled as in JSON, so that JSON keeps its value.
pub fn printable(text: impl Display) -> String {
    let text = text.to_string();
    let mut shown = String::with_capacity(text.len());
    for (at, character) in text.char_indices() {
        let reorders = matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        match character {
            '\r' if !text[at..].starts_with("\r\n") => shown += "\\r",
            '\r' | '\n' | '\t' => shown.push(character),
            _ if character.is_control() || reorders => {
                shown += &format!("\\u{:04x}", u32::from(character));
            }
            _ => shown.push(character),
        }
    }
    shown
}

/// Prints a result. A reader that has gone away, as `head` or a closed terminal has, is no failure.
pub fn result(text: impl Display) -> Result<()> {
    part(format_args!("{text}\n")).map(drop)
}

/// Prints a part of a result at once, and says whether anyone still reads.
pub fn part(text: impl Display) -> Result<bool> {
    progress::clear();
    if host::takes(|| Output::Result(printable(&text))) {
        return Ok(true);
    }
    match io::stdout().write_all(printable(text).as_bytes()).and_then(|()| io::stdout().flush()) {
        Ok(()) => Ok(true),
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe || *BEGAN_ON_TERMINAL => Ok(false),
        Err(error) => {
            Err(Error::new(ErrorKind::Io, format!("cannot write to standard output: {error}")))
        }
    }
}

/// Prints a line of progress or a warning. Work goes on if nobody can read it.
pub fn note(text: impl Display) {
    if !IS_QUIET.get() {
        print_line(text);
    }
}

/// Prints what stands before a line that the user types.
pub fn ask(text: &str) {
    io::stderr().write_all(text.as_bytes()).ok();
}

/// Prints the error that ends the process, unless another thread has.
pub fn error(text: impl Display) {
    static PRINTED: Once = Once::new();
    PRINTED.call_once(|| print_line(format_args!("error: {text}")));
}

fn print_line(text: impl Display) {
    let line = printable(text) + "\n";
    if !host::takes(|| Output::Note(line.clone())) {
        progress::above_bar(|| io::stderr().write_all(line.as_bytes()).ok());
    }
}

/// Called first. Shows the libraries' warnings, or as much as `RUSHLIGHT_LOG` names (`info`, `debug`, …).
pub fn install() {
    LazyLock::force(&BEGAN_ON_TERMINAL);
    let level = std::env::var("RUSHLIGHT_LOG").ok().and_then(|level| level.parse().ok());
    if log::set_logger(&Logger).is_ok() {
        log::set_max_level(level.unwrap_or(LevelFilter::Warn));
    }
}

struct Logger;

impl Log for Logger {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.level() <= Level::Warn || metadata.target().starts_with("rushlight")
    }

    fn log(&self, record: &Record<'_>) {
        if self.enabled(record.metadata()) {
            let label = match record.level() {
                Level::Error | Level::Warn => "warning".to_owned(),
                other => other.as_str().to_lowercase(),
            };
            note(format_args!("{label}: {}", record.args()));
        }
    }

    fn flush(&self) {}
}

/// The ending of a noun after `count`.
pub fn plural(count: usize) -> &'static str {
    if count == 1 { "" } else { "s" }
}

/// A duration to the second, such as `3m 07s`.
pub fn clock(duration: Duration) -> String {
    match duration.as_secs_f64().round() as u64 {
        seconds @ ..60 => format!("{seconds}s"),
        seconds @ ..3600 => format!("{}m {:02}s", seconds / 60, seconds % 60),
        seconds => format!("{}h {:02}m", seconds / 3600, seconds / 60 % 60),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn controls_are_spelled_out_and_other_text_stays() {
        assert_eq!(printable("\x1b[2J\x07\u{9b}a\rb\u{202e}"), r"\u001b[2J\u0007\u009ba\rb\u202e");
        let plain = "a\tb\r\nżółć \\n שלום 👩\u{200d}🔬\n";
        assert_eq!(printable(plain), plain);
    }

    #[test]
    fn json_keeps_its_value() {
        let text = String::from_iter(('\0'..'\u{3000}').flat_map(|character| ['\\', character]));
        let shown = printable(json!({"text": text}));
        assert!(!shown.contains(char::is_control));
        assert_eq!(shown.parse::<Value>().unwrap()["text"], text);
    }
}
