//! Each family of language models in the trainer, and multimodal checkpoints.

use rushlight::nn::StateDict;
use rushlight::{Device, Tensor};
use rushlight_models::testing::{save_tiny_llama, tiny_families, wrap};
use serde_json::{Value, json};

use crate::{Sandbox, TRAIN};

const STEADY: &str = "--lr 0.01 --schedule constant --warmup 0 --no-sample --val-fraction 0";

/// Its model has these settings, and its data are chats of many lengths.
fn sandbox(settings: &Value) -> Sandbox {
    let sandbox = Sandbox::new();
    std::fs::remove_dir_all(sandbox.path("tiny")).unwrap();
    save_tiny_llama(&sandbox.path("tiny"), settings.clone());
    let chat = |count: usize| json!({"prompt": "why ".repeat(count), "completion": "so ".repeat(1 + count % 3)});
    sandbox
        .write("data.jsonl", String::from_iter((1..9).map(|count| format!("{}\n", chat(count)))));
    sandbox
}

fn train(sandbox: &Sandbox, devices: &str, flags: &str) -> Vec<f64> {
    let train = TRAIN.replace("data.txt", "data.jsonl").replace("cpu", devices);
    sandbox.run(&format!("{train} {STEADY} {flags}")).succeeds();
    sandbox.metrics().iter().map(|line| line["loss"].as_f64().unwrap()).collect()
}

#[track_caller]
fn assert_close(found: &[f64], expected: &[f64], limit: f64) {
    let is_close =
        found.iter().zip(expected).all(|(found, expected)| (found - expected).abs() < limit);
    assert!(found.len() == expected.len() && is_close, "{found:?} and {expected:?}");
}

#[test]
fn each_resumes_exactly_and_trains_alike_on_two_ranks() {
    for (number, settings) in tiny_families().iter().enumerate() {
        let [whole, parts, ranks, shares] = [(); 4].map(|()| sandbox(settings));
        let lora = if number % 2 == 0 { " --lora 2" } else { "" };
        let losses = train(&whole, "cpu", &format!("--steps 3{lora}"));
        train(&parts, "cpu", &format!("--steps 2{lora}"));
        train(&parts, "cpu", &format!("--steps 3 --resume{lora}"));
        assert!(whole.result() == parts.result(), "{settings}");
        assert_close(&train(&ranks, "cpu,cpu", &format!("--steps 3{lora}")), &losses, 1e-4);
        let sharded = train(&shares, "cpu,cpu", &format!("--steps 3{lora} --shard-weights"));
        assert_close(&sharded, &losses, 1e-4);
    }
}

#[test]
fn a_gemma_whose_residuals_pass_the_range_of_f16_trains_in_it() {
    for mut settings in tiny_families().into_iter().take(2) {
        // Norms of four numbers are so often near zero that any rounding changes the run.
        let wider = json!({
            "hidden_size": 64, "intermediate_size": 64, "head_dim": 16, "global_head_dim": 32,
            "hidden_size_per_layer_input": 32, "initializer_range": 0.1,
        });
        settings.as_object_mut().unwrap().extend(wider.as_object().unwrap().clone());
        let losses = |dtype: &str| {
            let (sandbox, device) = (sandbox(&settings), Device::cpu().unwrap());
            let path = sandbox.path("tiny/model.safetensors");
            let mut state = StateDict::read(&path).unwrap();
            // A normed vector of 64 has entries of 2 and more.
            let large = Tensor::from_vec(vec![60_000f32; 64], [64], &device);
            let names =
                Vec::from_iter(state.names().filter(|it| it.contains(".post_")).map(str::to_owned));
            names.iter().for_each(|name| state.insert(name, &large).unwrap());
            state.save(&path).unwrap();
            // Each step has the same rows, so those that the loss scale skips only put the others off.
            sandbox.write(
                "data.jsonl",
                format!("{}\n", json!({"text": "a lazy dog ".repeat(4)})).repeat(2),
            );
            train(&sandbox, "cpu", &format!("--steps 12 --lora 2 --dtype {dtype}"));
            let taken = sandbox.metrics().into_iter().filter(|line| line["skipped"] != true);
            let losses = Vec::from_iter(taken.take(4).map(|line| line["loss"].as_f64().unwrap()));
            let saved: Value =
                serde_json::from_slice(&sandbox.read("run/model/config.json")).unwrap();
            assert_eq!(saved["dtype"], "float32", "other tools would overflow");
            assert!(losses[3] < losses[0] - 0.1, "{losses:?}");
            losses
        };
        assert_close(&losses("f16"), &losses("f32"), 0.01);
    }
}

#[test]
fn a_tower_reaches_a_model_that_is_tuned_from_a_checkpoint() {
    let sandbox = sandbox(&tiny_families()[0]);
    wrap(&sandbox.path("tiny"), "gemma3");
    train(&sandbox, "cpu", "--steps 1");
    let checkpoint = sandbox
        .list("run/checkpoints")
        .into_iter()
        .find(|it| it.ends_with(".safetensors"))
        .unwrap();
    let again = format!(
        "train --model run/checkpoints/{checkpoint} --data data.jsonl --out again --device cpu"
    );
    sandbox.run(&format!("{again} {STEADY} --steps 1")).succeeds();
    let tower = |folder: &str| {
        let all = StateDict::read(sandbox.path(&format!("{folder}/model.safetensors"))).unwrap();
        all.get("vision_tower.weight", &Device::cpu().unwrap()).unwrap().to_bytes().unwrap()
    };
    sandbox
        .run("train --model tiny --data data.jsonl --out new --from-scratch --device cpu")
        .fails(&["without its towers"]);
    assert!(tower("run/model") == tower("tiny") && tower("again/model") == tower("tiny"));
}

#[test]
fn a_row_with_an_image_or_a_sound_is_refused_by_name() {
    let sandbox = sandbox(&tiny_families()[0]);
    wrap(&sandbox.path("tiny"), "gemma3");
    let (question, answer) =
        (json!({"role": "user", "content": "a"}), json!({"role": "assistant", "content": "b"}));
    let asking =
        |part: Value| json!({"messages": [{"role": "user", "content": [part, "a"]}, answer]});
    for (row, name) in [
        (asking(json!({"type": "image"})), "image"),
        (asking(json!({"type": "input_audio", "input_audio": {"data": "AA=="}})), "input_audio"),
        (asking(json!({"image": "a.png", "text": "a"})), "image"),
        (
            json!({"messages": [{"role": "user", "content": "a", "images": ["a.png"]}, answer]}),
            "images",
        ),
        (
            json!({"messages": [question, answer], "images": [{"bytes": "AA==", "path": null}]}),
            "images",
        ),
        (json!({"messages": [question, answer], "audios": ["b.wav"]}), "audios"),
        (
            json!({"messages": [question, answer], "audio": {"array": [0.5, 0.25], "sampling_rate": 8}}),
            "audio",
        ),
        (json!({"prompt": "see cat.png", "completion": "b", "image": "cat.png"}), "image"),
        (json!({"prompt": "a", "completion": "b", "audio_path": "a.wav"}), "audio_path"),
    ] {
        sandbox.write("media.jsonl", format!("{row}\n").repeat(2));
        for command in ["train --out run", "predict"] {
            sandbox
                .run(&format!("{command} --model tiny --data media.jsonl --device cpu"))
                .fails(&["media.jsonl", name]);
        }
    }
}
