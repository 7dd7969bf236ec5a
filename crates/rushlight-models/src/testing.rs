//! Tiny models for tests, behind the `testing` feature. Not a stable interface.

use std::fs;
use std::path::Path;

use rushlight::nn::StateDict;
use rushlight::{DType, Device, Tensor};
use serde_json::{Map, Value, json};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;

use crate::{ImageClassifier, ImagePreprocessor, Model, ModelConfig, ModelFiles, Tokenizer};

/// Some merges join white space, so that a text cut in the wrong place gives other ids.
const MERGES: [(&str, &str); 5] = [("Ġ", "t"), ("h", "e"), ("Ġt", "he"), ("Ċ", "Ċ"), ("Ġ", "Ġ")];

/// Saves a random GPT-2 of two layers, width 8 and context 32 as the new folder `folder`, with a
/// byte-level tokenizer. The entries of `settings` override its config.
///
/// # Panics
///
/// If the settings are refused or the folder cannot be written.
pub fn save_tiny_gpt2(folder: &Path, settings: Value) {
    let source = tempfile::tempdir().unwrap();
    let size = write_byte_pairs(source.path());
    let config = json!({
        "model_type": "gpt2", "vocab_size": size, "n_positions": 32, "n_embd": 8, "n_layer": 2,
        "n_head": 2, "initializer_range": 0.3, "bos_token_id": size - 1, "eos_token_id": size - 1,
    });
    save_random(source.path(), config, settings, folder);
}

/// As [`save_tiny_gpt2`], for a Llama of context 256. Its relatives differ by `model_type`.
pub fn save_tiny_llama(folder: &Path, settings: Value) {
    let source = tempfile::tempdir().unwrap();
    let size = write_byte_pairs(source.path());
    let tokenizer = Tokenizer::load(&ModelFiles::folder(source.path()).unwrap()).unwrap();
    tokenizer.inner.save(source.path().join("tokenizer.json"), false).unwrap();
    let ends = json!({"bos_token": "<|endoftext|>", "eos_token": "<|endoftext|>"});
    fs::write(source.path().join("tokenizer_config.json"), ends.to_string()).unwrap();
    let config = json!({
        "model_type": "llama", "vocab_size": size, "max_position_embeddings": 256,
        "hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2,
        "num_key_value_heads": 1, "head_dim": 4, "initializer_range": 0.3,
        "bos_token_id": size - 1, "eos_token_id": size - 1,
    });
    save_random(source.path(), config, settings, folder);
}

/// How many [`tiny_families`] there are.
pub const FAMILIES: usize = 13;

/// Settings for [`save_tiny_llama`] that give each later family with all its features on.
pub fn tiny_families() -> [Value; FAMILIES] {
    let kinds = ["sliding_attention", "full_attention"];
    [
        json!({
            "model_type": "gemma3_text", "sliding_window": 3, "sliding_window_pattern": 2,
            "query_pre_attn_scalar": 3, "rope_theta": 100, "rope_local_base_freq": 10,
        }),
        json!({
            "model_type": "gemma4_text", "num_hidden_layers": 4, "layer_types": kinds.repeat(2),
            "sliding_window": 3, "global_head_dim": 16, "num_kv_shared_layers": 2,
            "use_double_wide_mlp": true, "vocab_size_per_layer_input": 262,
            "hidden_size_per_layer_input": 4, "final_logit_softcapping": 2.0,
        }),
        json!({"model_type": "gemma4_unified_text", "sliding_window": 3, "global_head_dim": 8, "attention_k_eq_v": true}),
        json!({
            "model_type": "phi3", "head_dim": 4, "partial_rotary_factor": 0.5, "pad_token_id": null,
            "original_max_position_embeddings": 12,
            "rope_scaling": {"type": "longrope", "short_factor": [1.5], "long_factor": [4]},
        }),
        json!({
            "model_type": "ministral3",
            "rope_parameters": {
                "rope_type": "yarn", "rope_theta": 100, "factor": 128, "llama_4_scaling_beta": 0.5,
                "original_max_position_embeddings": 2,
            },
        }),
        json!({"model_type": "smollm3", "no_rope_layer_interval": 2, "pad_token_id": null}),
        json!({
            "model_type": "granite", "embedding_multiplier": 3.0, "residual_multiplier": 0.4,
            "attention_multiplier": 0.2, "logits_scaling": 2.5,
        }),
        json!({"model_type": "lfm2", "full_attn_idxs": [1], "conv_bias": true, "block_multiple_of": 8}),
        json!({
            "model_type": "qwen3_moe", "num_experts": 5, "num_experts_per_tok": 2,
            "moe_intermediate_size": 6, "norm_topk_prob": true,
        }),
        json!({"model_type": "granitemoe", "num_local_experts": 4, "residual_multiplier": 0.4}),
        json!({"model_type": "gpt_oss", "num_local_experts": 6, "sliding_window": 3}),
        json!({
            "model_type": "qwen3_5_moe_text", "full_attention_interval": 2, "partial_rotary_factor": 0.5,
            "linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 4,
            "linear_value_head_dim": 4, "num_experts": 5, "num_experts_per_tok": 2,
            "moe_intermediate_size": 6, "shared_expert_intermediate_size": 10,
        }),
        json!({
            "model_type": "gemma4_text", "sliding_window": 3, "global_head_dim": 8,
            "hidden_size_per_layer_input": 0, "enable_moe_block": true, "num_experts": 5,
            "top_k_experts": 2, "moe_intermediate_size": 6,
        }),
    ]
}

