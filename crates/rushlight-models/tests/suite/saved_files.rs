//! What a saved model or adapter keeps of the model that it came from.

use std::fs;
use std::path::Path;

use rushlight::nn::{Lora, Module};
use rushlight::{DType, Result, Tensor};
use rushlight_models::testing::edit_json;
use rushlight_models::{CausalLm, ModelConfig, ModelFiles, Tokenizer};
use safetensors::Dtype;
use serde_json::{Value, json};

use crate::folders::{WEIGHTS, read, write};
use crate::{Tiny, assert_fails, cpu, logits};

fn open(folder: &Path, adjust: impl FnOnce(ModelConfig) -> ModelConfig) -> Result<CausalLm> {
    let files = ModelFiles::folder(folder)?;
    CausalLm::load(&adjust(ModelConfig::load(&files)?), &files, &cpu())
}

fn save_adapter(tiny: &Tiny, lora: Lora) -> Result<()> {
    let model = open(&tiny.path(""), |config| config.lora(lora))?;
    model.save_adapter(&tiny.tokenizer(), tiny.beside("adapter"))
}

#[test]
fn merging_in_bf16_keeps_a_change_that_is_far_below_its_steps() -> Result<()> {
    let tiny = Tiny::new(json!({"n_embd": 128, "n_layer": 1}));
    let narrow = |config: ModelConfig| config.weights_dtype(DType::BF16);
    let model = open(&tiny.path(""), |it| narrow(it).lora(Lora::new(2).targets(["c_fc"])))?;
    // Each weight grows by 2 · 2 · 0.005², and a step at the usual weight of 0.3 is 0.002.
    for (_, factor) in model.trainable()?.named_parameters()? {
        factor.assign(&(Tensor::ones_like(&factor.tensor()) * 0.005));
    }
    for folder in ["merged", "again"] {
        model.save(&tiny.tokenizer(), tiny.beside(folder))?;
    }
    let [first, second] = ["merged", "again"].map(|it| fs::read(tiny.beside(it).join(WEIGHTS)));
    assert!(first.unwrap() == second.unwrap());
    model.save_adapter(&tiny.tokenizer(), tiny.beside("adapter"))?;

    let [base, merged, opened] = ["model", "merged", "adapter"].map(|folder| {
        let parameters = open(&tiny.beside(folder), narrow).unwrap().named_parameters().unwrap();
        let values = |(name, it): (String, rushlight::Parameter)| {
            (name, it.tensor().to(DType::F32).to_vec::<f32>().unwrap())
        };
        Vec::from_iter(parameters.into_iter().map(values))
    });
    assert!(opened == merged);
    for ((name, before), (_, after)) in base.iter().zip(&merged) {
        if name.ends_with("c_fc.weight") {
            let growth: f32 = after.iter().zip(before).map(|(after, before)| after - before).sum();
            let share = growth / before.len() as f32 / 1e-4;
            assert!((0.95..1.05).contains(&share), "{share}");
        } else {
            assert!(before == after, "{name}");
        }
    }
    Ok(())
}

