//! The config files that a saved model gets.

use rushlight::DType;
use serde_json::{Map, Value, json};

use super::generation::GenerationDefaults;
use super::{DTYPE_NAMES, GENERATION_CONFIG, ModelConfig};
use crate::ModelKind;
use crate::families::TEXT_CONFIG;
use crate::file_names::CONFIG;
use crate::small_file::{SavedFiles, pretty};

impl ModelConfig {
    /// The config files of a saved model, which also stops at `stop_token`. A decoder that classifies
    /// gets `padding` if it has none, since `transformers` would otherwise take only one row at a time.
    pub(crate) fn saved_files(&self, stop_token: Option<u32>, padding: Option<u32>) -> SavedFiles {
        let mut config = self.json.clone();
        // No code is saved with the model.
        config.retain(|key, _| !["quantization_config", "auto_map"].contains(&key.as_str()));
        config.insert("architectures".into(), json!([self.class(self.kind())]));
        let map = self.architecture.weight_map();
        let is_too_narrow = map.outgrows_f16 && self.weights_dtype == DType::F16;
        let declared = if is_too_narrow { DType::F32 } else { self.weights_dtype };
        let named = DTYPE_NAMES.iter().find(|(dtype, _)| *dtype == declared);
        let dtype = json!(named.map(|(_, name)| name));
        if let Some(older_name) = config.get_mut("torch_dtype") {
            *older_name = dtype.clone();
        }
        if map.nesting.is_some() {
            config.insert("tie_word_embeddings".into(), map.is_tied.into());
            if let Some(text) = config[TEXT_CONFIG].as_object_mut() {
                text.shift_remove("quantization_config");
            }
            for key in ["dtype", "torch_dtype"] {
                if let Some(own) = config[TEXT_CONFIG].get_mut(key) {
                    *own = dtype.clone();
                }
            }
        }
        config.insert("dtype".into(), dtype);
        if self.kind().has_labels() {
            self.labels.write(&mut config);
        }
        if self.is_decoder() && self.kind().has_labels() && self.padding().is_none() {
            config.insert("pad_token_id".into(), json!(padding));
        }
        if let Some(ids) = self.stop_tokens(stop_token, &config) {
            config.insert("eos_token_id".into(), ids);
        }
        let config = (CONFIG.to_owned(), pretty(&config.into()));
        [config].into_iter().chain(self.generation_file(stop_token)).collect()
    }

    pub(crate) fn generation_file(&self, stop_token: Option<u32>) -> Option<(String, Vec<u8>)> {
        let of_config = |key: &str| (key.to_owned(), json!(self.setting(key)));
        let tokens = || ["bos_token_id", "eos_token_id"].map(of_config).into_iter().collect();
        let mut settings = self.generation_json.clone().unwrap_or_else(tokens);
        if let Some(ids) = self.stop_tokens(stop_token, &settings) {
            settings.insert("eos_token_id".into(), ids);
            // With this mark, `transformers` would prefer the ids in config.json.
            settings.remove("_from_model_config");
        }
        let file = (GENERATION_CONFIG.to_owned(), pretty(&settings.into()));
        (self.kind() == ModelKind::CausalLm).then_some(file)
    }

    /// The `eos_token_id` that a file needs, if its `settings` do not stop at the `learned` token.
    fn stop_tokens(&self, learned: Option<u32>, settings: &Map<String, Value>) -> Option<Value> {
        let mut stated = GenerationDefaults::default();
        stated.update(settings);
        let learned = learned.filter(|token| !stated.stop.contains(token))?;
        let others = self.generation.stop.iter().copied().filter(|&token| token != learned);
        Some([learned].into_iter().chain(others).collect())
    }
}
