//! A run that has diverged is no success, and a noisy one is.

use std::fs;

use rushlight_models::testing::save_tiny_bert;
use serde_json::json;

use crate::{Sandbox, TRAIN};

const BARE: &str = "train --out run --resume --device cpu --no-sample";

#[test]
fn a_diverged_run_fails_and_saves_no_model_however_often_it_is_resumed() {
    for (flags, sign) in [
        ("--steps 20 --lr 5", "its loss rose from"),
        ("--steps 20 --lr 5 --val-fraction 0 --device cpu,cpu", "its loss rose from"),
        ("--steps 20 --lr 1e30 --skip-bad-steps", "of its 20 steps were not finite"),
        ("--steps 20 --lr 1e30 --skip-bad-steps --lora 2", "of its 20 steps were not finite"),
        ("--steps 1 --lr 50", "its loss rose from"),
        ("--steps 1 --lr 50 --val-fraction 0", "its loss rose from"),
        ("--steps 1 --lr 1e30 --skip-bad-steps", "validation loss is not finite"),
        ("--steps 1 --lr 1e30 --val-fraction 0", "not finite after its last update"),
    ] {
        let sandbox = Sandbox::new();
        let train =
            if flags.contains("--device") { &TRAIN.replace(" --device cpu", "") } else { TRAIN };
        sandbox.run(&format!("{train} {flags}")).fails(&["has diverged", sign, "--lr"]);
        assert!(sandbox.path("run/report.html").exists(), "{flags}");
        sandbox.run(BARE).fails(&["has diverged", sign]);
        fs::remove_file(sandbox.path("run/metrics.jsonl")).unwrap();
        sandbox.run(BARE).fails(&["has diverged", sign]);
        assert!(!sandbox.path("run/model").exists() && !sandbox.path("run/adapter").exists());
    }
}

#[test]
fn a_lucky_evaluation_does_not_save_a_diverged_classifier() {
    let sandbox = Sandbox::new();
    save_tiny_bert(&sandbox.path("bert"), json!({}));
    sandbox.write("a.csv", "text,label\na,x\nb,y\nc,y\nd,z\n");
    for seed in 0..4 {
        let flags = format!("--steps 20 --lr 50 --eval-every 1 --seed {seed} --out run{seed}");
        let command =
            format!("train --model bert --data a.csv --val-data a.csv --device cpu {flags}");
        sandbox.run(&command).fails(&["has diverged"]);
    }
}

#[test]
fn a_run_that_diverges_when_it_is_extended_leaves_its_earlier_model() {
    let sandbox = Sandbox::new();
    let slow_rise = "--lr 1000 --warmup 1000 --schedule constant";
    sandbox.run(&format!("{TRAIN} --steps 1 {slow_rise}")).succeeds();
    let good = sandbox.read("run/model/model.safetensors");
    sandbox.run(&format!("{BARE} --steps 12")).fails(&["has diverged"]);
    fs::remove_dir_all(sandbox.path("run/checkpoints")).unwrap();
    sandbox.run(BARE).fails(&["already holds a model, and no checkpoint"]);
    assert!(sandbox.read("run/model/model.safetensors") == good);
}

#[test]
fn easy_rows_at_the_start_and_hard_ones_at_the_end_are_no_divergence() {
    let sandbox = Sandbox::new();
    sandbox.write("data.txt", "a".repeat(300));
    sandbox.run(&format!("{TRAIN} --steps 40 --lr 0.02 --no-sample")).succeeds();
    fs::rename(sandbox.path("run"), sandbox.path("first")).unwrap();

    sandbox.write("data.txt", "a".repeat(260) + "the quick brown fox jumps over the lazy dog");
    let command = TRAIN.replace("tiny", "first/model").replace("batch 2", "batch 1");
    sandbox.run(&format!("{command} --no-shuffle --val-fraction 0 --no-sample")).succeeds();
    let metrics = sandbox.metrics();
    let [start, end] = [0, metrics.len() - 1].map(|at| metrics[at]["loss"].as_f64().unwrap());
    assert!(metrics.len() <= 10 && end > 2.0 * start + 1.0, "{metrics:?}");
}
