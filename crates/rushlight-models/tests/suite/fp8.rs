//! Weights that are stored in eight bits, or held so.

use std::fs;

use rushlight::nn::Lora;
use rushlight::prelude::*;
use rushlight_models::testing::edit_json;
use rushlight_models::{CausalLm, Fp8Layers};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::{Value, json};

use crate::{Tiny, cpu, logits};

/// It is 8 x 16.
const WEIGHT: &str = "model.layers.0.mlp.down_proj.weight";
/// Codes of E4M3 with their values: the least, one that is subnormal, and the largest among them.
const CODES: [(u8, f32); 5] =
    [(0x01, 1.0 / 512.0), (0x87, -7.0 / 512.0), (0x38, 1.0), (0xc5, -3.25), (0x7e, 448.0)];

/// A model with that one weight in FP8, and scales that count from 1.
fn stored(quantization: Value, scales: &str, grid: &[usize]) -> Tiny {
    let tiny = Tiny::llama(json!({}));
    edit_json(&tiny.path("config.json"), json!({"quantization_config": quantization}));
    let path = tiny.path("model.safetensors");
    let codes = Vec::from_iter((0..128).map(|at| CODES[at % 5].0));
    let values =
        Vec::from_iter((1..=grid.iter().product()).flat_map(|it: usize| (it as f32).to_le_bytes()));
    let file = fs::read(&path).unwrap();
    let mut tensors = SafeTensors::deserialize(&file).unwrap().tensors();
    tensors.retain(|(name, _)| name != WEIGHT);
    tensors.extend([
        (WEIGHT.into(), TensorView::new(Dtype::F8_E4M3, vec![8, 16], &codes).unwrap()),
        (
            WEIGHT.replace("weight", scales),
            TensorView::new(Dtype::F32, grid.into(), &values).unwrap(),
        ),
        (
            WEIGHT.replace("weight", "activation_scale"),
            TensorView::new(Dtype::F32, vec![], &[0; 4]).unwrap(),
        ),
    ]);
    fs::write(path, safetensors::serialize(tensors, None).unwrap()).unwrap();
    tiny
}

fn weight(model: &CausalLm) -> Vec<f32> {
    let all = model.named_parameters().unwrap();
    all.iter().find(|(name, _)| name == WEIGHT).unwrap().1.tensor().to_vec().unwrap()
}

#[test]
fn each_value_gets_the_scale_of_its_block_its_row_or_the_whole() {
    let by_rows = json!({"quant_method": "compressed-tensors", "format": "float-quantized"});
    let groups = json!({"group_0": {"weights": {"type": "float", "num_bits": 8}}});
    let naive = json!({"quant_method": "compressed-tensors", "format": "naive-quantized", "config_groups": groups});
    for (quantization, name, grid, block) in [
        (
            json!({"quant_method": "fp8", "weight_block_size": [5, 7]}),
            "weight_scale_inv",
            &[2, 3][..],
            [5, 7],
        ),
        (
            json!({"quant_method": "fp8", "weight_block_size": null}),
            "weight_scale_inv",
            &[],
            [8, 16],
        ),
        (by_rows, "weight_scale", &[8, 1], [1, 16]),
        (naive, "weight_scale", &[1], [8, 16]),
    ] {
        let tiny = stored(quantization, name, grid);
        let scale =
            |at: usize| at / 16 / block[0] * 16usize.div_ceil(block[1]) + at % 16 / block[1] + 1;
        let model = tiny.load();
        let expected = Vec::from_iter((0..128).map(|at| CODES[at % 5].1 * scale(at) as f32));
        assert_eq!(weight(&model), expected);
        model.save(&tiny.tokenizer(), tiny.beside("saved")).unwrap();
        assert!(!fs::read_to_string(tiny.beside("saved/config.json")).unwrap().contains("quant"));

        let config = tiny.config().lora(Lora::new(2)).four_bits(true);
        let rounded = weight(&CausalLm::load(&config, &tiny.files(), &cpu()).unwrap());
        let largest = expected.iter().copied().fold(0.0, f32::max);
        assert!(crate::largest_difference(&rounded, &expected) < 0.2 * largest);
    }
}

#[test]
fn scales_that_are_missing_or_do_not_fit_and_other_formats_are_refused() {
    let fp8 = json!({"quant_method": "fp8", "weight_block_size": [128, 128]});
    stored(fp8.clone(), "weight_scale_inv", &[3, 3])
        .assert_refused("weight_scale_inv has the shape [3, 3]");
    stored(fp8, "other", &[]).assert_refused("F8_E4M3");
    let integers = json!({"quant_method": "compressed-tensors", "format": "int-quantized"});
    stored(integers, "weight_scale", &[]).assert_refused("quantization_config");
}

#[test]
fn an_adapter_on_layers_in_fp8_is_merged_into_the_stored_weights() -> rushlight::Result<()> {
    let tiny = Tiny::llama(json!({"hidden_size": 32, "intermediate_size": 48}));
    let [dense, held] = [Fp8Layers::None, Fp8Layers::All].map(|layers| {
        let config = tiny.config().weights_dtype(DType::BF16).lora(Lora::new(2)).fp8_layers(layers);
        let model = CausalLm::load(&config, &tiny.files(), &cpu()).unwrap();
        for (name, parameter) in model.named_parameters().unwrap() {
            if name.contains("lora_") {
                let values = Tensor::full(parameter.shape(), 0.125, DType::F32, model.device());
                parameter.load(&values).unwrap();
            }
        }
        let folder = tiny.beside(&format!("{layers:?}"));
        model.save(&tiny.tokenizer(), &folder).unwrap();
        (model, fs::read(folder.join("model.safetensors")).unwrap())
    });
    assert!(dense.1 == held.1);

    assert_ne!(logits(&dense.0), logits(&held.0));
    for ((_, own), (_, other)) in dense.0.named_parameters()?.iter().zip(held.0.named_parameters()?)
    {
        if other.is_fp8() {
            own.pack_fp8(&own.tensor())?;
        }
    }
    assert_eq!(logits(&dense.0), logits(&held.0));
    Ok(())
}
