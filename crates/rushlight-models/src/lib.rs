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

mod causal_lm;
mod config;
mod decoder;
mod errors;
mod files;
mod generate;
mod gpt2;
mod hub;
mod kv_cache;
#[cfg(feature = "testing")]
pub mod testing;
mod tokenizer;
mod weights;

pub use causal_lm::CausalLm;
pub use config::ModelConfig;
pub use files::ModelFiles;
pub use generate::{GenerateSettings, Generated, Stop};
pub use hub::Download;
pub use kv_cache::KvCache;
pub use tokenizer::Tokenizer;
