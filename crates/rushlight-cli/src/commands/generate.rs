//! `rushlight generate`.

use std::mem;
use std::ops::ControlFlow;

use clap::Args;
use rushlight::{DType, Error, ErrorKind, Result};
use rushlight_models::{
    CausalLm, Chat, GenerateSettings, Generated, Message, ModelConfig, ModelKind, Stop, Tokenizer,
};
use rushlight_train::parse::non_negative;
use serde_json::json;

use crate::flags::{DeviceFlags, ModelFlag, probability};
use crate::output;

#[derive(Args)]
#[command(allow_negative_numbers = true)]
pub struct Flags {
    #[command(flatten)]
    model: ModelFlag,
    /// The text to continue, or with --chat the user's message
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: String,
    /// Answer the prompt through the model's chat template
    #[arg(long)]
    chat: bool,
    /// A system message before the user's
    #[arg(long, value_name = "TEXT", requires = "chat", allow_hyphen_values = true)]
    system: Option<String>,
    /// The most new tokens
    #[arg(long, value_name = "N", default_value_t = GenerateSettings::default().max_tokens)]
    max_tokens: usize,
    /// Higher is more varied; 0 always takes the likeliest token
    #[arg(long, value_name = "X", value_parser = non_negative, default_value_t = GenerateSettings::default().temperature)]
    temperature: f64,
    /// Draw from this many of the likeliest tokens; 0 is all [default: the model's]
    #[arg(long, value_name = "N")]
    top_k: Option<usize>,
    /// Draw from the likeliest tokens that together have this probability [default: the model's]
    #[arg(long, value_name = "P", value_parser = probability)]
    top_p: Option<f64>,
    /// Above 1, makes tokens that have stood before less likely [default: the model's]
    #[arg(long, value_name = "X", value_parser = non_negative)]
    repetition_penalty: Option<f64>,
    /// The same seed gives the same text
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Print a JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    device: DeviceFlags,
}

impl Flags {
    fn settings(&self, dtype: DType) -> GenerateSettings {
        let mut settings = GenerateSettings::default();
        settings.max_tokens = self.max_tokens;
        settings.temperature = self.temperature;
        settings.top_k = self.top_k;
        settings.top_p = self.top_p;
        settings.repetition_penalty = self.repetition_penalty;
        settings.seed = self.seed;
        settings.dtype = Some(dtype);
        settings
    }

    fn prompt(&self, tokenizer: &Tokenizer) -> Result<Vec<u32>> {
        if !self.chat {
            return tokenizer.encode(&self.prompt);
        }
        if !tokenizer.has_chat_template() {
            log::warn!("the model has no chat template, so it may never have learned to chat");
        }
        let system = self.system.iter().map(|text| Message::new("system", text));
        tokenizer.encode_chat_prompt(&Chat::new(
            system.chain([Message::new("user", &self.prompt)]).collect(),
        ))
    }
}

pub fn run(flags: &Flags) -> Result<()> {
    let (device, dtype) = flags.device.open()?;
    let files = flags.model.open()?;
    let config = ModelConfig::load(&files)?.weights_dtype(dtype).four_bits(flags.model.four_bits());
    if config.kind() != ModelKind::CausalLm {
        return Err(Error::new(
            ErrorKind::Invalid,
            "the model is a classifier or an embedder, and writes no text; use predict",
        ));
    }
    let tokenizer = Tokenizer::load(&files)?;
    let (prompt, settings) = (flags.prompt(&tokenizer)?, flags.settings(dtype));
    let model = CausalLm::load(&config, &files, &device)?;
    let generated = if flags.json {
        let generated = model.generate(&prompt, &settings)?;
        let text = tokenizer.decode(&generated.tokens)?;
        output::result(json!({"text": text, "prompt_tokens": prompt, "tokens": generated.tokens}))?;
        generated
    } else {
        stream(&model, &tokenizer, &prompt, (!flags.chat).then_some(&flags.prompt), &settings)?
    };
    if generated.stop == Stop::ContextFull {
        let (count, context) = (generated.tokens.len(), config.context_length());
        log::warn!("stopped after {count} tokens, since the model's context of {context} is full");
    }
    Ok(())
}

/// Prints the text as it comes, after the prompt's if it is to be `continued`.
fn stream(
    model: &CausalLm,
    tokenizer: &Tokenizer,
    prompt: &[u32],
    continued: Option<&str>,
    settings: &GenerateSettings,
) -> Result<Generated> {
    let mut text = tokenizer.text_stream();
    if continued.is_some() {
        // Some tokenizers drop the space before a text's first word.
        prompt.iter().try_for_each(|&token| text.push(token).map(drop))?;
    }
    // The prompt waits for the first token, so that a failure prints no result.
    let (mut start, mut printed) = (continued.unwrap_or_default(), Ok(true));
    let generated = model.generate_streaming(prompt, settings, |token| {
        printed = text
            .push(token)
            .and_then(|new| output::part(format_args!("{}{new}", mem::take(&mut start))));
        if matches!(printed, Ok(true)) { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    })?;
    printed?;
    output::result(format_args!("{start}{}", text.finish()?)).map(|()| generated)
}
