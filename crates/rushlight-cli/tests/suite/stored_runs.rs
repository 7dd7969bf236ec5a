//! Runs in version 1 of the formats, which commit 0dd084f wrote and SIGTERM stopped after step 3.
//! Beside each `NAME/` are its config file and the metrics of the same run when it is not stopped.

use std::fs;
use std::path::Path;

use serde_json::Value;

use crate::{Ran, Sandbox};

fn with_stored_runs() -> Sandbox {
    let sandbox = Sandbox::new();
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/suite/fixtures/format-1");
    copy_folder(&fixtures, &sandbox.path(""));
    sandbox
}

fn copy_folder(from: &Path, to: &Path) {
    fs::create_dir_all(to).unwrap();
    for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
        let target = to.join(entry.file_name());
        if entry.path().is_dir() {
            copy_folder(&entry.path(), &target);
        } else {
            fs::copy(entry.path(), target).unwrap();
        }
    }
}

fn lines(sandbox: &Sandbox, file: &str) -> Vec<Value> {
    let text = String::from_utf8(sandbox.read(file)).unwrap();
    text.lines().map(|line| line.parse().unwrap()).collect()
}

fn resume(sandbox: &Sandbox, name: &str) -> Ran {
    let ran = sandbox.run(&format!("train --config {name}.toml --resume")).succeeds();
    assert!(ran.stderr.contains("resuming after step 3"), "{ran:?}");
    ran
}

/// Another processor may round differently, so the numbers are not compared by their bits.
#[track_caller]
fn assert_ends_as_unbroken(sandbox: &Sandbox, name: &str) {
    let resumed = lines(sandbox, &format!("{name}/metrics.jsonl"));
    let unbroken = lines(sandbox, &format!("{name}-unbroken.jsonl"));
    assert_eq!(resumed.len(), unbroken.len());
    for (resumed, unbroken) in resumed.iter().zip(&unbroken) {
        for (key, expected) in unbroken.as_object().unwrap() {
            let difference = resumed[key].as_f64().unwrap() - expected.as_f64().unwrap();
            assert!(difference.abs() < 1e-4, "{name}: {resumed} and {unbroken}");
        }
    }
}

#[test]
fn a_stored_run_ends_as_it_would_have_unbroken() {
    let sandbox = with_stored_runs();
    for name in ["text", "lora", "thoughts", "labels"] {
        resume(&sandbox, name);
        assert_ends_as_unbroken(&sandbox, name);
    }
}

#[test]
fn a_stored_adapter_keeps_its_labels() {
    let ran =
        with_stored_runs().run("eval --model labels-adapter --data set/test.csv --device cpu");
    assert!(ran.succeeds().stdout.contains("over 6 examples"));
}
