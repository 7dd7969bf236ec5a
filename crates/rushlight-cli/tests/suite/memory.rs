//! `--memory`, and the plan that a run prints.

use std::fs;

use rushlight_models::testing::edit_json;
use serde_json::json;

use crate::bad_input::assert_wrong_usage;
use crate::{EVAL, Sandbox, TRAIN};

/// The logits of one of its rows take 32 MB.
fn with_a_large_vocabulary() -> Sandbox {
    let sandbox = Sandbox::new();
    edit_json(&sandbox.path("tiny/config.json"), json!({"vocab_size": 1 << 18, "n_embd": 2}));
    sandbox
}

#[test]
fn a_batch_that_does_not_fit_goes_in_smaller_passes() {
    let train = TRAIN.replace("batch 2", "batch 256") + " --from-scratch --steps 1 --no-sample";
    let ran = with_a_large_vocabulary().run(&format!("{train} --memory 0.3")).succeeds();
    let tokens = figure_after(" GB of 0.3 GB; passes of up to ", &ran.stderr);
    assert!(tokens < 256.0 * 32.0, "{ran:?}");
}

#[test]
fn a_run_that_cannot_fit_says_what_would_before_it_reads_the_weights() {
    let sandbox = with_a_large_vocabulary();
    fs::remove_file(sandbox.path("tiny/model.safetensors")).unwrap();
    let phrases = ["needs at least", "--memory allows 0.001 GB", "--lora 16", "--bits 4"];
    sandbox.run(&format!("{TRAIN} --memory 0.001")).fails(&phrases);
    assert!(!sandbox.path("run").exists());

    let refused = sandbox.run(&format!("{TRAIN} --memory 0.001 --dry-run"));
    assert!(refused.status == Some(1) && refused.stderr.contains("needs at least"), "{refused:?}");
    let planned = sandbox.run(&format!("{TRAIN} --dry-run")).succeeds().stdout;
    assert!(
        planned.contains("memory on cpu: ") && planned.contains("nothing recomputed"),
        "{planned}"
    );
}

/// The figure that follows `words` in `text`.
fn figure_after(words: &str, text: &str) -> f64 {
    let rest = text.split_once(words).unwrap_or_else(|| panic!("{text}")).1;
    rest.split(' ').next().unwrap().parse().unwrap()
}

#[test]
fn a_deep_model_trains_in_the_least_memory_although_planning_takes_some() {
    let sandbox = Sandbox::new();
    edit_json(&sandbox.path("tiny/config.json"), json!({"n_layer": 24}));
    let train = format!("{TRAIN} --from-scratch --steps 1 --no-sample");
    let refusal = sandbox.run(&format!("{train} --memory 0.001")).stderr;
    // What a process holds differs a little from run to run.
    let least = figure_after("at least ", &refusal) + 0.005;
    sandbox.run(&format!("{train} --memory {least}")).succeeds();
}

#[test]
fn a_whole_step_that_fits_is_not_refused_for_the_sums_that_passes_would_need() {
    let sandbox = Sandbox::new();
    edit_json(&sandbox.path("tiny/config.json"), json!({"n_embd": 2048, "n_layer": 4}));
    let train = format!("{TRAIN} --from-scratch --dry-run");
    let whole = sandbox.run(&format!("{train} --recompute --memory 100")).succeeds().stdout;
    let refusal = sandbox.run(&format!("{train} --memory 1")).stderr;
    let least = figure_after("at least ", &refusal);
    assert!(least <= 1.03 * figure_after("memory on cpu: ", &whole), "{refusal}{whole}");
}

#[test]
fn ranks_on_one_device_share_the_limit() {
    let sandbox = Sandbox::new();
    for flags in ["--memory 1 --steps 2", "--resume --steps 3"] {
        let ran = sandbox.run(&format!("{TRAIN},cpu {flags}")).succeeds();
        assert!(ran.stderr.contains(" GB of 0.5 GB"), "{ran:?}");
    }
}

#[test]
fn other_commands_keep_to_the_limit_too() {
    let sandbox = Sandbox::new();
    sandbox.run(&format!("{EVAL} --memory 2")).succeeds();
    sandbox.run(&format!("{EVAL} --memory 1e-6")).fails(&["out of memory"]);
    for amount in ["0", "-1", "8GB", "nan"] {
        assert_wrong_usage(&sandbox.run(&format!("{EVAL} --memory={amount}")), "gigabytes above 0");
    }
}