#[test]
fn an_adapter_knows_its_base_by_its_weights() -> Result<()> {
    let tiny = Tiny::llama(json!({}));
    let mut narrow = read(&tiny);
    let mut wide = narrow.clone();
    for ((dtype, _, bytes), (_, _, widened)) in narrow.values_mut().zip(wide.values_mut()) {
        (*dtype, *bytes) = (Dtype::BF16, bytes.chunks(4).flat_map(|it| [it[2], it[3]]).collect());
        *widened = bytes.chunks(2).flat_map(|it| [0, 0, it[0], it[1]]).collect();
    }
    write(&tiny, WEIGHTS, &narrow);
    save_adapter(&tiny, Lora::new(2))?;
    let adapter = tiny.beside("adapter");
    let expected = logits(&open(&adapter, |config| config)?);

    narrow.get_mut("model.layers.1.mlp.up_proj.weight").unwrap().2[6] ^= 1;
    write(&tiny, WEIGHTS, &narrow);
    assert_fails(open(&adapter, |config| config), "has other weights than the adapter was");
    assert_fails(open(&adapter, |it| it.lora(Lora::new(2))), &tiny.path("").to_string_lossy());
    let record = adapter.join("base_model.json");
    fs::rename(&record, tiny.beside("record")).unwrap();
    open(&adapter, |config| config)?;
    fs::rename(tiny.beside("record"), &record).unwrap();

    // Widened, sharded and moved.
    fs::remove_file(tiny.path(WEIGHTS)).unwrap();
    write(&tiny, "a.safetensors", &wide.split_off("model.layers.1"));
    write(&tiny, "b.safetensors", &wide);
    let index = json!({"weight_map": {"x": "a.safetensors", "y": "b.safetensors"}});
    fs::write(tiny.path("model.safetensors.index.json"), index.to_string()).unwrap();
    fs::rename(tiny.beside("model"), tiny.beside("moved")).unwrap();
    let moved = json!({"base_model_name_or_path": tiny.beside("moved"), "revision": "v2"});
    edit_json(&adapter.join("adapter_config.json"), moved);
    assert_eq!(logits(&open(&adapter, |config| config)?), expected);

    fs::write(record, r#"{"version": 2}"#).unwrap();
    assert_fails(open(&adapter, |config| config), "its version is 2");
    Ok(())
}

#[test]
fn an_adapter_is_continued_only_with_its_own_alpha_and_targets() -> Result<()> {
    let tiny = Tiny::llama(json!({}));
    save_adapter(&tiny, Lora::new(2).alpha(3.0).targets(["q_proj", "up_proj"]))?;
    let continued = |lora| open(&tiny.beside("adapter"), |config| config.lora(lora));
    continued(Lora::new(2))?;
    continued(Lora::new(2).alpha(3.0).targets(["mlp.up_proj", "q_proj"]))?;
    assert_fails(continued(Lora::new(2).alpha(4.0)), "has the alpha 3, not 4");
    for targets in [&["q_proj"][..], &["q_proj", "k_proj"], &["q_proj", "up_proj", "v_proj"]] {
        assert_fails(continued(Lora::new(2).targets(targets.to_vec())), "other targets than");
    }
    Ok(())
}

#[test]
fn every_file_of_the_tokenizer_goes_along() -> Result<()> {
    let tiny = Tiny::llama(json!({}));
    let checksum = tiny.tokenizer().checksum();
    let names = [
        "tokenizer.model",
        "vocab.json",
        "merges.txt",
        "vocab.txt",
        "spiece.model",
        "sentencepiece.bpe.model",
        "tekken.json",
        "chat_template.json",
        "additional_chat_templates/rag.jinja",
    ];
    fs::create_dir(tiny.path("additional_chat_templates")).unwrap();
    names.iter().for_each(|name| fs::write(tiny.path(name), name).unwrap());
    assert_eq!(tiny.tokenizer().checksum(), checksum, "they do not change the ids");
    save_adapter(&tiny, Lora::new(2))?;
    let files = ModelFiles::folder(tiny.beside("adapter"))?;
    let model = open(&tiny.beside("adapter"), |config| config)?;
    model.save(&Tokenizer::load(&files)?, tiny.beside("merged"))?;
    for folder in ["adapter", "merged"] {
        for name in names {
            assert_eq!(fs::read_to_string(tiny.beside(folder).join(name)).unwrap(), name);
        }
    }
    Ok(())
}

#[test]
fn both_configs_of_a_chat_model_stop_at_the_token_that_it_learned() -> Result<()> {
    let tiny = Tiny::llama(json!({"eos_token_id": 7}));
    for generation in [json!({"eos_token_id": 7, "_from_model_config": true}), json!({})] {
        fs::write(tiny.path("generation_config.json"), generation.to_string()).unwrap();
        let (mut tokenizer, scratch) = (tiny.tokenizer(), tempfile::tempdir().unwrap());
        tokenizer.mark_chat_tuned();
        tiny.load().save(&tokenizer, scratch.path().join("saved"))?;
        for file in ["saved/config.json", "saved/generation_config.json"] {
            let saved = fs::read_to_string(scratch.path().join(file)).unwrap();
            let saved: Value = saved.parse().unwrap();
            assert_eq!(saved["eos_token_id"], json!([261, 7]));
            assert!(saved.get("_from_model_config").is_none());
        }
    }
    Ok(())
}

#[test]
fn weights_that_the_config_leaves_out_are_refused_unless_they_serve_another_task() {
    let tiny = Tiny::llama(json!({}));
    let (stored, expected) = (read(&tiny), logits(&tiny.load()));
    let add = |name: &str| {
        let mut stored = stored.clone();
        stored.insert(name.into(), (Dtype::F32, vec![8], vec![0; 32]));
        write(&tiny, WEIGHTS, &stored);
    };
    for name in ["model.layers.0.self_attn.q_proj.bias", "lm_head.bias"] {
        add(name);
        tiny.assert_refused(&format!("no use for the weights {name}"));
    }
    add("v_head.summary.weight");
    assert_eq!(logits(&tiny.load()), expected);
    edit_json(&tiny.path("config.json"), json!({"num_hidden_layers": 1}));
    tiny.assert_refused("no use for the weights model.layers.1.");
}

#[test]
fn merges_that_lack_their_last_line_are_refused() {
    let tiny = Tiny::new(json!({}));
    let merges = fs::read_to_string(tiny.path("merges.txt")).unwrap();
    fs::write(tiny.path("merges.txt"), merges.trim_end().rsplit_once('\n').unwrap().0).unwrap();
    assert_fails(Tokenizer::load(&tiny.files()), "truncated: no merge makes the token \"ĠĠ\"");
}
