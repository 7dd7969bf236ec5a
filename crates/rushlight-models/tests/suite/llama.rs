use rushlight::nn::Module;
use rushlight::{DType, Parameter, Tensor};
use rushlight_models::testing::edit_json;
use rushlight_models::{CausalLm, ModelConfig};
use serde_json::json;

use crate::{IDS, Tiny, cpu, folders, largest_difference, logits, row};

#[test]
fn a_tied_head_counts_once_and_an_untied_one_must_be_stored() {
    let settings = |tied| {
        json!({
            "vocab_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "head_dim": null,
            "tie_word_embeddings": tied,
        })
    };
    let tied = Tiny::llama(settings(true));
    assert!(!folders::read(&tied).contains_key("lm_head.weight"));
    assert_eq!(tied.load().num_parameters().unwrap(), 792);
    assert_eq!(Tiny::llama(settings(false)).load().num_parameters().unwrap(), 920);
    edit_json(&tied.path("config.json"), settings(false));
    tied.assert_refused("lm_head.weight is missing");
}

#[test]
fn a_tied_table_gets_the_gradients_of_both_its_uses() {
    let device = cpu();
    let table =
        Parameter::new(&Tensor::from_vec(vec![1f32, 2.0, 3.0, 4.0], [2, 2], &device)).unwrap();
    let first = Tensor::from_vec(vec![0i64], [1], &device).embedding(&table.tensor());
    let gradients = first.linear(&table.tensor(), None).sum().backward();
    assert_eq!(gradients.get(&table).unwrap().to_vec::<f32>().unwrap(), [5.0, 8.0, 1.0, 2.0]);
}

#[test]
fn the_cache_agrees_with_a_full_pass_under_a_window() {
    let tiny = Tiny::llama(json!({
        "model_type": "qwen3", "use_sliding_window": true, "sliding_window": 2,
        "max_window_layers": 1, "attention_bias": true,
    }));
    let model = tiny.load();
    let full = logits(&model);
    let full: Vec<_> = full.chunks(model.config().vocabulary_size()).collect();
    let mut cache = model.kv_cache(9, DType::F32).unwrap();
    for span in [0..3, 3..4, 4..6] {
        let next = model.next_logits(&IDS.map(|id| id as u32)[span.clone()], &mut cache);
        assert!(largest_difference(&next.to_vec().unwrap(), full[span.end - 1]) < 1e-5, "{span:?}");
    }
}

#[test]
fn every_device_gives_the_same_gradients_with_and_without_recomputation() {
    let tiny = Tiny::llama(json!({"num_hidden_layers": 1}));
    let gradients = |recompute, device| {
        let model =
            CausalLm::load(&tiny.config().recompute(recompute), &tiny.files(), device).unwrap();
        let ids = row(&IDS, &model);
        let all = model.forward(&ids).cross_entropy(&ids).backward();
        let parameters = model.named_parameters().unwrap();
        let flat = parameters.iter().map(|(name, it)| all.get(it).expect(name).flatten(0, -1));
        Tensor::cat(&flat.collect::<Vec<_>>(), 0).to_vec::<f32>().unwrap()
    };
    let (host, devices) = (cpu(), rushlight::testing::devices());
    let expected = gradients(false, &host);
    for device in &devices {
        assert!(largest_difference(&gradients(true, device), &expected) < 1e-4, "{device}");
    }
}

#[test]
fn each_kind_of_position_changes_the_result_in_both_spellings() {
    let tiny = Tiny::llama(json!({"model_type": "mistral", "num_hidden_layers": 1}));
    let device = cpu();
    let with = |settings| {
        edit_json(&tiny.path("config.json"), settings);
        logits(&tiny.load_on(&device).unwrap())
    };
    let mut seen = vec![with(json!({"max_position_embeddings": 4}))];
    for mut scaling in [
        json!({"rope_type": "default"}),
        json!({"type": "linear", "factor": 2}),
        json!({"rope_type": "dynamic", "factor": 2}),
        json!({"rope_type": "yarn", "factor": 2}),
        json!({"rope_type": "llama3", "factor": 8, "low_freq_factor": 0.1, "high_freq_factor": 4}),
        json!({"rope_type": "longrope", "short_factor": [1, 1], "long_factor": [3, 5]}),
    ] {
        let older = with(json!({"rope_theta": 10, "rope_scaling": scaling}));
        scaling["rope_theta"] = json!(10);
        let newer =
            with(json!({"rope_theta": null, "rope_scaling": null, "rope_parameters": scaling}));
        assert_eq!(older, newer, "{scaling}");
        assert!(seen.iter().all(|other| largest_difference(other, &newer) > 1e-4), "{scaling}");
        seen.push(newer);
    }
    assert_ne!(&with(json!({"sliding_window": 3})), seen.last().unwrap());
}

#[test]
fn settings_that_are_lacking_or_absurd_are_refused_by_name() {
    let tiny = Tiny::llama(json!({}));
    let config = std::fs::read(tiny.path("config.json")).unwrap();
    for (name, value) in [
        ("rope_scaling", json!({"rope_type": "mrope"})),
        ("rope_scaling", json!({"rope_type": "linear"})),
        ("rope_scaling", json!({"rope_type": "linear", "factor": 0})),
        ("rope_parameters", json!({"full_attention": {"rope_theta": 10}})),
        ("rope_theta", json!(-1)),
        ("partial_rotary_factor", json!(0.5)),
        ("rope_interleaved", json!(true)),
        ("hidden_act", json!("relu2")),
        ("layer_types", json!(["full_attention", "linear_attention"])),
        ("layer_types", json!(["full_attention"])),
        ("num_key_value_heads", json!(3)),
        ("head_dim", json!(3)),
        ("num_hidden_layers", json!(u64::MAX)),
    ] {
        std::fs::write(tiny.path("config.json"), &config).unwrap();
        edit_json(&tiny.path("config.json"), json!({name: value}));
        tiny.assert_refused(name);
    }
}

#[test]
fn the_preset_has_the_size_of_smollm2() {
    let estimate = ModelConfig::preset("smollm2-135m").unwrap().parameter_estimate();
    let norms = 61.0 * 576.0;
    assert_eq!(estimate + norms, 134_515_008.0);
}
