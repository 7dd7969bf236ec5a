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

mod adapting;
mod architecture;
mod backbone;
mod card;
mod causal_lm;
mod chat;
mod checks;
mod config;
mod embedder;
mod errors;
mod export;
mod families;
mod file_names;
mod files;
mod formats;
mod generate;
pub mod heads;
mod hub;
mod kind;
pub mod layers;
mod model;
mod panics;
#[doc(hidden)]
pub mod random;
mod run_files;
mod saving;
mod savings;
mod small_file;
#[cfg(feature = "testing")]
#[doc(hidden)]
pub mod testing;
mod text_classifier;
mod token_classifier;
mod tokenizer;
mod tokens;
mod untrained;
mod vision;

pub use architecture::{Architecture, ImageNetwork, Network, Sizes};
pub use backbone::{Backbone, Keys, Pass};
#[doc(hidden)]
pub use card::ModelCard;
pub use causal_lm::CausalLm;
pub use chat::{Chat, ChatRows, ChatTokens, Message, Unused};
pub use config::{Fp8Layers, ModelConfig, Problem};
pub use embedder::Embedder;
#[doc(hidden)]
pub use export::GgufLayout;
pub use export::{ExportSettings, Quant, export};
pub use files::ModelFiles;
pub use formats::{ExpertFiles, Nesting, WeightMap};
pub use generate::{GenerateSettings, Generated, KvCache, Stop};
pub use hub::Download;
#[doc(hidden)]
pub use hub::HubDataSet;
pub use kind::ModelKind;
pub use model::Model;
#[doc(hidden)]
pub use panics::catch_panic;
#[doc(hidden)]
pub use run_files::RUN_MODEL_FILES;
pub use saving::InputFiles;
pub use savings::Savings;
pub use text_classifier::{TextBatch, TextClassifier};
pub use token_classifier::TokenClassifier;
pub use tokenizer::{EncodedPair, TextStream, Tokenizer};
pub use tokens::{Room, Row, Tokens};
pub use vision::{ImageClassifier, ImagePreprocessor};