/// Makes the language model in `folder` the text model of a multimodal one of `model_type`, whose
/// tower is the one tensor `vision_tower.weight`.
///
/// # Panics
///
/// If the folder cannot be read or written.
pub fn wrap(folder: &Path, model_type: &str) {
    let (config, weights) = (folder.join("config.json"), folder.join("model.safetensors"));
    let text: Value = serde_json::from_slice(&fs::read(&config).unwrap()).unwrap();
    fs::write(config, json!({"model_type": model_type, "text_config": text}).to_string()).unwrap();
    fs::write(folder.join("processor_config.json"), r#"{"image_seq_length": 4}"#).unwrap();
    let (own, mut nested) = (StateDict::read(&weights).unwrap(), StateDict::new());
    let device = Device::cpu().unwrap();
    for name in own.names() {
        nested.insert(&format!("language_model.{name}"), &own.get(name, &device).unwrap()).unwrap();
    }
    nested.insert("vision_tower.weight", &Tensor::randn([3, 5], &device).to(DType::BF16)).unwrap();
    nested.save(weights).unwrap();
}

/// As [`save_tiny_gpt2`], for a BERT of context 64 with the labels `no` and `yes`, whose tokens are
/// letters and digits.
pub fn save_tiny_bert(folder: &Path, settings: Value) {
    let source = tempfile::tempdir().unwrap();
    let letters = ('a'..='z').chain('0'..='9').flat_map(|c| [c.to_string(), format!("##{c}")]);
    let special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"].map(String::from);
    let tokens: Vec<_> = special.into_iter().chain(letters).collect();
    fs::write(source.path().join("vocab.txt"), tokens.join("\n")).unwrap();
    let frame = json!({"cls_token": "[CLS]", "sep_token": "[SEP]"});
    fs::write(source.path().join("tokenizer_config.json"), frame.to_string()).unwrap();
    let config = json!({
        "model_type": "bert", "vocab_size": tokens.len(), "max_position_embeddings": 64,
        "hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2,
        "initializer_range": 0.3, "id2label": {"0": "no", "1": "yes"},
    });
    save_random(source.path(), config, settings, folder);
}

/// Saves a random ResNet of two blocks, with the labels `no` and `yes`, for images of 32 x 32.
pub fn save_tiny_resnet(folder: &Path) {
    let config = json!({
        "model_type": "resnet", "embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1],
    });
    save_image_classifier(config, folder);
}

/// As [`save_tiny_resnet`], for a ViT of two layers.
pub fn save_tiny_vit(folder: &Path) {
    let config = json!({
        "model_type": "vit", "image_size": 32, "patch_size": 8, "hidden_size": 8,
        "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2,
        "initializer_range": 0.1,
    });
    save_image_classifier(config, folder);
}

fn save_image_classifier(config: Value, folder: &Path) {
    let source = tempfile::tempdir().unwrap();
    fs::write(source.path().join("config.json"), config.to_string()).unwrap();
    fs::write(source.path().join("preprocessor_config.json"), r#"{"size": 32}"#).unwrap();
    let files = ModelFiles::folder(source.path()).unwrap();
    let config = ModelConfig::load(&files).unwrap().labels(["no", "yes"]);
    let model = ImageClassifier::new(&config, &Device::cpu().unwrap()).unwrap();
    model.save(&ImagePreprocessor::load(&files, &config).unwrap(), folder).unwrap();
}

/// Writes an image whose red, green and blue at each column and row `colour` gives.
pub fn save_png(path: &Path, width: u32, height: u32, colour: impl Fn(u32, u32) -> [u8; 3]) {
    let image = image::RgbImage::from_fn(width, height, |x, y| colour(x, y).into());
    let file = fs::File::create(path).unwrap();
    image.write_with_encoder(image::codecs::png::PngEncoder::new(file)).unwrap();
}

/// Returns the number of tokens, of which the last ends a text.
fn write_byte_pairs(folder: &Path) -> usize {
    let mut bytes: Vec<_> = ByteLevel::alphabet().into_iter().map(String::from).collect();
    bytes.sort();
    let merged = MERGES.map(|(left, right)| format!("{left}{right}"));
    let tokens = bytes.into_iter().chain(merged).chain(["<|endoftext|>".to_owned()]);
    let vocabulary: Map<_, _> = tokens.zip((0..).map(|id| json!(id))).collect();
    let merges = MERGES.map(|(left, right)| format!("{left} {right}\n")).concat();
    fs::write(folder.join("merges.txt"), merges).unwrap();
    fs::write(folder.join("vocab.json"), json!(vocabulary).to_string()).unwrap();
    vocabulary.len()
}

fn save_random(source: &Path, config: Value, settings: Value, folder: &Path) {
    fs::write(source.join("config.json"), config.to_string()).unwrap();
    edit_json(&source.join("config.json"), settings);
    let files = ModelFiles::folder(source).unwrap();
    let config = ModelConfig::load(&files).unwrap();
    let model = Model::new(&config, &Device::cpu().unwrap()).unwrap();
    model.save(&Tokenizer::load(&files).unwrap(), folder).unwrap();
}

/// Sets the entries of `changes` in a file that holds a JSON object.
///
/// # Panics
///
/// If either is not an object.
pub fn edit_json(file: &Path, changes: Value) {
    let mut object: Map<String, Value> = serde_json::from_slice(&fs::read(file).unwrap()).unwrap();
    object.extend(changes.as_object().unwrap().clone());
    fs::write(file, Value::from(object).to_string()).unwrap();
}
