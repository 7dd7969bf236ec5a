//! Weights of bitsandbytes, in FP8 or in MXFP4, with any settings, shapes and types, run or are refused.

#![no_main]

use std::fs;

use rushlight_fuzz::{Input, allow, alter, export_gguf, join_header, model, pick, read_json};
use rushlight_fuzz::{run_model, split_header, with_json};
use serde_json::{Value, json};

/// It is 8 x 16.
const MATRIX: &str = "model.layers.0.mlp.down_proj.weight";
const STACK: &str = "model.layers.0.mlp.experts.down_proj";
const TYPES: [(&str, usize); 9] = [
    ("U8", 1),
    ("I8", 1),
    ("F8_E4M3", 1),
    ("F8_E5M2", 1),
    ("F8_E8M0", 1),
    ("F16", 2),
    ("BF16", 2),
    ("F32", 4),
    ("I64", 8),
];

/// Each has a model, one of its weights, and the tensors in its place by what follows its name.
fn formats() -> [(&'static str, &'static str, Value); 4] {
    let state = json!({
        "quant_type": "nf4", "blocksize": 64, "dtype": "float32", "shape": [8, 16],
        "nested_blocksize": 256, "nested_offset": 0.5,
    });
    let group = json!({"weights": {"type": "float", "num_bits": 8, "block_structure": [4, 8]}});
    [
        (
            "llama",
            MATRIX,
            json!({
                "config": {"quant_method": "bitsandbytes", "load_in_4bit": true}, "state": state,
                "tensors": {
                    "": ["U8", [64, 1]], ".absmax": ["U8", [2]], ".quant_map": ["F32", [16]],
                    ".nested_absmax": ["F32", [1]], ".nested_quant_map": ["F32", [256]],
                },
            }),
        ),
        (
            "llama",
            MATRIX,
            json!({
                "config": {"quant_method": "fp8", "weight_block_size": [5, 7]},
                "tensors": {"": ["F8_E4M3", [8, 16]], "_scale_inv": ["F32", [2, 3]]},
            }),
        ),
        (
            "llama",
            MATRIX,
            json!({
                "config": {"quant_method": "compressed-tensors", "format": "naive-quantized", "config_groups": {"a": group}},
                "tensors": {"": ["F8_E4M3", [8, 16]], "_scale": ["BF16", [2, 2]]},
            }),
        ),
        (
            "mxfp4",
            STACK,
            json!({
                "config": {"quant_method": "mxfp4"},
                "tensors": {"_blocks": ["U8", [4, 32, 1, 16]], "_scales": ["U8", [4, 32, 1]]},
            }),
        ),
    ]
}

/// Sizes and offsets agree, so that the reader gets past the header.
fn weights(original: &[u8], weight: &str, format: &Value) -> Option<Vec<u8>> {
    let (dense, mut header, mut values) = (split_header(original).0, json!({}), Vec::new());
    let mut add = |name: String, dtype: &Value, shape: &Value, bytes: Option<&[u8]>| {
        let (_, size) = TYPES.iter().find(|(name, _)| dtype == name)?;
        let mut sizes = shape.as_array()?.iter().map(Value::as_u64);
        let count = sizes.try_fold(*size, |all, it| Some(all.saturating_mul(it? as usize)))?;
        let start = values.len();
        values.extend(bytes.unwrap_or(&vec![0x38; (count < 1 << 20).then_some(count)?]));
        header[name] =
            json!({"dtype": dtype, "shape": shape, "data_offsets": [start, values.len()]});
        Some(())
    };
    for (name, it) in
        dense.as_object()?.iter().filter(|it| !["__metadata__", weight].contains(&&**it.0))
    {
        add(name.clone(), &it["dtype"], &it["shape"], None)?;
    }
    for (end, it) in format["tensors"].as_object()? {
        add(format!("{weight}{end}"), &it[0], &it[1], None)?;
    }
    if let Some(state) = format.get("state").map(Value::to_string) {
        let name = format!("{weight}.quant_state.bitsandbytes__nf4");
        add(name, &json!("U8"), &json!([state.len()]), Some(state.as_bytes()))?;
    }
    Some(join_header(&header, &values))
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let [action, bytes @ ..] = bytes else { return };
    let input = &mut Input::new(bytes);
    let (name, weight, mut format) = pick(&formats(), input).clone();
    let spare = json!({"types": TYPES.map(|it| it.0), "_scale": ["F32", []], "": ["F32", [0, 16]]});
    alter(&mut format, &spare, input);
    let (folder, config_file) = (model(name), format!("{name}/config.json"));
    let (file, mut config) = (folder.join("model.safetensors"), read_json(&config_file));
    let original = fs::read(&file).unwrap();
    let Some(weights) = weights(&original, weight, &format) else { return };
    config["quantization_config"] = format["config"].clone();
    fs::write(&file, weights).unwrap();
    with_json(&config_file, &config, || {
        allow(if action % 2 == 0 { run_model(&folder, false) } else { export_gguf(&folder) });
    });
    fs::write(file, original).unwrap();
});
