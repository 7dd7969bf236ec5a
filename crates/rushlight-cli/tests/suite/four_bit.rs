//! `--bits 4` and `--no-merge`.

use std::fs;

use crate::bad_input::assert_wrong_usage;
use crate::{Sandbox, TRAIN};

const QLORA: &str = "--lora 2 --bits 4 --lr 0.01 --schedule constant --warmup 0 --no-sample";

fn loss(sandbox: &Sandbox, model: &str) -> f64 {
    let ended = sandbox.run(&format!("eval --model {model} --data data.txt --device cpu --json"));
    ended.json()["loss"].as_f64().unwrap()
}

#[test]
fn a_run_in_four_bits_resumes_exactly_and_its_results_agree() {
    let [whole, parts] = [Sandbox::new(), Sandbox::new()];
    whole.run(&format!("{TRAIN} {QLORA} --steps 4 --eval-every 2")).succeeds();
    parts.run(&format!("{TRAIN} {QLORA} --steps 2 --eval-every 2")).succeeds();
    parts.run("train --out run --resume --steps 4 --device cpu --no-sample").succeeds();
    assert!(whole.result() == parts.result());

    let (rounded, trained) = (loss(&whole, "tiny --bits 4"), loss(&whole, "run/adapter"));
    assert!(rounded != loss(&whole, "tiny") && trained < rounded);
    assert!((trained - loss(&whole, "run/model")).abs() < 1e-5);
    whole.run("generate --model run/adapter --prompt the --max-tokens 2 --device cpu").succeeds();
}

#[test]
fn four_bits_need_lora_and_cannot_join_a_run_midway() {
    let sandbox = Sandbox::new();
    for (flags, phrase) in [
        ("--bits 4", "add --lora 16"),
        ("--no-merge", "add --lora 16"),
        ("--lora 2 --bits 8", "--bits"),
    ] {
        assert_wrong_usage(&sandbox.run(&format!("{TRAIN} {flags}")), phrase);
    }
    sandbox.run(&format!("{TRAIN} --bits 4 --resume")).fails(&["frozen", "--lora"]);
    sandbox.run(&format!("{TRAIN} --no-merge --resume")).fails(&["--no-merge needs --lora"]);
    sandbox.run(&format!("{TRAIN} --lora 2 --steps 1 --no-sample")).succeeds();
    sandbox.run(&format!("{TRAIN} --bits 4 --steps 2 --resume")).fails(&["bits"]);
}

#[test]
fn a_run_that_does_not_merge_has_only_its_adapter_even_when_resumed() {
    let sandbox = Sandbox::new();
    sandbox.run(&format!("{TRAIN} {QLORA} --steps 1 --no-merge")).succeeds();
    let resume = "train --out run --resume --steps 2 --device cpu";
    assert!(sandbox.run(resume).succeeds().stdout.contains("The model is in run/adapter"));
    fs::remove_dir_all(sandbox.path("run/checkpoints")).unwrap();
    assert!(sandbox.run(resume).succeeds().stdout.contains("already taken"));
    assert!(!sandbox.path("run/model").exists());
}

#[test]
fn a_run_can_merge_later_and_then_never_leaves_its_model_behind() {
    let sandbox = Sandbox::new();
    sandbox.run(&format!("{TRAIN} {QLORA} --steps 1 --no-merge")).succeeds();
    sandbox.run(&format!("{TRAIN} --resume --merge --no-sample")).succeeds();
    sandbox.run(&format!("{TRAIN} --resume --steps 3 --no-merge --no-sample")).succeeds();
    assert!((loss(&sandbox, "run/adapter") - loss(&sandbox, "run/model")).abs() < 1e-5);
}
