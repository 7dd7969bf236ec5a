//! `rushlight generate`.

use clap::Args;
use rushlight::Result;
use rushlight_models::{CausalLm, GenerateSettings, ModelConfig, Stop, Tokenizer};
use serde_json::json;

use crate::flags::{DeviceFlags, ModelFlag, non_negative};
use crate::output;

#[derive(Args)]
#[command(allow_negative_numbers = true)]
pub struct Flags {
    #[command(flatten)]
    model: ModelFlag,
    /// The text to continue
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: String,
    /// The most new tokens
    #[arg(long, value_name = "N", default_value_t = GenerateSettings::default().max_tokens)]
    max_tokens: usize,
    /// Higher is more varied; 0 always takes the likeliest token
    #[arg(long, value_name = "X", value_parser = non_negative, default_value_t = GenerateSettings::default().temperature)]
    temperature: f64,
    /// The same seed gives the same text
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Print a JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    device: DeviceFlags,
}

pub fn run(flags: &Flags) -> Result<()> {
    let (device, dtype) = flags.device.open()?;
    let files = flags.model.open()?;
    let config = ModelConfig::load(&files)?;
    let tokenizer = Tokenizer::load(&files)?;
    let prompt = tokenizer.encode(&flags.prompt)?;

    let mut settings = GenerateSettings::default();
    settings.max_tokens = flags.max_tokens;
    settings.temperature = flags.temperature;
    settings.seed = flags.seed;
    settings.dtype = Some(dtype);
    let generated = CausalLm::load(&config, &files, &device)?.generate(&prompt, &settings)?;
    if generated.stop == Stop::ContextFull {
        let (count, context) = (generated.tokens.len(), config.context_length());
        log::warn!("stopped after {count} tokens, since the model's context of {context} is full");
    }

    let text = tokenizer.decode(&generated.tokens)?;
    if flags.json {
        output::result(json!({"text": text, "prompt_tokens": prompt, "tokens": generated.tokens}))
    } else {
        output::result(format_args!("{}{text}", flags.prompt))
    }
}
