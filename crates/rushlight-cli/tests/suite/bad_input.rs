use std::fs;

use rushlight_models::testing::edit_json;
use serde_json::json;

use crate::{EVAL, Ran, Sandbox, TRAIN};

const MODEL_FILES: [&str; 4] = ["config.json", "vocab.json", "merges.txt", "model.safetensors"];

/// Asserts that training fails with `phrases`, and leaves nothing in the way of another try.
#[track_caller]
fn assert_refused(sandbox: &Sandbox, arguments: &str, phrases: &[&str]) {
    sandbox.run(arguments).fails(phrases);
    assert!(!sandbox.path("run").exists());
}

/// Asserts status 2, with `phrase` in the error itself. The usage below it names many flags.
#[track_caller]
pub fn assert_wrong_usage(ran: &Ran, phrase: &str) {
    let error = ran.stderr.split("Usage:").next().unwrap();
    assert!(ran.status == Some(2) && error.contains(phrase), "{phrase:?} in {ran:?}");
}

#[test]
fn fp8_is_refused_without_its_gpu_and_outside_training() {
    let sandbox = Sandbox::new();
    let in_fp8 = |command: &str| format!("{command} --dtype fp8");
    assert_refused(&sandbox, &in_fp8(TRAIN), &["cpu has no fp8", "--dtype auto"]);
    assert_refused(&sandbox, &in_fp8("bench train --model tiny"), &["cpu has no fp8"]);
    assert_refused(&sandbox, &in_fp8(EVAL), &["only for training"]);
}

#[test]
fn a_missing_file_is_named() {
    for file in MODEL_FILES {
        let sandbox = Sandbox::new();
        fs::remove_file(sandbox.path("tiny").join(file)).unwrap();
        assert_refused(&sandbox, TRAIN, &["tiny has no", file]);
    }
    let sandbox = Sandbox::new();
    assert_refused(
        &sandbox,
        &TRAIN.replace("data.txt", "absent.txt"),
        &["absent.txt", "check the path"],
    );
    assert_refused(&sandbox, &format!("{TRAIN} --val-data absent.txt"), &["absent.txt"]);
    assert_refused(&sandbox, &TRAIN.replace("tiny", "./absent"), &["./absent", "no such folder"]);
}

#[test]
fn a_truncated_file_is_named() {
    for file in MODEL_FILES {
        let (sandbox, name) = (Sandbox::new(), format!("tiny/{file}"));
        let whole = sandbox.read(&name);
        for length in [0, 1, whole.len() - 5] {
            sandbox.write(&name, &whole[..length]);
            assert_refused(&sandbox, TRAIN, &[file, "damaged", "again"]);
        }
    }
}

#[test]
fn stand_ins_for_weights_are_explained() {
    let sandbox = Sandbox::new();
    sandbox.write("tiny/model.safetensors", "version https://git-lfs.github.com/spec/v1\n");
    assert_refused(&sandbox, TRAIN, &["git lfs pull"]);
    fs::rename(sandbox.path("tiny/model.safetensors"), sandbox.path("tiny/pytorch_model.bin"))
        .unwrap();
    assert_refused(&sandbox, TRAIN, &["pickle", "save_pretrained"]);
}

#[test]
fn an_unsupported_architecture_is_named_beside_a_supported_one() {
    let sandbox = Sandbox::new();
    edit_json(&sandbox.path("tiny/config.json"), json!({"model_type": "t5"}));
    assert_refused(&sandbox, TRAIN, &["\"t5\" is not supported", "gpt2"]);
}

#[test]
fn a_tokenizer_with_more_ids_than_the_model_is_refused() {
    let sandbox = Sandbox::new();
    edit_json(&sandbox.path("tiny/config.json"), json!({"vocab_size": 100}));
    assert_refused(&sandbox, &format!("{TRAIN} --from-scratch"), &["vocab_size is 100"]);
}

#[test]
fn data_without_enough_text_is_refused() {
    let sandbox = Sandbox::new();
    for (text, phrase) in
        [("", "empty"), ("\u{feff} \r\n", "empty"), ("a", "too short"), ("\0\u{1}", "not text")]
    {
        sandbox.write("data.txt", text);
        assert_refused(&sandbox, TRAIN, &["data.txt", phrase]);
    }
    fs::create_dir(sandbox.path("folder")).unwrap();
    sandbox.write("folder/.hidden.txt", "text");
    let ran = sandbox.run(&EVAL.replace("data.txt", "folder"));
    ran.fails(&["folder is empty or holds no text"]);
    assert!(ran.stderr.contains(".hidden.txt (hidden)"), "{ran:?}");
}

#[test]
fn rows_and_prompts_past_the_context_are_refused() {
    let sandbox = Sandbox::new();
    for command in [TRAIN, EVAL, "bench train --model tiny"] {
        assert_refused(&sandbox, &format!("{command} --seq 33"), &["lower --seq to 32"]);
    }
    sandbox
        .run(&format!("generate --model tiny --prompt {}", "x".repeat(33)))
        .fails(&["33 tokens", "at most 32"]);
}

