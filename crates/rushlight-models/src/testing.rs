//! A tiny model for tests, behind the `testing` feature. Not a stable interface.

use std::fs;
use std::path::Path;

use rushlight::Device;
use serde_json::{Map, Value, json};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;

use crate::{CausalLm, ModelConfig, ModelFiles, Tokenizer};

/// Some merges join white space, so that a text cut in the wrong place gives other ids.
const MERGES: [(&str, &str); 5] = [("Ġ", "t"), ("h", "e"), ("Ġt", "he"), ("Ċ", "Ċ"), ("Ġ", "Ġ")];

/// Saves a random GPT-2 of two layers, width 8 and context 32 as the new folder `folder`, with a
/// byte-level tokenizer. The entries of `settings` override its config.
///
/// # Panics
///
/// If the settings are refused or the folder cannot be written.
pub fn save_tiny_gpt2(folder: &Path, settings: Value) {
    let mut bytes: Vec<_> = ByteLevel::alphabet().into_iter().map(String::from).collect();
    bytes.sort();
    let merged = MERGES.map(|(left, right)| format!("{left}{right}"));
    let tokens = bytes.into_iter().chain(merged).chain(["<|endoftext|>".to_owned()]);
    let vocabulary: Map<_, _> = tokens.zip((0..).map(|id| json!(id))).collect();
    let eos = vocabulary.len() - 1;

    let source = tempfile::tempdir().unwrap();
    let write = |name: &str, text: String| fs::write(source.path().join(name), text).unwrap();
    let config = json!({
        "model_type": "gpt2", "vocab_size": vocabulary.len(), "n_positions": 32, "n_embd": 8,
        "n_layer": 2, "n_head": 2, "initializer_range": 0.3, "bos_token_id": eos, "eos_token_id": eos,
    });
    write("config.json", config.to_string());
    edit_json(&source.path().join("config.json"), settings);
    write("vocab.json", Value::from(vocabulary).to_string());
    write("merges.txt", MERGES.map(|(left, right)| format!("{left} {right}\n")).concat());

    let files = ModelFiles::folder(source.path()).unwrap();
    let model = CausalLm::new(&ModelConfig::load(&files).unwrap(), &Device::cpu().unwrap());
    model.unwrap().save(&Tokenizer::load(&files).unwrap(), folder).unwrap();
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
