//! Multimodal checkpoints, and other entries that are carried over.

use std::fs;
use std::path::Path;

use rushlight::nn::{Lora, Module, StateDict};
use rushlight::{DType, Tensor};
use rushlight_models::testing::{edit_json, tiny_families, wrap};
use rushlight_models::{CausalLm, Chat, ModelKind};
use serde_json::{Value, json};

use crate::{Tiny, assert_fails, cpu, largest_difference, logits, open};

const TOWER: &str = "vision_tower.weight";

fn bytes(file: &Path, name: &str) -> Vec<u8> {
    StateDict::read(file).unwrap().get(name, &cpu()).unwrap().to_bytes().unwrap()
}

fn add(file: &Path, name: &str, value: f64) {
    let mut all = StateDict::read(file).unwrap();
    all.insert(name, &Tensor::full([2, 2], value, DType::F32, &cpu())).unwrap();
    all.save(file).unwrap();
}

fn json_of(file: &Path) -> Value {
    serde_json::from_slice(&fs::read(file).unwrap()).unwrap()
}

fn wrapped(model_type: &str, family: usize) -> Tiny {
    let tiny = Tiny::llama(tiny_families()[family].clone());
    let alone = logits(&tiny.load());
    wrap(&tiny.path(""), model_type);
    assert_eq!(logits(&tiny.load()), alone);
    tiny
}

#[test]
fn the_saved_model_has_the_class_the_names_the_tower_and_the_processor() {
    for (model_type, family, class, names) in [
        ("mistral3", 4, "Mistral3", ["language_model.model.norm", "language_model.lm_head"]),
        ("gemma4", 1, "Gemma4", ["model.language_model.norm", "model.language_model.embed_tokens"]),
    ] {
        let (tiny, weights) = (wrapped(model_type, family), "model.safetensors");
        let (model, saved) = (tiny.load(), tiny.beside("saved"));
        model.save(&tiny.tokenizer(), &saved).unwrap();
        assert_eq!(
            json_of(&saved.join("config.json"))["architectures"][0],
            format!("{class}ForConditionalGeneration")
        );
        let stored = StateDict::read(saved.join(weights)).unwrap();
        assert!(names.iter().all(|name| stored.names().any(|it| it == format!("{name}.weight"))));
        assert_eq!(bytes(&saved.join(weights), TOWER), bytes(&tiny.path(weights), TOWER));
        assert!(saved.join("processor_config.json").exists());
        assert_eq!(logits(&open(&saved).unwrap()), logits(&model));
        assert_fails(tiny.config().with_kind(ModelKind::Embedder), class);
    }
}

#[test]
fn an_adapter_names_only_the_text_models_layers_and_may_have_idle_factors_elsewhere() {
    let tiny = wrapped("gemma3", 0);
    let model = CausalLm::load(&tiny.config().lora(Lora::new(2)), &tiny.files(), &cpu()).unwrap();
    for (_, factor) in model.trainable().unwrap().named_parameters().unwrap() {
        factor.assign(&(Tensor::randn(factor.shape(), model.device()) * 0.1));
    }
    let adapter = tiny.beside("adapter");
    let layer = "model.language_model.layers.0.self_attn.q_proj";
    model.save_adapter(&tiny.tokenizer(), &adapter).unwrap();
    assert_eq!(json_of(&adapter.join("adapter_config.json"))["target_modules"][0], layer);
    let factors = adapter.join("adapter_model.safetensors");
    assert_eq!(
        bytes(&factors, &format!("base_model.model.{layer}.lora_A.weight")).len(),
        2 * 8 * 4
    );

    add(&factors, "base_model.model.model.vision_tower.lora_A.weight", 1.0);
    add(&factors, "base_model.model.model.vision_tower.lora_B.weight", 0.0);
    assert!(largest_difference(&logits(&open(&adapter).unwrap()), &logits(&model)) < 1e-5);
    add(&factors, "base_model.model.model.vision_tower.lora_B.weight", 0.5);
    assert_fails(open(&adapter), "vision_tower.lora_B.weight, which is no part of the text model");
}

#[test]
fn gemma_4_keeps_the_stored_keys_of_layers_that_share_others() {
    let tiny = Tiny::llama(tiny_families()[1].clone());
    let name = "model.layers.3.self_attn.k_proj.weight";
    add(&tiny.path("model.safetensors"), name, 0.25);
    tiny.load().save(&tiny.tokenizer(), tiny.beside("saved")).unwrap();
    assert_eq!(
        bytes(&tiny.beside("saved/model.safetensors"), name),
        0.25f32.to_le_bytes().repeat(4)
    );
}

#[test]
fn a_tower_whose_file_was_written_to_meanwhile_is_not_saved() {
    let tiny = wrapped("gemma3", 0);
    let (model, file) =
        (tiny.load(), fs::File::options().write(true).open(tiny.path("model.safetensors")));
    file.unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    assert_fails(model.save(&tiny.tokenizer(), tiny.beside("saved")), "has changed since");
    assert!(!tiny.beside("saved").exists());
}

#[test]
fn the_template_may_be_the_processors_alone() {
    let tiny = wrapped("mistral3", 4);
    let template = "{% for it in messages %}<{{ it.content }}>{{ eos_token }}{% endfor %}";
    fs::write(tiny.path("chat_template.json"), json!({"chat_template": template}).to_string())
        .unwrap();
    let chat: Chat =
        serde_json::from_value(json!({"messages": [{"role": "user", "content": "a"}]})).unwrap();
    let tokenizer = tiny.tokenizer();
    let text = tokenizer.decode(&tokenizer.encode_chat_prompt(&chat).unwrap()).unwrap();
    assert!(text.starts_with("<a>"), "{text}");
}

#[test]
fn what_is_wrong_with_the_text_config_is_named() {
    for (text, expected) in [
        (json!(null), "text_config must be an object"),
        (json!({"model_type": "bert"}), "a gemma3 cannot hold a bert"),
        (json!({"head_dim": 3}), "in its text_config: head_dim"),
        (json!({"is_causal": false}), "is_causal"),
    ] {
        let tiny = wrapped("gemma3", 0);
        edit_json(&tiny.path("config.json"), json!({"text_config": text}));
        tiny.assert_refused(expected);
    }
}

#[test]
fn where_the_two_configs_disagree_on_the_head_the_weights_decide() {
    for is_tied in [false, true] {
        let tiny = Tiny::llama(json!({"model_type": "mistral", "tie_word_embeddings": is_tied}));
        let (alone, config) = (logits(&tiny.load()), tiny.path("config.json"));
        edit_json(
            &config,
            json!({"tie_word_embeddings": false, "quantization_config": {"quant_method": "fp8"}}),
        );
        wrap(&tiny.path(""), "mistral3");
        edit_json(&config, json!({"tie_word_embeddings": true}));
        assert_eq!(logits(&tiny.load()), alone);
        tiny.load().save(&tiny.tokenizer(), tiny.beside("saved")).unwrap();
        let saved = json_of(&tiny.beside("saved/config.json"));
        assert!(saved["tie_word_embeddings"] == is_tied && !saved.to_string().contains("fp8"));
    }
}
