//! Tests of the real binary, on a tiny model that they make themselves and with no network.

mod answers;
mod bad_input;
mod best_weights;
mod chats;
mod columns;
mod commands;
mod config_file;
mod data_sets;
mod distillation;
mod divergence;
mod families;
mod four_bit;
mod graded_runs;
#[cfg(unix)]
mod guides;
mod half_precision;
mod held_out;
mod hub;
mod images;
mod labels;
mod memory;
mod objectives;
mod outputs;
mod predicted_rows;
mod preferences;
mod profile;
mod ranks;
mod reports;
mod resume;
#[cfg(unix)]
mod rewards;
mod runs_as_models;
mod sharded_weights;
#[cfg(unix)]
mod signals;
mod stored_runs;
mod tasks;
mod terminal;
mod text_files;
mod tuned_models;
mod unsaid;

use std::path::PathBuf;
use std::process::{Child, Command, Output, Stdio};
use std::time::Duration;
use std::{fs, thread};

use rushlight_models::testing::save_tiny_gpt2;
use serde_json::{Value, json};
use tempfile::TempDir;

const TRAIN: &str = "train --model tiny --data data.txt --out run --batch 2 --device cpu";
const EVAL: &str = "eval --model tiny --data data.txt --device cpu";

/// A working folder that holds the model `tiny` and the text `data.txt`.
struct Sandbox(TempDir);

impl Sandbox {
    fn new() -> Self {
        let sandbox = Self(tempfile::tempdir().unwrap());
        save_tiny_gpt2(&sandbox.path("tiny"), json!({}));
        sandbox.write("data.txt", "the quick brown fox jumps over the lazy dog\n".repeat(4));
        sandbox
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.path(name), contents).unwrap();
    }

    fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    fn metrics(&self) -> Vec<Value> {
        let bytes = self.read("run/metrics.jsonl");
        String::from_utf8(bytes).unwrap().lines().map(|line| line.parse().unwrap()).collect()
    }

    fn summary(&self) -> Value {
        serde_json::from_slice(&self.read("run/summary.json")).unwrap()
    }

    /// One figure of each step.
    fn curve(&self, name: &str) -> Vec<f64> {
        self.metrics().iter().map(|line| line[name].as_f64().unwrap_or(f64::NAN)).collect()
    }

    /// The names in a folder, sorted.
    fn list(&self, name: &str) -> Vec<String> {
        let entries = fs::read_dir(self.path(name)).unwrap();
        let mut names: Vec<_> =
            entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    /// The bytes of the run's metrics and weights.
    fn result(&self) -> [Vec<u8>; 2] {
        ["run/metrics.jsonl", "run/model/model.safetensors"].map(|name| self.read(name))
    }

    /// Starts a run, and returns once its metrics hold `steps` lines or it has ended.
    fn start_until(&self, arguments: &str, steps: usize) -> Running {
        let mut command = self.command(arguments);
        let child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let mut running = Running(Some(child));
        let lines = || {
            fs::read_to_string(self.path("run/metrics.jsonl")).unwrap_or_default().lines().count()
        };
        while lines() < steps && running.child().try_wait().unwrap().is_none() {
            thread::sleep(Duration::from_millis(1));
        }
        running
    }

    fn command(&self, arguments: &str) -> Command {
        let mut command = self.program(env!("CARGO_BIN_EXE_rushlight"));
        command.args(arguments.split(' '));
        command
    }

    /// A program that works here, cut off from the user's hub, token, proxy and GPUs.
    fn program(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        for (name, _) in std::env::vars_os() {
            let upper = name.to_string_lossy().to_uppercase();
            if ["HF_", "HUGGING", "TRANSFORMERS_"].iter().any(|start| upper.starts_with(start))
                || upper.ends_with("_PROXY")
            {
                command.env_remove(name);
            }
        }
        command.current_dir(self.0.path());
        command.env("HF_HOME", "hf").env("HF_HUB_OFFLINE", "1").env("CUDA_VISIBLE_DEVICES", "");
        command
    }

    fn run(&self, arguments: &str) -> Ran {
        Ran::from(&mut self.command(arguments))
    }
}

#[track_caller]
fn assert_close(found: &[f64], expected: &[f64], tolerance: f64) {
    let are_close = found.iter().zip(expected).all(|(one, other)| (one - other).abs() <= tolerance);
    assert!(are_close && found.len() == expected.len(), "{found:?}, not {expected:?}");
}

/// A process that is killed when this is dropped.
struct Running(Option<Child>);

impl Running {
    fn child(&mut self) -> &mut Child {
        self.0.as_mut().unwrap()
    }

    fn wait(mut self) -> Ran {
        self.0.take().unwrap().wait_with_output().unwrap().into()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if let Some(mut child) = self.0.take() {
            child.kill().and_then(|()| child.wait()).ok();
        }
    }
}

#[derive(Debug)]
struct Ran {
    status: Option<i32>,
    stdout: String,
    stderr: String,
}

impl From<&mut Command> for Ran {
    fn from(command: &mut Command) -> Self {
        command.output().unwrap().into()
    }
}

impl From<Output> for Ran {
    fn from(output: Output) -> Self {
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Self { status: output.status.code(), stdout, stderr }
    }
}

impl Ran {
    #[track_caller]
    fn succeeds(self) -> Self {
        assert_eq!(self.status, Some(0), "{self:?}");
        self
    }

    #[track_caller]
    fn json(self) -> Value {
        self.succeeds().stdout.parse().unwrap()
    }

    #[track_caller]
    fn lines(self) -> Vec<Value> {
        self.succeeds().stdout.lines().map(|line| line.parse().unwrap()).collect()
    }

    /// Asserts status 1 and no result, with one error that holds each of `phrases`.
    #[track_caller]
    fn fails(&self, phrases: &[&str]) {
        assert_eq!((self.status, &*self.stdout), (Some(1), ""), "{self:?}");
        let errors: Vec<_> = self.stderr.split("error: ").skip(1).collect();
        let error = errors.join("error: ");
        assert_eq!(
            self.stderr.lines().filter(|line| line.starts_with("error: ")).count(),
            1,
            "{self:?}"
        );
        assert!(phrases.iter().all(|phrase| error.contains(phrase)), "{phrases:?} in {self:?}");
    }
}
