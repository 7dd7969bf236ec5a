use rushlight::nn::Module;
use rushlight::{DType, Device, autocast};
use rushlight_models::testing::edit_json;
use rushlight_models::{CausalLm, ModelConfig};
use serde_json::json;

use crate::{IDS, Tiny, largest_difference, logits, row};

#[test]
fn every_parameter_gets_a_gradient() {
    for (tied, dtype) in [(true, DType::F32), (false, DType::F32), (true, DType::BF16)] {
        let model = Tiny::new(json!({"tie_word_embeddings": tied})).load();
        model.train();
        let ids = row(&IDS, &model);
        let gradients = autocast(dtype, || model.forward(&ids).cross_entropy(&ids)).backward();
        let parameters = model.named_parameters().unwrap();
        assert_eq!(parameters.len(), 28 + usize::from(!tied));
        for (name, parameter) in parameters {
            let size = gradients.get(&parameter).expect(&name).abs().sum().item::<f32>().unwrap();
            assert!(size > 0.0 && size.is_finite(), "{name}: {size}");
        }
    }
}

#[test]
fn fresh_weights_have_gpt2s_spreads() {
    let tiny = Tiny::new(json!({}));
    edit_json(&tiny.path("config.json"), json!({"n_embd": 64, "initializer_range": 0.02}));
    let config = ModelConfig::load(&tiny.files()).unwrap();
    let model = CausalLm::new(&config, &Device::cpu().unwrap()).unwrap();
    for (name, parameter) in model.named_parameters().unwrap() {
        let expected = match &name {
            name if name.ends_with(".bias") => 0.0,
            name if name.contains(".ln_") => 1.0,
            name if name.contains("c_proj") => 0.01,
            _ => 0.02,
        };
        let spread = parameter.tensor().square().mean().sqrt().item::<f32>().unwrap();
        assert!((spread - expected).abs() <= 0.06 * expected, "{name}: {spread}");
    }
}

#[test]
fn settings_that_change_the_result_are_honoured() {
    let stock = logits(&Tiny::new(json!({})).load());
    assert_eq!(logits(&Tiny::new(json!({})).load()), stock, "each model draws the same weights");
    for setting in [
        json!({"activation_function": "relu"}),
        json!({"activation_function": "gelu"}),
        json!({"activation_function": "silu"}),
        json!({"scale_attn_weights": false}),
        json!({"scale_attn_by_inverse_layer_idx": true}),
        json!({"layer_norm_epsilon": 0.1}),
        json!({"n_head": 4}),
    ] {
        let changed = logits(&Tiny::new(setting.clone()).load());
        assert!(largest_difference(&stock, &changed) > 1e-5, "{setting}");
    }
}

#[test]
fn settings_that_are_lacking_or_absurd_are_refused_by_name() {
    for (name, value) in [
        ("add_cross_attention", json!(true)),
        ("activation_function", json!("mish")),
        ("pruned_heads", json!({"0": [1]})),
        ("quantization_config", json!({})),
        ("auto_map", json!({})),
        ("is_causal", json!(false)),
        ("n_head", json!(3)),
        ("n_head", json!(0)),
        ("n_layer", json!(u64::MAX)),
        ("attn_pdrop", json!(1.5)),
    ] {
        let tiny = Tiny::new(json!({}));
        edit_json(&tiny.path("config.json"), json!({name: value}));
        tiny.assert_refused(name);
    }
}

#[test]
fn each_dropout_rate_acts_only_in_training_and_yields_to_the_override() {
    for rate in ["embd_pdrop", "attn_pdrop", "resid_pdrop"] {
        let mut settings = json!({"embd_pdrop": 0, "attn_pdrop": 0, "resid_pdrop": 0});
        settings[rate] = json!(0.5);
        let tiny = Tiny::new(settings);
        let model = tiny.load();
        let plain = logits(&model);
        model.train();
        assert_ne!(logits(&model), plain, "{rate}");
        assert_eq!(model.inference(DType::F32, || logits(&model)), plain, "{rate}");
        assert!(model.is_training());

        let model =
            CausalLm::load(&model.config().clone().dropout(0.0), &tiny.files(), model.device())
                .unwrap();
        model.train();
        assert_eq!(logits(&model), plain, "{rate}");
    }
}
