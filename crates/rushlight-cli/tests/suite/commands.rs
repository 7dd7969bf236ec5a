use std::io::Write;
use std::process::Stdio;

use crate::{EVAL, Sandbox, TRAIN};

#[test]
fn train_writes_metrics_and_a_model_that_scores_its_validation_loss() {
    let sandbox = Sandbox::new();
    let flags = "--steps 4 --lr 0.01 --schedule linear --warmup 2 --val-data data.txt --sample fox";
    let ran = sandbox.run(&format!("{TRAIN} {flags}")).succeeds();
    assert!(ran.stdout.contains("tokens/s") && ran.stdout.contains("Sample:\nfox"), "{ran:?}");
    assert!(
        ran.stderr.contains("step 1/4  loss") && !ran.stderr.contains(['\r', '\x1b']),
        "{ran:?}"
    );

    let metrics = sandbox.metrics();
    let column = |key: &str| metrics.iter().map(|line| line[key].as_f64()).collect::<Vec<_>>();
    assert_eq!(column("step"), [1.0, 2.0, 3.0, 4.0].map(Some));
    assert_eq!(column("lr"), [0.0, 0.005, 0.01, 0.005].map(Some));
    assert!(column("loss").into_iter().chain(column("grad_norm")).all(|value| value > Some(0.0)));
    assert_eq!(column("val_loss")[..3], [None; 3]);

    let scored =
        sandbox.run("eval --model run/model --data data.txt --batch 3 --device cpu --json").json();
    let loss = scored["loss"].as_f64().unwrap();
    assert!((loss - column("val_loss")[3].unwrap()).abs() < 1e-5);
    assert!((scored["perplexity"].as_f64().unwrap() - loss.exp()).abs() < 1e-6);
    assert_eq!(scored["tokens"], 4 * 40);
    assert!(loss < sandbox.run(&format!("{EVAL} --json")).json()["loss"].as_f64().unwrap());
}

#[test]
fn training_from_scratch_needs_no_weights() {
    let sandbox = Sandbox::new();
    std::fs::remove_file(sandbox.path("tiny/model.safetensors")).unwrap();
    let ran = sandbox.run(&format!("{TRAIN} --from-scratch --no-sample")).succeeds();
    assert!(!ran.stdout.contains("Sample"));
    assert!(sandbox.path("run/model/model.safetensors").exists());
}

#[test]
fn generate_gives_the_prompts_ids_and_the_new_ones() {
    let command = "generate --model tiny --prompt he! --temperature 0 --device cpu";
    let sandbox = Sandbox::new();
    let generated = sandbox.run(&format!("{command} --max-tokens 5 --json")).json();
    assert_eq!(generated["prompt_tokens"], serde_json::json!([257, 0]));
    assert_eq!(generated["tokens"].as_array().unwrap().len(), 5);
    let plain = sandbox.run(&format!("{command} --max-tokens 5")).succeeds();
    assert_eq!(plain.stdout, format!("he!{}\n", generated["text"].as_str().unwrap()));
    assert!(sandbox.run(command).succeeds().stderr.contains("context of 32 is full"));
}

#[test]
fn the_benchmark_reports_its_work_and_says_which_device_it_took() {
    let ran = Sandbox::new()
        .run("bench train --model tiny --batch 2 --seq 8 --warmup 1 --steps 2 --json");
    assert!(ran.stderr.contains("device: cpu"), "{ran:?}");
    let report = ran.json();
    assert_eq!([&report["model"], &report["dtype"], &report["device"]], ["tiny", "f32", "cpu"]);
    assert_eq!([&report["batch"], &report["seq"]], [2, 8]);
    for key in ["first_step_s", "step_ms", "items_per_s", "loss", "peak_bytes"] {
        assert!(report[key].is_number(), "{key} in {report}");
    }
}

#[test]
fn the_save_benchmark_reports_each_checkpoint_and_leaves_none() {
    let sandbox = Sandbox::new();
    let report = sandbox.run("bench save --model tiny --batch 2 --seq 8 --steps 2 --json").json();
    let saves = report["saves"].as_array().unwrap();
    assert_eq!(saves.len(), 3);
    assert!(
        saves.iter().all(|save| save["hold_up_ms"].is_number() && save["steps"].as_u64() > Some(0))
    );
    assert_eq!(sandbox.list(""), ["data.txt", "tiny"]);
}

#[test]
fn devices_lists_the_cpu() {
    let devices = Sandbox::new().run("devices --json").json();
    let cpu = devices.as_array().unwrap().iter().find(|device| device["id"] == "cpu").unwrap();
    for key in ["name", "backend", "vendor", "kind", "memory_bytes"] {
        assert!(cpu.get(key).is_some(), "{key} in {cpu}");
    }
}

#[test]
fn a_listed_wgpu_device_trains_as_the_cpu_does() {
    let listed = Sandbox::new().run("devices --json").json();
    let Some(gpu) = listed.as_array().unwrap().iter().find(|device| device["backend"] == "wgpu")
    else {
        let required = std::env::var("RUSHLIGHT_TEST_REQUIRE").unwrap_or_default();
        assert!(!required.split(',').any(|name| name == "wgpu"), "no wgpu device in {listed}");
        writeln!(std::io::stderr(), "skipped the test on wgpu: no device is listed").unwrap();
        return;
    };
    let losses = |device: &str, id: &str| {
        let sandbox = Sandbox::new();
        let ran = sandbox.run(&format!("{} --no-sample", TRAIN.replace("cpu", device))).succeeds();
        assert!(ran.stderr.contains(&format!("device: {id} (")), "{ran:?}");
        sandbox.metrics().iter().map(|line| line["loss"].as_f64().unwrap()).collect::<Vec<_>>()
    };
    let (losses, expected) = (losses("wgpu", gpu["id"].as_str().unwrap()), losses("cpu", "cpu"));
    assert_eq!(losses.len(), expected.len());
    assert!(losses.iter().zip(&expected).all(|(a, b)| (a - b).abs() < 1e-3), "{losses:?}");
}

#[test]
fn closed_pipes_do_not_stop_a_run() {
    let sandbox = Sandbox::new();
    let closed = || Stdio::from(std::io::pipe().unwrap().1);
    assert!(sandbox.command(TRAIN).stdout(closed()).stderr(closed()).status().unwrap().success());
    assert!(sandbox.path("run/model/config.json").exists());
}
