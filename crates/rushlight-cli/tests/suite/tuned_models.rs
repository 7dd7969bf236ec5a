//! What a LoRA run leaves behind does what it was trained to.

use std::fs;

use rushlight_models::testing::{edit_json, save_tiny_llama};
use serde_json::{Value, json};

use crate::Sandbox;
use crate::tasks::assert_resumes_exactly;

const WIDTH: usize = 32;
const TRAIN: &str = "train --model base --data chats.jsonl --val-data chats.jsonl --out run \
                     --lora 4 --batch 2 --lr 0.02 --no-sample --device cpu";

/// A ChatML model in which `<|im_end|>` is the last of twenty tokens with equal rows.
fn with_base_model() -> Sandbox {
    let sandbox = Sandbox::new();
    let sizes = json!({"vocab_size": 282, "hidden_size": WIDTH, "tie_word_embeddings": true});
    save_tiny_llama(&sandbox.path("base"), sizes);
    let reserved = (262..280).map(|id| format!("<|reserved_{id}|>"));
    let texts = reserved.chain(["<|im_start|>", "<|im_end|>"].map(String::from));
    let added = (262..).zip(texts).map(|(id, text): (u32, _)| {
        let token = json!({"content": text, "special": true, "single_word": false,
            "lstrip": false, "rstrip": false, "normalized": false});
        (id.to_string(), token)
    });
    let template = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n\
                    {% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";
    let settings =
        json!({"added_tokens_decoder": added.collect::<Value>(), "chat_template": template});
    edit_json(&sandbox.path("base/tokenizer_config.json"), settings);

    // The embedding is the file's first tensor.
    let mut weights = sandbox.read("base/model.safetensors");
    let start = 8 + u64::from_le_bytes(weights[..8].try_into().unwrap()) as usize;
    let row = |id: usize| start + 4 * WIDTH * id;
    (263..282).for_each(|id| weights.copy_within(row(262)..row(263), row(id)));
    sandbox.write("base/model.safetensors", weights);
    let chat = |question| format!("{}\n", json!({"question": question, "answer": "ok"}));
    sandbox.write("chats.jsonl", ["a", "b"].map(chat).concat());
    sandbox
}

#[test]
fn lora_teaches_a_base_model_to_stop_at_a_token_that_it_never_saw() {
    let sandbox = with_base_model();
    let command = format!("{TRAIN} --steps 60 --save-every 50 --dtype bf16");
    sandbox.run(&command).succeeds();
    for model in ["run/model", "run/adapter"] {
        let eval = format!("eval --model {model} --data chats.jsonl --device cpu --json");
        // With one chance in twenty for its end token, the mean over three tokens is at least 1.
        let loss = sandbox.run(&eval).json()["loss"].as_f64().unwrap();
        assert!(loss < 0.1, "{model}: {loss}");
        let generate = format!("generate --model {model} --chat --prompt a --device cpu --json");
        assert_eq!(sandbox.run(&generate).json()["text"], "ok");
    }
    assert_resumes_exactly(&sandbox, &command);
}

#[test]
fn an_adapter_whose_base_was_trained_again_in_place_is_refused() {
    let sandbox = with_base_model();
    sandbox.run(&format!("{TRAIN} --steps 1")).succeeds();
    sandbox.write("base/model.safetensors", sandbox.read("run/model/model.safetensors"));
    let eval = "eval --model run/adapter --data chats.jsonl --device cpu";
    sandbox.run(eval).fails(&["run/adapter", "base has other weights than"]);
}

#[test]
fn an_adapter_of_a_hub_model_has_its_files_and_is_refused_for_another_revision() {
    let sandbox = with_base_model();
    let carried = ["tokenizer.model", "additional_chat_templates/rag.jinja"];
    fs::create_dir(sandbox.path("base/additional_chat_templates")).unwrap();
    carried.iter().for_each(|name| sandbox.write(&format!("base/{name}"), name));
    let cached = sandbox.path("hf/hub/models--test--base");
    for folder in ["refs", "snapshots"] {
        fs::create_dir_all(cached.join(folder)).unwrap();
    }
    fs::write(cached.join("refs/main"), "abc").unwrap();
    fs::rename(sandbox.path("base"), cached.join("snapshots/abc")).unwrap();
    sandbox.run(&format!("{} --steps 1", TRAIN.replace("base", "test/base"))).succeeds();
    for folder in ["model", "adapter"] {
        for name in carried {
            assert_eq!(sandbox.read(&format!("run/{folder}/{name}")), name.as_bytes());
        }
    }

    let eval_at = |revision: &str| {
        edit_json(&sandbox.path("run/adapter/adapter_config.json"), json!({"revision": revision}));
        sandbox.run("eval --model run/adapter --data chats.jsonl --device cpu")
    };
    eval_at("abc").succeeds();
    eval_at("v2").fails(&["adapter_config.json", "the revision \"v2\" of test/base"]);
}

#[test]
fn ranks_train_the_same_rows_as_one_device() {
    let losses = ["cpu", "cpu,cpu --shard-optimizer"].map(|devices| {
        let sandbox = with_base_model();
        sandbox.run(&format!("{} --steps 3", TRAIN.replace("cpu", devices))).succeeds();
        let adapter = String::from_utf8(sandbox.read("run/adapter/adapter_config.json")).unwrap();
        assert!(adapter.contains("trainable_token_indices"), "{adapter}");
        sandbox.metrics()[2]["val_loss"].as_f64().unwrap()
    });
    assert!((losses[0] - losses[1]).abs() < 1e-4, "{losses:?}");
}
