//! Tests of the public API, on tiny models that they make themselves.

mod adapters;
mod chat;
mod chat_layouts;
mod chat_rows;
mod classifier;
mod experts;
mod export;
mod families;
mod folders;
mod four_bit;
mod fp8;
mod generation;
mod llama;
mod lora;
mod network;
mod packing;
mod peft;
mod plans;
mod saved_files;
mod token_rows;
mod tokenizer;
mod vision;
mod wrappers;

use std::path::{Path, PathBuf};

use rushlight::{Device, Result, Tensor};
use rushlight_models::testing::{save_tiny_bert, save_tiny_gpt2, save_tiny_llama};
use rushlight_models::{CausalLm, ModelConfig, ModelFiles, Tokenizer};
use serde_json::Value;
use tempfile::TempDir;

const IDS: [i64; 6] = [5, 200, 17, 5, 99, 42];

struct Tiny(TempDir);

fn open(folder: impl AsRef<Path>) -> Result<CausalLm> {
    let files = ModelFiles::folder(folder)?;
    CausalLm::load(&ModelConfig::load(&files)?, &files, &cpu())
}

impl Tiny {
    fn new(settings: Value) -> Self {
        Self::saved_by(save_tiny_gpt2, settings)
    }

    fn llama(settings: Value) -> Self {
        Self::saved_by(save_tiny_llama, settings)
    }

    fn bert(settings: Value) -> Self {
        Self::saved_by(save_tiny_bert, settings)
    }

    fn saved_by(save: fn(&Path, Value), settings: Value) -> Self {
        let tiny = Self(tempfile::tempdir().unwrap());
        save(&tiny.path(""), settings);
        tiny
    }

    fn path(&self, file: &str) -> PathBuf {
        self.0.path().join("model").join(file)
    }

    fn files(&self) -> ModelFiles {
        ModelFiles::folder(self.path("")).unwrap()
    }

    fn config(&self) -> ModelConfig {
        ModelConfig::load(&self.files()).unwrap()
    }

    /// A new path beside the model.
    fn beside(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn tokenizer(&self) -> Tokenizer {
        Tokenizer::load(&self.files()).unwrap()
    }

    fn load_on(&self, device: &Device) -> Result<CausalLm> {
        CausalLm::load(&ModelConfig::load(&self.files())?, &self.files(), device)
    }

    fn load(&self) -> CausalLm {
        self.load_on(&Device::cpu().unwrap()).unwrap()
    }

    #[track_caller]
    fn assert_refused(&self, expected: &str) {
        assert_fails(self.load_on(&cpu()), expected);
    }
}

fn row(ids: &[i64], model: &CausalLm) -> Tensor {
    Tensor::from_vec(ids.to_vec(), [1, ids.len()], model.device())
}

fn logits(model: &CausalLm) -> Vec<f32> {
    model.forward(&row(&IDS, model)).to_vec().unwrap()
}

fn largest_difference(left: &[f32], right: &[f32]) -> f32 {
    assert_eq!(left.len(), right.len());
    left.iter().zip(right).map(|(a, b)| (a - b).abs()).max_by(f32::total_cmp).unwrap()
}

#[track_caller]
fn assert_fails<T>(result: Result<T>, expected: &str) {
    let error = result.err().expect("an error").to_string();
    assert!(error.contains(expected), "{error}");
}

fn cpu() -> Device {
    Device::cpu().unwrap()
}
