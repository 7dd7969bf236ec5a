//! A run's result is its best evaluated weights.

use std::fs;

use serde_json::Value;

use crate::tasks::assert_close;
use crate::{Sandbox, TRAIN};

/// A run on this learns what the two texts share, and then its own text by heart.
pub fn overfitting() -> (Sandbox, String) {
    let sandbox = Sandbox::new();
    sandbox.write("other.txt", "a lazy fox jumps the brown dog over quick\n");
    let flags = "--val-data other.txt --steps 60 --eval-every 3 --lr 0.03 --no-sample";
    (sandbox, format!("{TRAIN} {flags}"))
}

pub fn loss_of(sandbox: &Sandbox, model: &str) -> Value {
    let command = format!("eval --model {model} --data other.txt --device cpu --json");
    sandbox.run(&command).json()["loss"].take()
}

/// The line of the metrics with the lowest validation loss.
pub fn lowest(sandbox: &Sandbox) -> Value {
    let loss = |line: &Value| line["val_loss"].as_f64().unwrap_or(f64::INFINITY);
    sandbox.metrics().into_iter().min_by(|one, other| loss(one).total_cmp(&loss(other))).unwrap()
}

#[test]
fn the_best_weights_are_saved_unless_the_last_are_asked_for() {
    let (sandbox, command) = overfitting();
    let ran = sandbox.run(&command).succeeds();
    let (best, summary) = (lowest(&sandbox), sandbox.summary());
    assert!(best["step"].as_u64() < Some(45) && summary["selected_step"] == best["step"], "{best}");
    assert!(ran.stdout.contains(&format!("Kept step {}: validation", best["step"])), "{ran:?}");
    assert_close(&loss_of(&sandbox, "run/model"), &best["val_loss"]);
    assert_close(&loss_of(&sandbox, "tiny"), &summary["before"]["loss"]);

    sandbox.run(&format!("{command} --resume --select last")).succeeds();
    assert_close(&loss_of(&sandbox, "run/model"), &sandbox.metrics()[59]["val_loss"]);
    assert_eq!(sandbox.summary()["selected_step"], 60);
}

#[test]
fn they_outlast_kills_on_one_rank_or_two_and_in_an_adapter() {
    for flags in ["cpu", "cpu,cpu", "cpu,cpu --shard-weights", "cpu --lora 4 --lora-dropout 0.1"] {
        let ((unbroken, command), (broken, _)) = (overfitting(), overfitting());
        let command = command.replace("cpu", flags) + " --save-every 4 --keep 1 --resume";
        unbroken.run(&command).succeeds();
        let best = lowest(&unbroken);
        assert!(best["step"].as_u64() < Some(55), "{flags}: {best}");
        for steps in [5, 14, 27, 50, 58] {
            drop(broken.start_until(&command, steps));
        }
        broken.run(&command).succeeds();
        assert!(broken.result() == unbroken.result(), "{flags}");
        for figures in ["before", "selected", "selected_step"] {
            assert_eq!(broken.summary()[figures], unbroken.summary()[figures]);
        }
        let result = if flags.contains("lora") { "run/adapter" } else { "run/model" };
        assert_close(&loss_of(&broken, result), &best["val_loss"]);
    }
}

#[test]
fn a_run_stops_when_its_patience_is_spent_and_goes_on_with_more() {
    let (sandbox, command) = overfitting();
    let ran = sandbox.run(&format!("{command} --patience 2")).succeeds();
    assert!(ran.stdout.contains("stopped before step 60"), "{ran:?}");
    let (best, steps) = (lowest(&sandbox), sandbox.metrics().len());
    assert_eq!(best["step"], steps - 6);
    assert_close(&loss_of(&sandbox, "run/model"), &best["val_loss"]);

    sandbox.run(&format!("{command} --resume")).succeeds();
    assert_eq!(sandbox.metrics().len(), steps);
    sandbox.run(&format!("{command} --resume --patience 99")).succeeds();
    let (unbroken, _) = overfitting();
    unbroken.run(&command).succeeds();
    assert!(sandbox.result() == unbroken.result());

    fs::remove_dir_all(sandbox.path("run")).unwrap();
    sandbox.run(&format!("{TRAIN} --patience 2 --val-fraction 0")).fails(&["no validation data"]);
}

#[test]
fn a_run_that_made_the_model_worse_says_so_first() {
    let (sandbox, command) = overfitting();
    let ran = sandbox.run(&command).succeeds();
    assert!(ran.stdout.starts_with("Trained") && sandbox.summary()["warning"].is_null(), "{ran:?}");
    fs::rename(sandbox.path("run"), sandbox.path("first")).unwrap();
    sandbox.write("data.txt", "0123456789".repeat(20));
    let further = command.replace("tiny", "first").replace("--eval-every 3", "--eval-every 30");
    let ran = sandbox.run(&further).succeeds();
    let warning = sandbox.summary()["warning"].as_str().unwrap().to_owned();
    assert!(warning.contains("worse") && ran.stdout.starts_with(&warning), "{ran:?}");
    assert!(String::from_utf8(sandbox.read("run/report.html")).unwrap().contains(&warning));
}
