//! `--model` with a run's folder, or one of its checkpoints.

use std::fs;

use rushlight_models::testing::save_tiny_llama;
use serde_json::json;

use crate::best_weights::{loss_of, lowest, overfitting};
use crate::tasks::assert_close;

#[test]
fn a_checkpoint_is_its_steps_model_and_a_stopped_run_is_its_best() {
    for (model, flags) in
        [("tiny", ""), ("tiny", " --lora 4"), ("llama", ""), ("llama", " --lora 4")]
    {
        let (sandbox, command) = overfitting();
        save_tiny_llama(&sandbox.path("llama"), json!({"tie_word_embeddings": true}));
        let command = format!("{} --save-every 6 --keep 99{flags}", command.replace("tiny", model));
        drop(sandbox.start_until(&command.replace("--steps 60", "--steps 9999 --warmup 2"), 100));
        let metrics = fs::read_to_string(sandbox.path("run/metrics.jsonl")).unwrap();
        // The run is put back to where a kill after step 60 leaves it.
        sandbox
            .write("run/metrics.jsonl", String::from_iter(metrics.split_inclusive('\n').take(60)));
        for name in sandbox.list("run/checkpoints") {
            if !("step-00000006"..="step-00000060.t").contains(&&*name) {
                fs::remove_file(sandbox.path("run/checkpoints").join(name)).unwrap();
            }
        }
        for step in [6, 60] {
            let loss = loss_of(&sandbox, &format!("run/checkpoints/step-{step:08}.safetensors"));
            assert_close(&loss, &sandbox.metrics()[step - 1]["val_loss"]);
        }
        assert_close(&loss_of(&sandbox, "run"), &lowest(&sandbox)["val_loss"]);
        sandbox.run("generate --model run --prompt the --max-tokens 3 --device cpu").succeeds();

        let further = command.replace(&format!("--model {model}"), "--model run");
        sandbox
            .run(
                &further
                    .replace("--out run", "--out next")
                    .replace("--steps 60", "--steps 1")
                    .replace("0.03", "0"),
            )
            .succeeds();
        let next: serde_json::Value =
            serde_json::from_slice(&sandbox.read("next/summary.json")).unwrap();
        assert_close(&next["before"]["loss"], &lowest(&sandbox)["val_loss"]);
    }
}

#[test]
fn a_killed_run_reports_its_best_step_and_is_no_base_for_a_lone_adapter() {
    let (sandbox, command) = overfitting();
    drop(sandbox.start_until(
        &command.replace("--steps 60", "--steps 9999 --warmup 2 --save-every 50"),
        60,
    ));
    sandbox.run("report run").succeeds();
    let page = String::from_utf8(sandbox.read("comparison.html")).unwrap();
    let loss = format!("→ {:.4}", lowest(&sandbox)["val_loss"].as_f64().unwrap());
    assert!(page.contains(&loss) && page.contains("of 9999, not finished"), "{loss} in {page}");
    let further = command.replace("--out run", "--out next").replace("tiny", "run");
    sandbox.run(&format!("{further} --lora 2 --no-merge")).fails(&["base would be a checkpoint"]);
}

#[test]
fn a_run_that_has_saved_nothing_says_so() {
    let (sandbox, command) = overfitting();
    drop(sandbox.start_until(&command.replace("--steps 60", "--steps 99999"), 2));
    sandbox.run("eval --model run --data other.txt --device cpu").fails(&["run", "saved neither"]);
}