#[test]
fn a_batch_that_no_device_could_hold_suggests_accumulation() {
    let arguments = TRAIN.replace("batch 2", "batch 99999999999999");
    assert_refused(&Sandbox::new(), &arguments, &["memory", "raise --accumulate"]);
}

#[test]
fn cuda_without_a_gpu_is_an_error_that_offers_the_cpu() {
    assert_refused(&Sandbox::new(), &TRAIN.replace("cpu", "cuda"), &["--device cpu"]);
}

#[test]
#[cfg(all(feature = "wgpu", target_os = "linux"))]
fn a_missing_graphics_api_or_adapter_is_an_error_that_offers_the_cpu() {
    let sandbox = Sandbox::new();
    let on = |device| TRAIN.replace("cpu", device);
    assert_refused(&sandbox, &on("metal"), &["Metal is not available on Linux", "--device cpu"]);
    let mut driverless = sandbox.command(&on("vulkan"));
    driverless.env("VK_DRIVER_FILES", "none.json").env("VK_ICD_FILENAMES", "none.json");
    Ran::from(&mut driverless).fails(&["no Vulkan adapter was found", "--device cpu"]);
}

#[test]
fn a_loss_that_is_not_finite_stops_the_run_at_its_step() {
    let sandbox = Sandbox::new();
    let diverging = format!("{TRAIN} --steps 5 --lr 1e30 --warmup 0");
    sandbox.run(&diverging).fails(&["step 2 is not finite", "--lr", "--skip-bad-steps"]);
    assert_eq!(sandbox.metrics().len(), 1);
    assert!(!sandbox.path("run/model").exists());
}

#[test]
fn skipped_steps_change_no_weight() {
    let sandbox = Sandbox::new();
    // The file ends with the last norm's bias, which reaches every logit.
    let mut weights = sandbox.read("tiny/model.safetensors");
    weights.splice(weights.len() - 4.., f32::NAN.to_le_bytes());
    sandbox.write("tiny/model.safetensors", &weights);
    assert_refused(&sandbox, TRAIN, &["step 1 is not finite"]);
    sandbox.run(EVAL).fails(&["not finite"]);
    sandbox.run("generate --model tiny --prompt a").fails(&["not finite"]);

    let ran = sandbox.run(&format!("{TRAIN} --steps 3 --skip-bad-steps"));
    ran.fails(&["has diverged", "3 of its 3 steps"]);
    assert!(sandbox.metrics().iter().all(|line| line["skipped"] == true && line["loss"].is_null()));
    let checkpoint = sandbox.read("run/checkpoints/step-00000003.safetensors");
    // The last norm's weight and bias, which a step that is not finite would have spoilt.
    for kept in weights[weights.len() - 64..].chunks(32) {
        assert!(checkpoint.windows(kept.len()).any(|saved| saved == kept));
    }
    assert!(!sandbox.path("run/model").exists());
}

#[test]
fn an_existing_run_is_never_overwritten() {
    let sandbox = Sandbox::new();
    sandbox.run(TRAIN).succeeds();
    let metrics = sandbox.read("run/metrics.jsonl");
    sandbox.run(TRAIN).fails(&["run already holds a run", "--resume", "--out"]);

    fs::remove_dir_all(sandbox.path("run/checkpoints")).unwrap();
    assert!(sandbox.run(&format!("{TRAIN} --resume")).succeeds().stdout.contains("already taken"));
    let longer = format!("{TRAIN} --resume --epochs 2");
    sandbox.run(&longer).fails(&["already holds a model, and no checkpoint"]);
    fs::remove_dir_all(sandbox.path("run/model")).unwrap();
    sandbox.run(TRAIN).fails(&["run already holds a run"]);
    assert_eq!(sandbox.read("run/metrics.jsonl"), metrics);
}

#[test]
fn a_run_is_not_written_into_its_own_data() {
    let sandbox = Sandbox::new();
    fs::create_dir(sandbox.path("run")).unwrap();
    sandbox.write("run/a.txt", sandbox.read("data.txt"));
    sandbox.run(&TRAIN.replace("data.txt", "run")).fails(&["keep --data and --out apart"]);
    assert_eq!(sandbox.list("run"), ["a.txt"]);
}

#[test]
fn wrong_usage_exits_with_2_and_names_the_flag() {
    let sandbox = Sandbox::new();
    for flags in [
        "--steps 0",
        "--steps 1 --epochs 1",
        "--accumulate -1",
        "--lr nan",
        "--lr -1",
        "--clip inf",
        "--dropout 1",
        "--val-fraction 1",
        "--dtype f64",
        "--device tpu",
    ] {
        let ran = sandbox.run(&format!("train --model tiny --data data.txt --out run {flags}"));
        assert_eq!(ran.status, Some(2), "{ran:?}");
        assert!(
            ran.stderr.lines().next().unwrap().contains(flags.split(' ').next().unwrap()),
            "{ran:?}"
        );
    }
}
