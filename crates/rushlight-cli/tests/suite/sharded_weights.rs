//! `--shard-weights`. The tests of ranks, families and objectives have further cases of it.

use std::fs;

use rushlight::Device;
use rushlight::nn::StateDict;
use rushlight_models::testing::save_tiny_llama;
use serde_json::json;

use crate::answers::{with_llama, write};
use crate::{Sandbox, assert_close};

const TRAIN: &str = "train --model llama --data rows.jsonl --val-data rows.jsonl --out run --batch 4 \
    --lr 0.003 --schedule constant --warmup 0 --max-tokens 0 --eval-every 2 --resume";
const SHARDED: &str = "--device cpu,cpu,cpu --shard-weights";

/// The values in the safetensors file of this name. GPT-2's biases of keys are left out: their
/// gradients are only rounding, which Adam scales up to whole steps.
pub fn weights_of(sandbox: &Sandbox, name: &str) -> Vec<f64> {
    let state = StateDict::read(sandbox.path(&format!("{name}.safetensors"))).unwrap();
    let device = Device::cpu().unwrap();
    let names = state.names().filter(|name| !name.ends_with("c_attn.bias"));
    let values = names.flat_map(|it| state.get(it, &device).unwrap().to_vec::<f32>().unwrap());
    values.map(f64::from).collect()
}

/// One row in seven is far longer than the others, so ranks would take different numbers of passes.
fn with_uneven_rows() -> Sandbox {
    let sandbox = with_llama();
    save_tiny_llama(&sandbox.path("teacher"), json!({"hidden_size": 16}));
    let length = |row: usize| if row.is_multiple_of(7) { 8 } else { 1 + row % 2 };
    write(
        &sandbox,
        (0..22)
            .map(|row| json!({"prompt": format!("q{row}"), "response": "abc".repeat(length(row))})),
    );
    sandbox
}

fn loss_of(sandbox: &Sandbox, model: &str) -> f64 {
    let flags = "--data rows.jsonl --device cpu --json";
    sandbox.run(&format!("eval --model {model} {flags}")).json()["loss"].as_f64().unwrap()
}

#[test]
fn adapters_four_bits_recomputing_and_a_teacher_give_one_ranks_results() {
    for flags in [
        "--recompute --accumulate 2",
        "--lora 4",
        "--lora 4 --bits 4 --recompute",
        "--teacher teacher",
    ] {
        let [alone, sharded] = ["--device cpu", SHARDED].map(|devices| {
            let sandbox = with_uneven_rows();
            sandbox.run(&format!("{TRAIN} --steps 6 --no-sample {flags} {devices}")).succeeds();
            let curves = [
                sandbox.curve("loss"),
                sandbox.curve("grad_norm"),
                sandbox.curve("val_loss")[5..].to_vec(),
            ];
            let adapter =
                flags.contains("lora").then(|| sandbox.read("run/adapter/adapter_config.json"));
            (curves.concat(), weights_of(&sandbox, "run/model/model"), adapter.map(|it| it.len()))
        });
        assert_close(&sharded.0, &alone.0, 1e-4);
        assert_close(&sharded.1, &alone.1, 1e-3);
        assert_eq!(sharded.2, alone.2);
    }
}

#[test]
fn each_rank_writes_a_share_of_a_checkpoint_that_is_a_model_too() {
    let sandbox = with_uneven_rows();
    let ran = sandbox.run(&format!("{TRAIN} --steps 4 {SHARDED}")).succeeds();
    assert!(
        ran.stderr.contains("sharded over 3 ranks") && !ran.stdout.contains("Sample"),
        "{ran:?}"
    );
    let folder = "run/checkpoints/step-00000004";
    let shares =
        [0, 1, 2].map(|rank| weights_of(&sandbox, &format!("{folder}.shares-0/rank-{rank}")).len());
    // The weights and their two moments, but for the vectors.
    let all = 3 * weights_of(&sandbox, "run/model/model").len();
    assert!(shares.iter().all(|&own| all / 4 < own && own < all * 2 / 5), "{shares:?} of {all}");
    let checkpoint = format!("{folder}.safetensors");
    assert_eq!(loss_of(&sandbox, &checkpoint), loss_of(&sandbox, "run/model"));

    // Ranks read their own shares of it, as of any model.
    let further = TRAIN.replace("llama", &checkpoint).replace("--out run", "--out further");
    sandbox.run(&format!("{further} --steps 1 --device cpu,cpu --shard-weights")).succeeds();
    let summary: serde_json::Value =
        serde_json::from_slice(&sandbox.read("further/summary.json")).unwrap();
    assert_close(
        &[summary["before"]["loss"].as_f64().unwrap()],
        &[loss_of(&sandbox, "run/model")],
        1e-5,
    );

    fs::remove_file(sandbox.path(&format!("{folder}.shares-0/rank-1.safetensors"))).unwrap();
    let command = format!("eval --model {checkpoint} --data rows.jsonl --device cpu");
    sandbox.run(&command).fails(&["rank-1.safetensors is missing"]);
    fs::remove_dir_all(sandbox.path("run/checkpoints")).unwrap();
    sandbox.run(&format!("{TRAIN} --steps 4 {SHARDED}")).succeeds();
}

#[test]
fn a_run_that_writes_answers_is_refused() {
    let sandbox = with_uneven_rows();
    let train = TRAIN.replace("--max-tokens 0", "--grader exact");
    for flags in ["", " --task grpo", " --dry-run"] {
        sandbox
            .run(&format!("{train} {SHARDED}{flags}"))
            .fails(&["--shard-weights", "cannot write answers"]);
    }
}

#[test]
fn a_dry_run_divides_the_memory_of_a_shared_device_as_the_run_does() {
    let ran = with_uneven_rows().run(&format!("{TRAIN} {SHARDED} --memory 6 --dry-run")).succeeds();
    assert!(ran.stdout.contains("of 2 GB; the weights sharded over 3 ranks"), "{ran:?}");
}
