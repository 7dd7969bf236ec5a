//! The `rushlight` command, for its binary and for the Python package. It is no API for other programs.

mod commands;
mod config_file;
mod data_flags;
mod examples;
mod flags;
#[cfg(test)]
mod flags_page;
mod home;
pub mod host;
mod output;
mod progress;
mod ranks;
mod signals;
mod writer;

use std::ffi::OsString;
use std::time::Instant;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use rushlight::{Error, ErrorKind, Result};

use crate::commands::{
    bench, bench_pipeline, chat, completions, devices, eval, export, generate, predict, report,
    train, train_flags,
};
use crate::signals::Signals;

const FAILURE: u8 = 1;
const WRONG_USAGE: u8 = 2;

/// Fine-tune and run language models, classifiers and embedders on a GPU or a CPU.
#[derive(Parser)]
#[command(name = "rushlight", version, after_help = examples::ALL)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// List the devices that --device takes
    Devices(devices::Flags),
    /// Fine-tune a model on text, chats, labelled examples or pairs, or train one from scratch
    #[command(after_help = examples::TRAIN)]
    Train(Box<train_flags::Flags>),
    /// Measure a model's loss and its task's measures, or grade its answers
    #[command(after_help = examples::EVAL)]
    Eval(eval::Flags),
    /// Continue a prompt, or answer it
    #[command(after_help = examples::GENERATE)]
    Generate(generate::Flags),
    /// Hold a conversation with a model
    #[command(after_help = examples::CHAT)]
    Chat(chat::Flags),
    /// Answer, label, score, tag or embed each input, as JSON lines
    #[command(after_help = examples::PREDICT)]
    Predict(predict::Flags),
    /// Write GGUF for llama.cpp and Ollama, or a folder with the adapter merged in
    #[command(after_help = examples::EXPORT)]
    Export(export::Flags),
    /// Write one page that compares runs
    #[command(after_help = examples::REPORT)]
    Report(report::Flags),
    /// Measure speed
    #[command(subcommand, after_help = examples::BENCH)]
    Bench(Bench),
    /// Print a script with which a shell completes commands and flags
    #[command(after_help = examples::COMPLETIONS)]
    Completions(completions::Flags),
}

#[derive(Subcommand)]
enum Bench {
    /// Time a training step, with random weights and tokens
    Train(bench::Flags),
    /// Measure how long a checkpoint holds up those steps
    Save(bench::SaveFlags),
    /// Measure what a timer on every step costs
    Timer(bench::Flags),
    /// Time many tensors from one rank to another, packed and one by one
    Pipeline(bench_pipeline::Flags),
}

const TO_EVALUATE_IN_LESS: &str =
    "lower --batch, which keeps the result; for answers, shorten the prompts or lower --max-tokens";

/// Is the whole of a process with these `arguments`, and returns its exit status.
pub fn main(arguments: Vec<OsString>) -> u8 {
    let started = Instant::now();
    quiet_wayland();
    output::install();
    let signals = Signals::install();
    let command = match parse(arguments) {
        Ok(command) => command,
        // Not left to clap, which would print a mistaken argument as it is.
        Err(Unparsed::Mistake(text)) => {
            output::note(text);
            return WRONG_USAGE;
        }
        Err(Unparsed::Help(text)) => return output::result(text).map_or(FAILURE, |()| 0),
    };
    let Err(error) = run(command, &signals, started) else { return signals.status().unwrap_or(0) };
    output::error(&error);
    if error.kind() == ErrorKind::Communication { signals.failure_status() } else { FAILURE }
}

fn run(command: Command, signals: &Signals, started: Instant) -> Result<()> {
    let (result, to_save_memory) = match command {
        Command::Completions(flags) => {
            (completions::run(&flags, Cli::command()), "close other programs")
        }
        Command::Devices(flags) => (devices::run(&flags), "close other programs"),
        Command::Train(flags) => (
            train::run(&flags, signals, started),
            "lower --batch and raise --accumulate by the same factor, which keeps the result; or leave room for other programs with --memory",
        ),
        Command::Eval(flags) => (eval::run(flags), TO_EVALUATE_IN_LESS),
        Command::Predict(flags) => (predict::run(&flags), TO_EVALUATE_IN_LESS),
        Command::Chat(flags) => (chat::run(&flags), "use a smaller model or another --device"),
        Command::Export(flags) => (export::run(&flags, signals), "close other programs"),
        Command::Report(flags) => (report::run(&flags), "close other programs"),
        Command::Generate(flags) => {
            (generate::run(&flags), "use a smaller model or another --device")
        }
        Command::Bench(Bench::Train(flags)) => {
            (bench::run(&flags, started), "lower --batch or --seq")
        }
        Command::Bench(Bench::Timer(flags)) => (bench::timer(&flags), "lower --batch or --seq"),
        Command::Bench(Bench::Pipeline(flags)) => {
            (bench_pipeline::run(&flags, signals), "lower --tensors or --kib")
        }
        Command::Bench(Bench::Save(flags)) => (bench::save(&flags), "lower --batch or --seq"),
    };
    progress::clear();
    // A refusal by the plan has its own advice, on a further line.
    result.map_err(|error| match error.kind() {
        ErrorKind::OutOfMemory if !error.to_string().contains('\n') => {
            Error::new(error.kind(), format!("{error}\nTo use less memory, {to_save_memory}."))
        }
        _ => error,
    })
}

/// What is shown in the place of a command's work.
enum Unparsed {
    Help(String),
    Mistake(String),
}

/// The command line with its config file.
fn parse(arguments: Vec<OsString>) -> std::result::Result<Command, Unparsed> {
    let cli = || home::expand_in_paths(Cli::command());
    let arguments = config_file::expand(cli(), arguments)
        .map_err(|problem| Unparsed::Mistake(format!("error: {problem}")))?;
    let parsed = cli().try_get_matches_from(arguments).and_then(|it| Cli::from_arg_matches(&it));
    parsed.map(|cli| cli.command).map_err(|error| {
        let error = train_flags::explain_missing_rank(error);
        let text = error.to_string().trim_end().to_owned();
        if error.use_stderr() { Unparsed::Mistake(text) } else { Unparsed::Help(text) }
    })
}

/// Mesa's drivers look for a Wayland display, and print "error: ..." where there is no desktop
/// session, as in a container. Given a folder that cannot hold a socket, they say nothing.
fn quiet_wayland() {
    if cfg!(target_os = "linux") && std::env::var_os("XDG_RUNTIME_DIR").is_none() {
        // SAFETY: `main` calls this before any other thread starts.
        unsafe { std::env::set_var("XDG_RUNTIME_DIR", "/dev/null") };
    }
}
