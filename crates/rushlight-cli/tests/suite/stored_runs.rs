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

pub fn copy_folder(from: &Path, to: &Path) {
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
    for name in ["text", "lora", "undropped-labels"] {
        let warnings = resume(&sandbox, name).stderr;
        assert_eq!(warnings.contains("no longer bit-exact"), name != "text", "{warnings}");
        assert_ends_as_unbroken(&sandbox, name);
    }
}

#[test]
fn a_stored_run_whose_rows_were_padded_draws_other_dropout_and_says_so() {
    let sandbox = with_stored_runs();
    let warnings = resume(&sandbox, "labels").stderr;
    assert!(warnings.contains("no longer bit-exact") && warnings.contains("padded"), "{warnings}");
    let [resumed, unbroken] = ["labels/metrics.jsonl", "labels-unbroken.jsonl"]
        .map(|file| Vec::from_iter(lines(&sandbox, file).iter().map(|line| line["lr"].clone())));
    assert_eq!(resumed, unbroken);
}

#[test]
fn a_stored_run_whose_chats_are_rendered_otherwise_goes_on_with_a_warning() {
    let sandbox = with_stored_runs();
    let warnings = resume(&sandbox, "thoughts").stderr;
    assert!(
        warnings.contains("no longer bit-exact") && warnings.contains("the chats' text"),
        "{warnings}"
    );
    assert_eq!(lines(&sandbox, "thoughts/metrics.jsonl").len(), 12);

    // From now on its tokens are known.
    let chats = String::from_utf8(sandbox.read("thoughts.jsonl")).unwrap();
    sandbox.write("thoughts.jsonl", chats.replacen("owl", "oak", 1));
    sandbox.run("train --config thoughts.toml --resume --steps 13").fails(&["checksum"]);
}

#[test]
fn a_stored_run_on_chats_refuses_other_data() {
    let sandbox = with_stored_runs();
    for (name, data) in [("lora", "pairs.jsonl"), ("thoughts", "thoughts.jsonl")] {
        let rows = String::from_utf8(sandbox.read(data)).unwrap();
        sandbox.write(data, rows.replace("owl", "oak"));
        sandbox.run(&format!("train --config {name}.toml --resume")).fails(&["checksum"]);
    }
}

#[test]
fn a_stored_run_keeps_the_rows_that_are_now_unscored_or_refused() {
    let sandbox = with_stored_runs();
    // Version 1 took no notice of either field.
    let rows = String::from_utf8(sandbox.read("thoughts.jsonl")).unwrap();
    let with = |field: &str| format!(r#""assistant", {field}, "#);
    let rows =
        rows.replacen(r#""assistant", "reas"#, &(with(r#""train": false"#) + r#""reas"#), 12);
    let rows =
        rows.replacen(r#""assistant", "reas"#, &(with(r#""loss_weight": 0.5"#) + r#""reas"#), 1);
    sandbox.write("thoughts.jsonl", rows);
    assert!(resume(&sandbox, "thoughts").stderr.contains("the chats' text"));
    assert!(lines(&sandbox, "thoughts/metrics.jsonl").iter().all(|line| line["loss"].is_number()));
}

#[test]
fn a_stored_adapter_keeps_its_labels() {
    let ran =
        with_stored_runs().run("eval --model labels-adapter --data set/test.csv --device cpu");
    assert!(ran.succeeds().stdout.contains("over 6 examples"));
}

#[test]
fn a_stored_run_needs_only_its_paths_and_then_nothing() {
    let sandbox = with_stored_runs();
    let bare = |name| format!("train --out {name} --resume --device cpu --no-sample");
    sandbox.run(&bare("text")).fails(&["does not say", "--model"]);
    for (name, model, data) in [("text", "gpt2", "book.txt"), ("lora", "llama", "pairs.jsonl")] {
        let ran = sandbox.run(&format!("{} --model {model} --data {data}", bare(name))).succeeds();
        assert!(name == "text" || ran.stderr.contains("up to 1024 tokens"), "{ran:?}");
        assert_ends_as_unbroken(&sandbox, name);
        assert!(sandbox.run(&bare(name)).succeeds().stdout.contains("already taken"));
        sandbox.run(&format!("{} --steps 13", bare(name))).succeeds();
        let stored: Value =
            serde_json::from_slice(&sandbox.read(&format!("{name}/run.json"))).unwrap();
        assert!(stored["version"] == 2 && stored["settings"]["is_version_1"] == true);
    }
}

#[test]
fn a_stored_run_takes_its_defaults_spelled_out_and_refuses_other_values() {
    let sandbox = with_stored_runs();
    let with = |flags| sandbox.run(&format!("train --config text.toml --resume {flags}"));
    with("--seed 0").fails(&["seed was 3 and is now 0"]);
    with("--val-fraction 0.5").fails(&["val_fraction was \"default\" and is now 0.5"]);
    with("--val-fraction 0.05 --dropout 0.1 --warmup 0.2 --task text").succeeds();
    assert_ends_as_unbroken(&sandbox, "text");
}
