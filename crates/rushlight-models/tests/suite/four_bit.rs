//! Models whose blocks are held in four bits.

use std::fs;

use rushlight::nn::{Lora, StateDict};
use rushlight::prelude::*;
use rushlight::{BlockScales, FourBit, Result};
use rushlight_models::testing::edit_json;
use rushlight_models::{CausalLm, ModelConfig};
use serde_json::{Value, json};

use crate::{IDS, Tiny, assert_fails, cpu, largest_difference, logits, open, row};

const MATRIX: &str = "model.layers.0.mlp.up_proj.weight";

fn packed_names(model: &CausalLm) -> Vec<String> {
    let parameters = model.named_parameters().unwrap().into_iter();
    parameters.filter(|(_, parameter)| parameter.is_packed()).map(|(name, _)| name).collect()
}

#[test]
fn only_the_blocks_matrices_are_rounded() -> Result<()> {
    let untied = json!({"tie_word_embeddings": false, "num_hidden_layers": 2});
    for (tiny, count) in [(Tiny::llama(untied), 14), (Tiny::new(json!({"n_layer": 2})), 8)] {
        let packed = CausalLm::load(&tiny.config().four_bits(true), &tiny.files(), &cpu())?;
        let (names, dense) = (packed_names(&packed), tiny.load());
        assert_eq!(names.len(), count);
        let exact = logits(&dense);
        for (name, parameter) in dense.named_parameters()? {
            if names.contains(&name) {
                parameter.load(&FourBit::round(&parameter.tensor())?.tensor(dense.device())?)?;
            }
        }
        assert_ne!(logits(&packed), exact);
        assert!(largest_difference(&logits(&packed), &logits(&dense)) < 1e-5);
    }
    Ok(())
}

#[test]
fn an_adapter_opens_and_merges_on_the_weights_that_it_was_trained_on() -> Result<()> {
    let tiny = Tiny::llama(json!({}));
    let config = tiny.config().four_bits(true).lora(Lora::new(2));
    let model = CausalLm::load(&config, &tiny.files(), &cpu())?;
    let (before, mut optimizer) = (logits(&model), AdamW::new(&model)?.lr(0.05));
    let ids = row(&IDS, &model);
    model.device().step(|| optimizer.step(model.forward(&ids).cross_entropy(&ids).backward()))?;
    let trained = logits(&model);
    assert!(largest_difference(&trained, &before) > 1e-3);

    model.save_adapter(&tiny.tokenizer(), tiny.beside("adapter"))?;
    model.save(&tiny.tokenizer(), tiny.beside("merged"))?;
    let (adapted, merged) = (open(tiny.beside("adapter"))?, open(tiny.beside("merged"))?);
    assert_eq!(packed_names(&adapted), packed_names(&model));
    assert!(packed_names(&merged).is_empty());
    for opened in [adapted, merged] {
        assert!(largest_difference(&logits(&opened), &trained) < 1e-5);
    }

    // `peft` also saves a head that it has adapted, as it holds it.
    let path = tiny.beside("adapter/adapter_model.safetensors");
    let (mut state, part) = (StateDict::read(&path)?, Tensor::zeros([1], DType::U8, &cpu()));
    state.insert(
        "base_model.model.lm_head.base_layer.weight.quant_state.bitsandbytes__nf4",
        &part,
    )?;
    state.save(&path)?;
    assert_fails(open(tiny.beside("adapter")), "holds a weight in four bits");
    Ok(())
}

#[test]
fn an_adapters_rank_is_checked_before_its_factors_are_allocated() -> Result<()> {
    let tiny = Tiny::llama(json!({}));
    let config = tiny.config().four_bits(true).lora(Lora::new(2));
    let model = CausalLm::load(&config, &tiny.files(), &cpu())?;
    model.save_adapter(&tiny.tokenizer(), tiny.beside("adapter"))?;
    edit_json(&tiny.beside("adapter/adapter_config.json"), json!({"r": 65536}));
    assert_fails(
        open(tiny.beside("adapter")),
        "adapter_config.json: r is 65536, but model.layers.0.",
    );
    Ok(())
}

