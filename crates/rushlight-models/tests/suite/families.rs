//! What must hold for every family of language models.

use std::ops::ControlFlow;

use rushlight::nn::{Lora, Module};
use rushlight::{DType, Device, Tensor};
use rushlight_models::testing::{FAMILIES, edit_json, tiny_families};
use rushlight_models::{
    CausalLm, GenerateSettings, ModelConfig, ModelFiles, ModelKind, Room, Row, Tokens,
};
use serde_json::{Value, json};

use crate::{Tiny, assert_fails, cpu, largest_difference, logits, row};

/// Each with its name, and with every weight moved off its starting value.
fn families() -> impl Iterator<Item = (String, Tiny)> {
    tiny_families()
        .into_iter()
        .map(|settings| (settings["model_type"].to_string(), family(settings)))
}

/// The settings of each with what is `expected` of it. A list that misses a family does not compile.
pub fn with_each<T>(expected: [T; FAMILIES]) -> impl Iterator<Item = (Value, T)> {
    tiny_families().into_iter().zip(expected)
}

pub fn family(settings: Value) -> Tiny {
    let tiny = Tiny::llama(settings);
    let model = tiny.load();
    for (number, (name, parameter)) in model.named_parameters().unwrap().iter().enumerate() {
        let count = parameter.shape().iter().product();
        let values =
            (0..count).map(|at: usize| ((at * at + 31 * number) % 101) as f32 / 101.0 - 0.5);
        let start = if parameter.shape().len() == 1 { 0.8 } else { 0.0 };
        // A state that is gone within a token would go untested.
        let start = if name.ends_with("A_log") { start - 4.0 } else { start };
        parameter.assign(
            &(Tensor::from_vec(values.collect(), parameter.shape(), model.device()) + start),
        );
    }
    model.save(&tiny.tokenizer(), tiny.beside("moved")).unwrap();
    std::fs::rename(tiny.beside("moved/model.safetensors"), tiny.path("model.safetensors"))
        .unwrap();
    tiny
}

fn text(length: u32, salt: u32) -> Vec<u32> {
    (0..length).map(|at| (at * at * 7 + salt * 13) % 250).collect()
}

fn all_logits(model: &CausalLm, ids: &[u32]) -> Vec<Vec<f32>> {
    let all = model.forward(&row(&Vec::from_iter(ids.iter().map(|&id| id.into())), model));
    all.to_vec().unwrap().chunks(model.config().vocabulary_size()).map(<[f32]>::to_vec).collect()
}

/// Rows of several lengths that are scored at every other token, with filler behind them.
pub fn packed(device: &Device) -> (Vec<Row>, Tokens) {
    let row = |length| {
        let scored = (0..length as usize).rev().step_by(2).rev().map(|position| (position, 7));
        Row { ids: text(length, length), scored: scored.collect() }
    };
    let rows = Vec::from([9, 1, 14, 2].map(row));
    let tokens = Tokens::pack(&rows, Room { tokens: 32, scored: 16 }, device);
    (rows, tokens)
}

#[test]
fn each_gives_the_logits_of_transformers() {
    // Three of the last token's, from `transformers` 5.27.1 on the same folders.
    let expected: [[f32; 3]; FAMILIES] = [
        [1.21565, -1.03956, -1.15725],
        [0.38390, -0.42104, -0.71686],
        [-0.42608, 0.25689, 0.66868],
        [-0.01121, 0.08079, 0.45177],
        [0.42297, 0.03220, -0.09692],
        [1.66911, 0.06439, -1.67465],
        [-0.00172, 0.44076, -0.01851],
        [-0.97858, -0.04469, -0.21696],
        [-0.26371, 0.11623, 0.24064],
        [-0.46592, 1.22159, 0.06365],
        [-2.54630, -0.01155, 0.04756],
        [0.49471, 1.10180, -3.15704],
        [0.58423, -0.70872, -0.27774],
    ];
    for (settings, expected) in with_each(expected) {
        let name = settings["model_type"].to_string();
        let tiny = family(settings);
        let found = all_logits(&tiny.load(), &text(15, 1)).pop().unwrap();
        assert!(largest_difference(&found[..3], &expected) < 2e-5, "{name}: {:?}", &found[..3]);
    }
}

