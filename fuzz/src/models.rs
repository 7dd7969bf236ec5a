//! Tiny models, each saved when it is first needed.

use std::fs;
use std::path::{Path, PathBuf};

use rushlight::nn::Lora;
use rushlight::{DType, Device, Result, Tensor};
use rushlight_models::testing::{self, edit_json, tiny_families};
use rushlight_models::{CausalLm, Embedder, ImageClassifier, TextClassifier, TokenClassifier};
use rushlight_models::{ExportSettings, GenerateSettings, ImagePreprocessor, TextBatch, Tokenizer};
use rushlight_models::{Model, ModelConfig, ModelFiles, ModelKind};
use serde_json::json;

use crate::path;

/// The folder of a model such as `bert`, `family-3`, `gemma3-around-0` or `adapter-of-llama`.
pub fn model(name: &str) -> PathBuf {
    let folder = path(name);
    if !folder.exists() {
        save(name, &folder).unwrap();
    }
    folder
}

fn save(name: &str, folder: &Path) -> Result<()> {
    let family = |number: &str| tiny_families()[number.parse::<usize>().unwrap()].clone();
    let config_file = folder.join("config.json");
    match Vec::from_iter(name.split('-'))[..] {
        ["gpt2"] => testing::save_tiny_gpt2(folder, json!({})),
        ["llama" | "mistral" | "qwen2" | "qwen3"] => {
            testing::save_tiny_llama(folder, json!({"model_type": name}))
        }
        ["bert"] => testing::save_tiny_bert(folder, json!({})),
        ["resnet"] => testing::save_tiny_resnet(folder),
        ["vit"] => testing::save_tiny_vit(folder),
        ["family", number] => testing::save_tiny_llama(folder, family(number)),
        [wrapper, "around", number] => {
            testing::save_tiny_llama(folder, family(number));
            testing::wrap(folder, wrapper);
        }
        ["mxfp4"] => {
            let mut settings = family("10");
            (settings["hidden_size"], settings["intermediate_size"]) = (32.into(), 32.into());
            settings["num_local_experts"] = 4.into();
            testing::save_tiny_llama(folder, settings);
        }
        ["embedder"] => {
            let files = ModelFiles::folder(model("bert"))?;
            let embedder = Embedder::load(&ModelConfig::load(&files)?, &files, &Device::cpu()?)?;
            embedder.save(&Tokenizer::load(&files)?, folder)?;
        }
        ["adapter", "of", ..] => {
            let files = ModelFiles::folder(model(&name["adapter-of-".len()..]))?;
            let config = ModelConfig::load(&files)?.lora(Lora::new(2));
            let adapted = Model::load(&config, &files, &Device::cpu()?)?;
            adapted.save_adapter(&Tokenizer::load(&files)?, folder)?;
        }
        _ => {
            testing::save_tiny_bert(folder, json!({}));
            edit_json(&config_file, json!({"model_type": name, "pad_token_id": 0}));
            if name == "distilbert" {
                let sizes = json!({"dim": 8, "hidden_dim": 16, "n_layers": 2, "n_heads": 2});
                edit_json(&config_file, sizes);
            }
        }
    }
    Ok(())
}

/// Builds the model in `folder`, and has it read a short input.
pub fn run_model(folder: &Path, generates: bool) -> Result<()> {
    let (files, device) = (ModelFiles::folder(folder)?, Device::cpu()?);
    let config = ModelConfig::load(&files)?;
    if is_large(&config) {
        return Ok(());
    }
    // Stored weights fit few changes of a config, and `--from-scratch` needs none.
    let model = Model::load(&config, &files, &device).or_else(|error| {
        crate::allow::<()>(Err(error));
        Model::new(&config, &device)
    })?;
    let ids = vec![0; config.context_length().min(4)];
    let texts = || TextBatch::new(&[&ids], &device);
    let output = match config.kind() {
        ModelKind::CausalLm if generates => {
            let mut settings = GenerateSettings::default();
            settings.max_tokens = 2;
            return CausalLm::try_from(model)?.generate(&ids, &settings).map(drop);
        }
        ModelKind::CausalLm => {
            CausalLm::try_from(model)?.forward(&Tensor::zeros([1, ids.len()], DType::I64, &device))
        }
        ModelKind::TextClassifier => TextClassifier::try_from(model)?.forward(&texts()),
        ModelKind::TokenClassifier => TokenClassifier::try_from(model)?.forward(&texts()),
        ModelKind::Embedder => Embedder::try_from(model)?.forward(&texts()),
        _ => {
            let [height, width] = ImagePreprocessor::load(&files, &config)?.size();
            if height * width > 1 << 14 {
                return Ok(());
            }
            let images = Tensor::zeros([2, 3, height, width], DType::F32, &device);
            ImageClassifier::try_from(model)?.forward(&images)
        }
    };
    output.to_bytes().map(drop)
}

pub fn export_gguf(folder: &Path) -> Result<()> {
    let (files, out) = (ModelFiles::folder(folder)?, path("exported"));
    if is_large(&ModelConfig::load(&files)?) {
        return Ok(());
    }
    fs::remove_dir_all(&out).ok();
    fs::create_dir(&out).unwrap();
    let settings = ExportSettings::default();
    rushlight_models::export(&files, out.join("a.gguf"), settings, |_, _| Ok(())).map(drop)
}

/// Large models are allowed, but would slow the search.
fn is_large(config: &ModelConfig) -> bool {
    config.parameter_estimate() > 1e5 || config.blocks() > 40
}