/// Stores `MATRIX` as bitsandbytes does, and leaves the other matrices as if it had skipped them.
fn store_packed(tiny: &Tiny, edit: impl FnOnce(&mut Value)) -> Result<FourBit> {
    let (device, path) = (cpu(), tiny.path("model.safetensors"));
    let mut state = StateDict::read(&path)?;
    let values = FourBit::round(&state.get(MATRIX, &device).unwrap())?;
    let BlockScales::Nested { codes, book, group, scales, offset } = &values.scales else {
        panic!("not nested")
    };
    let mut settings = json!({
        "quant_type": "nf4", "blocksize": values.block, "dtype": "float32", "shape": values.shape,
        "nested_blocksize": group, "nested_dtype": "float32", "nested_offset": offset,
    });
    edit(&mut settings);
    let bytes = |bytes: &[u8]| Tensor::from_vec(bytes.to_vec(), [bytes.len()], &device);
    let floats = |floats: &[f32]| Tensor::from_vec(floats.to_vec(), [floats.len()], &device);
    for (part, tensor) in [
        ("", bytes(&values.codes).unsqueeze(1)),
        (".absmax", bytes(codes)),
        (".quant_map", floats(&values.book)),
        (".nested_absmax", floats(scales)),
        (".nested_quant_map", floats(&book[..])),
        (".quant_state.bitsandbytes__nf4", bytes(settings.to_string().as_bytes())),
    ] {
        state.insert(&format!("{MATRIX}{part}"), &tensor)?;
    }
    state.save(&path)?;
    let mut config: Value =
        serde_json::from_slice(&fs::read(tiny.path("config.json")).unwrap()).unwrap();
    config["quantization_config"] = json!({"quant_method": "bitsandbytes", "load_in_4bit": true});
    fs::write(tiny.path("config.json"), config.to_string()).unwrap();
    Ok(values)
}

#[test]
fn a_folder_of_bitsandbytes_loads_as_it_is_and_saves_dense() -> Result<()> {
    let tiny = Tiny::llama(json!({}));
    let dense = tiny.load();
    let values = store_packed(&tiny, |_| {})?;
    let (_, matrix) = dense.named_parameters()?.into_iter().find(|it| it.0 == MATRIX).unwrap();
    matrix.load(&values.tensor(dense.device())?)?;

    let model = CausalLm::load(&tiny.config().four_bits(true), &tiny.files(), &cpu())?;
    assert_eq!(packed_names(&model), [MATRIX]);
    assert!(largest_difference(&logits(&model), &logits(&dense)) < 1e-5);
    model.save(&tiny.tokenizer(), tiny.beside("dense"))?;
    let saved = open(tiny.beside("dense"))?;
    assert!(!saved.config().has_four_bits());
    assert_eq!(logits(&saved), logits(&dense));
    Ok(())
}

#[test]
fn settings_that_do_not_fit_a_packed_weight_are_refused_by_its_name() -> Result<()> {
    for (key, value, cause) in [
        ("blocksize", json!(32), "scales"),
        ("blocksize", json!("many"), "invalid type"),
        ("nested_blocksize", json!(0), "a group has"),
        ("nested_offset", Value::Null, "absmax is not of the type"),
        ("dtype", json!("int8"), "the type int8"),
        ("shape", json!([u64::MAX, 3]), "has the shape"),
    ] {
        let tiny = Tiny::llama(json!({}));
        store_packed(&tiny, |settings| settings[key] = value)?;
        tiny.assert_refused(MATRIX);
        tiny.assert_refused(cause);
    }
    let tiny = Tiny::llama(json!({}));
    let config = r#"{"model_type": "llama", "quantization_config": {"load_in_8bit": true}}"#;
    fs::write(tiny.path("config.json"), config).unwrap();
    assert_fails(ModelConfig::load(&tiny.files()), "quantization_config");
    Ok(())
}
