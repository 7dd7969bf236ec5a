//! GPT-2.

mod config;
mod network;

pub(crate) use config::Gpt2Config;