#[test]
fn no_packed_row_reaches_another() {
    for (name, tiny) in families() {
        let model = tiny.load();
        let (rows, tokens) = packed(model.device());
        let mut alone = Vec::new();
        for Row { ids, scored } in &rows {
            let all = all_logits(&model, ids);
            alone.extend(scored.iter().flat_map(|&(position, _)| all[position].clone()));
        }
        let together = model.logits(&tokens).to_vec().unwrap();
        assert!(largest_difference(&together[..alone.len()], &alone) < 2e-5, "{name}");
    }
}

#[test]
fn recomputing_changes_no_bit_and_every_device_gives_the_same_gradients() {
    let (host, devices) = (cpu(), rushlight::testing::devices());
    for (name, tiny) in families() {
        let gradients = |recompute, device| {
            let model =
                CausalLm::load(&tiny.config().recompute(recompute), &tiny.files(), device).unwrap();
            let all = (model.summed_loss(&packed(device).1) / 16.0).backward();
            let trained = model.trainable().unwrap().named_parameters().unwrap();
            let flat = trained.iter().map(|(name, it)| all.get(it).expect(name).flatten(0, -1));
            Tensor::cat(&Vec::from_iter(flat), 0).to_vec::<f32>().unwrap()
        };
        let expected = gradients(false, &host);
        assert!(gradients(true, &host) == expected, "{name}");
        for device in &devices {
            let difference = largest_difference(&gradients(true, device), &expected);
            assert!(difference < 1e-4, "{name} on {device}: {difference}");
        }
    }
}

/// Phi-3's texts pass the length at which all their positions change.
#[test]
fn each_token_of_a_batch_is_the_likeliest_after_its_whole_text() {
    let mut settings = GenerateSettings::default();
    (settings.max_tokens, settings.temperature, settings.batch) = (6, 0.0, 3);
    settings.dtype = Some(DType::F32);
    let prompts = [text(1, 1), text(30, 2), text(30, 2), text(9, 3), text(12, 4)];
    let devices = rushlight::testing::devices();
    for (name, tiny) in families() {
        let reference = tiny.load();
        for device in &devices {
            let mut answered = 0;
            let check = |number: usize, generated: rushlight_models::Generated| {
                let mut ids = prompts[number].clone();
                for token in generated.tokens {
                    let logits = all_logits(&reference, &ids).pop().unwrap();
                    let best = logits.iter().copied().fold(f32::MIN, f32::max);
                    assert!(
                        best - logits[token as usize] < 1e-4,
                        "{name} on {device}, after {ids:?}"
                    );
                    ids.push(token);
                    answered += 1;
                }
                Ok(())
            };
            let model = tiny.load_on(device).unwrap();
            model
                .generate_all(&prompts, &settings, |_, _| ControlFlow::Continue(()), check)
                .unwrap();
            assert_eq!(answered, 30, "{name}");
        }
    }
}

#[test]
fn the_cache_gives_the_logits_of_a_full_pass_across_pages() {
    for (name, tiny) in families().filter(|(name, _)| !name.contains("phi3")) {
        let (model, ids) = (tiny.load(), text(20, 5));
        let (full, mut cache) = (all_logits(&model, &ids), model.kv_cache(20, DType::F32).unwrap());
        for span in [0..1, 1..2, 2..15, 15..16, 16..17, 17..20] {
            let next = model.next_logits(&ids[span.clone()], &mut cache).to_vec().unwrap();
            assert!(largest_difference(&next, &full[span.end - 1]) < 2e-5, "{name}, {span:?}");
        }
    }
}

#[test]
fn adapters_reach_the_blocks_matrices_in_four_bits_and_open_again() {
    for (settings, adapted) in with_each([14, 24, 13, 8, 14, 14, 14, 12, 12, 12, 12, 17, 18]) {
        let name = settings["model_type"].to_string();
        let tiny = family(settings);
        let config = tiny.config().lora(Lora::new(2)).four_bits(true);
        let model = CausalLm::load(&config, &tiny.files(), &cpu()).unwrap();
        let (all, before) = (model.named_parameters().unwrap(), logits(&model));
        assert_eq!(all.iter().filter(|it| it.1.is_packed()).count(), adapted, "{name}");
        assert_eq!(all.iter().filter(|it| it.1.is_trainable()).count(), 2 * adapted, "{name}");
        for (_, factor) in all.iter().filter(|it| it.1.is_trainable()) {
            factor.assign(&(Tensor::randn(factor.shape(), model.device()) * 0.1));
        }
        let tuned = logits(&model);
        assert!(largest_difference(&tuned, &before) > 1e-3, "{name}");
        model.save(&tiny.tokenizer(), tiny.beside("merged")).unwrap();
        model.save_adapter(&tiny.tokenizer(), tiny.beside("adapter")).unwrap();
        for folder in ["merged", "adapter"] {
            let files = ModelFiles::folder(tiny.beside(folder)).unwrap();
            let again =
                CausalLm::load(&ModelConfig::load(&files).unwrap(), &files, &cpu()).unwrap();
            assert!(largest_difference(&logits(&again), &tuned) < 1e-4, "{name}, {folder}");
        }
    }
}

