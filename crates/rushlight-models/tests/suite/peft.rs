//! Adapters with the tensors that `peft` writes when it trains a model's embedding or head.
//! `benchmarks/agreement/check_models.py` compares the same kinds with `peft` itself.

use std::fs;

use rushlight::nn::{Lora, Module};
use rushlight::{Result, Tensor};
use rushlight_models::{CausalLm, ModelConfig, ModelFiles};
use safetensors::Dtype;
use serde_json::{Value, json};

use crate::folders::write;
use crate::{Tiny, assert_fails, cpu, largest_difference, logits};

const EMBEDDING: &str = "model.embed_tokens";
const HEAD: &str = "lm_head";
const TABLE: [usize; 2] = [262, 8];

fn tied_base() -> Tiny {
    Tiny::llama(json!({"tie_word_embeddings": true, "num_hidden_layers": 1}))
}

/// Each tensor is filled with one number, and the factors have a rank and an alpha of 1.
fn adapter(
    tiny: &Tiny,
    mut config: Value,
    tensors: &[(&str, &str, [usize; 2], f32)],
) -> ModelFiles {
    fs::create_dir_all(tiny.beside("adapter")).unwrap();
    config["base_model_name_or_path"] = json!(tiny.path(""));
    (config["r"], config["lora_alpha"]) = (json!(1), json!(1));
    fs::write(tiny.beside("adapter/adapter_config.json"), config.to_string()).unwrap();
    let stored = tensors.iter().map(|&(module, part, [rows, columns], value)| {
        let bytes = value.to_le_bytes().repeat(rows * columns);
        (format!("base_model.model.{module}.{part}"), (Dtype::F32, vec![rows, columns], bytes))
    });
    write(tiny, "../adapter/adapter_model.safetensors", &stored.collect());
    ModelFiles::folder(tiny.beside("adapter")).unwrap()
}

fn load(files: &ModelFiles) -> Result<CausalLm> {
    CausalLm::load(&ModelConfig::load(files)?, files, &cpu())
}

/// The embedding, and the head unless it is tied.
fn tables(model: &CausalLm) -> Vec<Vec<f32>> {
    let mut parameters = model.named_parameters().unwrap();
    parameters.retain(|(name, _)| name.starts_with(EMBEDDING) || name.starts_with(HEAD));
    parameters.iter().map(|(_, it)| it.tensor().to_vec().unwrap()).collect()
}

#[track_caller]
fn assert_gives(tiny: &Tiny, files: ModelFiles, expected: &[&[f32]]) {
    let (model, merged) = (load(&files).unwrap(), tempfile::tempdir().unwrap());
    let found = tables(&model);
    assert_eq!(found.len(), expected.len());
    assert!(largest_difference(&found.concat(), &expected.concat()) < 1e-6);
    model.save(&tiny.tokenizer(), merged.path().join("model")).unwrap();
    let saved = load(&ModelFiles::folder(merged.path().join("model")).unwrap()).unwrap();
    assert_eq!(logits(&saved), logits(&model));
}

#[test]
fn a_table_that_was_trained_as_a_copy_leaves_its_tied_partner_alone() {
    let tiny = tied_base();
    let base = tables(&tiny.load()).remove(0);
    let [ones, twos] = [1.0, 2.0].map(|value| vec![value; base.len()]);
    let (embedding, head) = ((EMBEDDING, "weight", TABLE, 1.0), (HEAD, "weight", TABLE, 2.0));
    let copies = |modules: &[&str]| json!({"modules_to_save": modules});
    assert_gives(&tiny, adapter(&tiny, copies(&["embed_tokens"]), &[embedding]), &[&ones, &base]);
    assert_gives(&tiny, adapter(&tiny, copies(&[HEAD]), &[head]), &[&base, &twos]);
    let both = adapter(&tiny, copies(&["embed_tokens", HEAD]), &[embedding, head]);
    assert_gives(&tiny, both, &[&ones, &twos]);
    let tied = json!({"modules_to_save": [EMBEDDING], "ensure_weight_tying": true});
    assert_gives(&tiny, adapter(&tiny, tied, &[embedding, (HEAD, "weight", TABLE, 1.0)]), &[&ones]);
    assert_fails(load(&adapter(&tiny, copies(&[HEAD]), &[embedding])), "lm_head, but it is not");
}

#[test]
fn factors_on_one_tied_table_change_only_that_one() {
    let tiny = tied_base();
    let base = tables(&tiny.load()).remove(0);
    let raised = Vec::from_iter(base.iter().map(|value| value + 0.5));
    let on_head = [(HEAD, "lora_A.weight", [1, 8], 2.0), (HEAD, "lora_B.weight", [262, 1], 0.25)];
    assert_gives(&tiny, adapter(&tiny, json!({}), &on_head), &[&base, &raised]);
    let files = adapter(&tiny, json!({}), &on_head);
    let config = ModelConfig::load(&files).unwrap().lora(Lora::new(1));
    assert_fails(CausalLm::load(&config, &files, &cpu()), "unties the head");
    assert_fails(CausalLm::load(&tiny.config(), &files, &cpu()), "not read from this adapter");

    let on_embedding = [
        (EMBEDDING, "lora_embedding_A", [1, 262], 2.0),
        (EMBEDDING, "lora_embedding_B", [8, 1], 0.25),
    ];
    assert_gives(&tiny, adapter(&tiny, json!({}), &on_embedding), &[&raised, &base]);
}

#[test]
fn resized_tables_give_the_model_their_vocabulary() -> Result<()> {
    let tiny = tied_base();
    let resized = [EMBEDDING, HEAD].map(|table| (table, "weight", [270, 8], 1.0));
    assert_gives(&tiny, adapter(&tiny, json!({}), &resized), &[&[1.0; 270 * 8]]);
    let model = load(&adapter(&tiny, json!({}), &resized))?;
    let ids = Tensor::from_vec(vec![269i64], [1, 1], model.device());
    assert_eq!(model.forward(&ids).shape(), [1, 1, 270]);
    Ok(())
}

#[test]
fn listed_rows_replace_those_of_the_tables() {
    let tiny = tied_base();
    let base = tables(&tiny.load()).remove(0);
    let replaced = [&base[..8], &[3.0; 8], &base[16..]].concat();
    let with = |indices: Value, table| {
        let rows = (table, "token_adapter.trainable_tokens_delta", [1, 8], 3.0);
        adapter(&tiny, json!({"trainable_token_indices": indices}), &[rows])
    };
    assert_gives(&tiny, with(json!([1]), EMBEDDING), &[&replaced]);
    assert_gives(&tiny, with(json!({"embed_tokens": [1], HEAD: [1]}), EMBEDDING), &[&replaced]);
    assert_gives(&tiny, with(json!({HEAD: [1]}), HEAD), &[&base, &replaced]);
    for (indices, expected) in [
        (json!([262]), "distinct ids below 262"),
        (json!([1, 1]), "distinct ids below 262"),
        (json!([1, 2]), "has the shape [1, 8]"),
        (json!({"q_proj": [1]}), "not supported on q_proj"),
        (Value::Null, "no place for the adapter's"),
    ] {
        assert_fails(load(&with(indices, EMBEDDING)), expected);
    }
}
