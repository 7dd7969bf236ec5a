//! Pretrained models for Rushlight: Hugging Face folders, the hub, tokenizers and generation.
//!
//! ```no_run
//! use rushlight::Device;
//! use rushlight_models::{CausalLm, GenerateSettings, ModelConfig, ModelFiles, Tokenizer};
//!
//! let files = ModelFiles::open("distilbert/distilgpt2", |_download| {})?;
//! let config = ModelConfig::load(&files)?;
//! let tokenizer = Tokenizer::load(&files)?;
//! let model = CausalLm::load(&config, &files, &Device::best()?)?;
//!
//! let prompt = tokenizer.encode("The night was")?;
//! let generated = model.generate(&prompt, &GenerateSettings::default())?;
//! println!("{}", tokenizer.decode(&generated.tokens)?);
//! model.save(&tokenizer, "copy")?;
//! # Ok::<(), rushlight::Error>(())
//! ```

mod adapter;
mod adapting;
mod architecture;
mod attention;
mod bert;
mod causal_lm;
mod chat;
mod config;
mod errors;
mod files;
mod generate;
mod gpt2;
mod hub;
mod kv_cache;
mod layers;
mod llama;
mod model;
mod paths;
#[doc(hidden)]
pub mod random;
mod sampling;
mod saving;
#[cfg(feature = "testing")]
#[doc(hidden)]
pub mod testing;
mod text_batch;
mod text_classifier;
mod token_table;
mod tokenizer;
mod untrained;
mod vision;
mod weights;

pub use causal_lm::CausalLm;
pub use chat::{Chat, ChatRows, ChatTokens, Message, Unused};
pub use config::{ModelConfig, ModelKind};
pub use files::ModelFiles;
pub use generate::{GenerateSettings, Generated, Stop};
pub use hub::Download;
pub use kv_cache::KvCache;
pub use model::Model;
pub use text_batch::TextBatch;
pub use text_classifier::TextClassifier;
pub use tokenizer::{TextStream, Tokenizer};
pub use vision::{ImageClassifier, ImagePreprocessor};
