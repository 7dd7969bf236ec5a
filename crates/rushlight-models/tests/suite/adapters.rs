use std::fs;
use std::path::Path;

use rushlight::nn::{Lora, Module};
use rushlight::optim::AdamW;
use rushlight::testing::{dry_run, last_plan};
use rushlight::{DType, Result, Tensor};
use rushlight_models::testing::edit_json;
use rushlight_models::{CausalLm, Model, ModelConfig, ModelFiles, Savings, TextClassifier};
use serde_json::json;

use crate::{IDS, Tiny, assert_fails, classifier, cpu, largest_difference, logits, row};

/// Stands in for training, and saves the results beside the base model.
fn tune_and_save(model: &Model, tiny: &Tiny) {
    for (_, parameter) in model.trainable().unwrap().named_parameters().unwrap() {
        parameter.assign(&(Tensor::rand(parameter.shape(), model.device()) - 0.5));
    }
    model.save(&tiny.tokenizer(), tiny.beside("merged")).unwrap();
    model.save_adapter(&tiny.tokenizer(), tiny.beside("adapter")).unwrap();
}

fn tuned(tiny: &Tiny) -> CausalLm {
    let config = tiny.config().lora(Lora::new(2).alpha(3.0));
    let model = CausalLm::load(&config, &tiny.files(), &cpu()).unwrap();
    tune_and_save(&model, tiny);
    model
}

fn open(folder: &Path, lora: Option<Lora>) -> Result<CausalLm> {
    let files = ModelFiles::folder(folder)?;
    let mut config = ModelConfig::load(&files)?;
    if let Some(lora) = lora {
        config = config.lora(lora);
    }
    CausalLm::load(&config, &files, &cpu())
}

#[test]
fn the_adapter_and_the_merged_model_give_the_tuned_logits() {
    for tiny in [Tiny::llama(json!({"num_hidden_layers": 1})), Tiny::new(json!({"n_layer": 1}))] {
        let expected = logits(&tuned(&tiny));
        assert!(largest_difference(&logits(&tiny.load()), &expected) > 0.1);
        for (folder, lora) in [("merged", None), ("adapter", None), ("adapter", Some(Lora::new(2)))]
        {
            let model = open(&tiny.beside(folder), lora).unwrap();
            assert!(largest_difference(&logits(&model), &expected) < 1e-4, "{folder}");
        }
    }
}

#[test]
fn a_classifiers_adapter_holds_its_head_and_labels() {
    let (tiny, device) = (Tiny::bert(json!({"num_hidden_layers": 1})), cpu());
    let config = tiny.config().labels(["a", "b", "c"]).lora(Lora::new(2).targets(["dense"]));
    let model = TextClassifier::load(&config, &tiny.files(), &device).unwrap();
    assert_eq!(model.trainable().unwrap().named_parameters().unwrap().len(), 3 * 2 + 4);
    tune_and_save(&model, &tiny);
    let expected = classifier::logits(&model, &classifier::ROWS);
    for folder in ["merged", "adapter"] {
        let files = ModelFiles::folder(tiny.beside(folder)).unwrap();
        let config = ModelConfig::load(&files).unwrap();
        assert_eq!(config.label_names(), ["a", "b", "c"]);
        let loaded = TextClassifier::load(&config, &files, &device).unwrap();
        assert!(
            largest_difference(&classifier::logits(&loaded, &classifier::ROWS), &expected) < 1e-4
        );
    }

    // `peft` saves no labels.
    fs::remove_file(tiny.beside("adapter/labels.json")).unwrap();
    let files = ModelFiles::folder(tiny.beside("adapter")).unwrap();
    let config = ModelConfig::load(&files).unwrap();
    assert_eq!(config.label_names(), ["LABEL_0", "LABEL_1", "LABEL_2"]);
    let config = config.labels(["2", "0", "1"]);
    assert_eq!(config.label_names(), ["0", "1", "2"]);
    let loaded = TextClassifier::load(&config, &files, &device).unwrap();
    assert!(largest_difference(&classifier::logits(&loaded, &classifier::ROWS), &expected) < 1e-4);
}