#[test]
fn gemma_4_reads_its_heads_in_either_spelling_and_needs_no_cache_for_shared_keys() {
    let tiny = family(tiny_families()[1].clone());
    let (expected, device) = (logits(&tiny.load()), cpu());
    let by_layer = json!({"01": {"head_dim": 16}, "03": {"head_dim": 16}});
    edit_json(
        &tiny.path("config.json"),
        json!({"global_head_dim": null, "per_layer_config": by_layer}),
    );
    let model = tiny.load_on(&device).unwrap();
    assert_eq!(logits(&model), expected);
    let before = device.stats().live_bytes();
    let _cache = model.kv_cache(1024, DType::F32).unwrap();
    assert_eq!(device.stats().live_bytes() - before, 1024 * 4 * (2 * 4 + 2 * 16 + 1));
}

#[test]
fn settings_that_are_lacking_or_absurd_are_refused_by_name() {
    let [
        gemma3,
        gemma4,
        _,
        phi3,
        ministral3,
        smollm3,
        granite,
        lfm2,
        qwen3_moe,
        _,
        gpt_oss,
        qwen3_5,
        _,
    ] = tiny_families();
    for (settings, name, value) in [
        (&gemma3, "attn_logit_softcapping", json!(50.0)),
        (&gemma3, "use_bidirectional_attention", json!(true)),
        (&gemma3, "hidden_activation", json!("relu2")),
        (&gemma3, "sliding_window_pattern", json!(0)),
        (&gemma3, "query_pre_attn_scalar", json!(0)),
        (&gemma3, "rope_parameters", json!({"rope_theta": 10})),
        (&gemma3, "per_layer_config", json!({"0": {"head_dim": 8}})),
        (&gemma4, "use_bidirectional_attention", json!("all")),
        (&gemma4, "num_kv_shared_layers", json!(3)),
        (&gemma4, "per_layer_config", json!({"1": {"intermediate_size": 8}})),
        (&gemma4, "per_layer_config", json!({"1": {"head_dim": 8}})),
        (&gemma4, "per_layer_config", json!({"4": {"head_dim": 8}})),
        (&gemma4, "final_logit_softcapping", json!(0)),
        (&phi3, "partial_rotary_factor", json!(0.75)),
        (&phi3, "auto_map", json!({"AutoModelForCausalLM": "modeling_own.OwnForCausalLM"})),
        (&ministral3, "rope_parameters", json!({"rope_type": "default"})),
        (&smollm3, "no_rope_layers", json!([1])),
        (&granite, "logits_scaling", json!(0)),
        (&lfm2, "conv_L_cache", json!(0)),
        (&lfm2, "layer_types", json!(["conv", "mamba"])),
        (&qwen3_moe, "decoder_sparse_step", json!(0)),
        (&gpt_oss, "swiglu_limit", json!(0)),
        (&qwen3_5, "linear_num_key_heads", json!(3)),
        (&qwen3_5, "linear_key_head_dim", json!(512)),
        (&qwen3_5, "linear_conv_kernel_dim", json!(1)),
        (&granite, "quantization_config", json!({"quant_method": "mxfp4"})),
    ] {
        let tiny = Tiny::llama(settings.clone());
        edit_json(&tiny.path("config.json"), json!({name: value}));
        tiny.assert_refused(name);
    }
    let config = Tiny::llama(granite).config();
    assert_fails(config.with_kind(ModelKind::TextClassifier), "transformers has no class");
}

#[test]
fn phi_3_may_name_the_code_that_transformers_has_and_is_saved_without_that() {
    let tiny = Tiny::llama(tiny_families()[3].clone());
    let code = json!({"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"});
    edit_json(&tiny.path("config.json"), json!({"auto_map": code}));
    tiny.load().save(&tiny.tokenizer(), tiny.beside("saved")).unwrap();
    assert!(
        !std::fs::read_to_string(tiny.beside("saved/config.json")).unwrap().contains("auto_map")
    );
}
