//! Tests of the public API, on a tiny model that they make themselves.

mod folders;
mod generation;
mod network;
mod tokenizer;

use std::path::PathBuf;

use rushlight::{Device, Result, Tensor};
use rushlight_models::testing::save_tiny_gpt2;
use rushlight_models::{CausalLm, ModelConfig, ModelFiles, Tokenizer};
use serde_json::Value;
use tempfile::TempDir;

const IDS: [i64; 6] = [5, 200, 17, 5, 99, 42];

struct Tiny(TempDir);

impl Tiny {
    fn new(settings: Value) -> Self {
        let tiny = Self(tempfile::tempdir().unwrap());
        save_tiny_gpt2(&tiny.path(""), settings);
        tiny
    }

    fn path(&self, file: &str) -> PathBuf {
        self.0.path().join("model").join(file)
    }

    fn files(&self) -> ModelFiles {
        ModelFiles::folder(self.path("")).unwrap()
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
        let error = self.load_on(&Device::cpu().unwrap()).err().expect("an error").to_string();
        assert!(error.contains(expected), "{error}");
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