#[test]
fn frozen_weights_are_held_once_in_the_narrow_type_and_saved_in_it() {
    let sizes = json!({"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 6});
    let (tiny, device) = (Tiny::llama(sizes), cpu());
    let config = tiny.config().weights_dtype(DType::BF16).lora(Lora::new(1).targets(["v_proj"]));
    let model = CausalLm::load(&config, &tiny.files(), &device).unwrap();
    let narrow_size = 2 * model.num_parameters().unwrap() as u64;
    assert!(device.stats().peak_bytes() < narrow_size * 3 / 2, "{:?}", device.stats());

    let ids = row(&IDS, &model);
    let gradients = model.forward(&ids).cross_entropy(&ids).backward();
    for (name, parameter) in model.named_parameters().unwrap() {
        let is_factor = name.contains("lora_");
        assert_eq!(gradients.get(&parameter).is_some(), is_factor, "{name}");
        assert_eq!(parameter.dtype(), if is_factor { DType::F32 } else { DType::BF16 }, "{name}");
    }
    assert!(device.stats().live_bytes() < narrow_size * 3 / 2, "{:?}", device.stats());
    model.save(&tiny.tokenizer(), tiny.beside("merged")).unwrap();
    let saved = fs::metadata(tiny.beside("merged/model.safetensors")).unwrap().len();
    assert!(saved < narrow_size * 11 / 10);
    assert_eq!(open(&tiny.beside("merged"), None).unwrap().stored_dtype(), DType::BF16);
}

#[test]
fn eight_billion_parameters_train_in_24_gb() -> Result<()> {
    let (tiny, device) = (Tiny::llama(json!({})), dry_run());
    let sizes = json!({
        "vocab_size": 128_256, "hidden_size": 4096, "intermediate_size": 14_336, "head_dim": 128,
        "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8,
    });
    edit_json(&tiny.path("config.json"), sizes);
    let config = tiny.config().lora(Lora::new(8)).weights_dtype(DType::BF16).recompute(true);
    let model = CausalLm::new(&config, &device)?;
    let mut optimizer = AdamW::new(&model)?.clip(1.0);
    let ids = row(&[1; 2048], &model);
    device.step(|| optimizer.step(model.forward(&ids).cross_entropy(&ids).backward()))?;
    let peak = device.stats().peak_bytes();
    assert!((16_000_000_000..20_000_000_000).contains(&peak), "{peak}");
    assert!(last_plan(&device).fallbacks.is_empty());
    Ok(())
}

#[test]
fn an_adapter_that_cannot_be_used_says_why() {
    let tiny = Tiny::llama(json!({}));
    tuned(&tiny);
    let (folder, shallow) = (tiny.beside("adapter"), Tiny::llama(json!({"num_hidden_layers": 1})));
    assert_fails(open(&folder, Some(Lora::new(4))), "has the rank 2, not 4");
    let file = folder.join("adapter_config.json");
    let config = fs::read(&file).unwrap();
    for (change, expected) in [
        (json!({"use_dora": true}), "use_dora"),
        (json!({"rank_pattern": {"q_proj": 4}}), "rank_pattern"),
        (json!({"peft_type": "IA3"}), "peft_type: IA3"),
        (json!({"init_lora_weights": "pissa"}), "init_lora_weights: pissa"),
        (json!({"r": 3}), "lora_A.weight has the shape"),
        (json!({"base_model_name_or_path": null}), "names no base model"),
        (json!({"base_model_name_or_path": tiny.beside("gone")}), "set base_model_name_or_path"),
        (json!({"base_model_name_or_path": folder}), "is an adapter too"),
        (json!({"base_model_name_or_path": shallow.path("")}), "no place for the adapter's"),
    ] {
        edit_json(&file, change);
        assert_fails(open(&folder, None), expected);
        fs::write(&file, &config).unwrap();
    }
    fs::rename(folder.join("adapter_model.safetensors"), folder.join("adapter_model.bin")).unwrap();
    assert_fails(open(&folder, None), "pickle");
}

#[test]
fn saving_a_merged_model_copies_no_table_on_the_device() {
    let tiny = Tiny::llama(json!({"vocab_size": 1 << 17, "tie_word_embeddings": false}));
    let device = dry_run();
    device.size_plans_for(Some(1 << 30));
    let mut savings = Savings::default();
    savings.offloads_embedding = true;
    let config = tiny.config().lora(Lora::new(2)).weights_dtype(DType::BF16).savings(savings);
    let model = CausalLm::load(&config, &tiny.files(), &device).unwrap();
    model.save(&tiny.tokenizer(), tiny.beside("merged")).unwrap();
    let (stats, table) = (device.stats(), (1 << 17) * 8 * 2);
    assert!(stats.host_bytes() == table && stats.peak_bytes() < table * 5 / 4, "{stats:?}");
}
