//! A language model that prints what it writes, for `generate` and `chat`.

use std::mem;
use std::ops::ControlFlow;

use rushlight::{DType, Device, Result};
use rushlight_models::{
    CausalLm, GenerateSettings, Generated, ModelConfig, ModelFiles, ModelKind, Stop, Tokenizer,
};

use crate::flags::{DeviceFlags, ModelFlag, invalid};

/// What is known of a model before its weights are read.
pub struct Unloaded {
    files: ModelFiles,
    config: ModelConfig,
    device: Device,
    dtype: DType,
    pub tokenizer: Tokenizer,
}

pub struct Writer {
    model: CausalLm,
    pub tokenizer: Tokenizer,
    pub settings: GenerateSettings,
    stops: Vec<String>,
}

impl Unloaded {
    pub fn open(model: &ModelFlag, device: &DeviceFlags, is_for_chat: bool) -> Result<Self> {
        let ((device, dtype), files) = (device.open()?, model.open()?);
        let config = ModelConfig::load(&files)?.weights_dtype(dtype).four_bits(model.four_bits());
        if config.kind() != ModelKind::CausalLm {
            return Err(invalid(
                "the model is a classifier or an embedder, and writes no text; use predict".into(),
            ));
        }
        let tokenizer = Tokenizer::load(&files)?;
        if is_for_chat && !tokenizer.has_chat_template() {
            log::warn!("the model has no chat template, so it may never have learned to chat");
        }
        Ok(Self { files, config, device, dtype, tokenizer })
    }

    pub fn load(self, mut settings: GenerateSettings, stops: &[String]) -> Result<Writer> {
        settings.dtype = Some(self.dtype);
        let model = CausalLm::load(&self.config, &self.files, &self.device)?;
        Ok(Writer { model, tokenizer: self.tokenizer, settings, stops: stops.into() })
    }
}

impl Writer {
    /// Returns the new text, and gives each piece to `show` until that says that nobody reads. The
    /// first piece starts with the text that is `continued`, if there is one.
    pub fn write(
        &self,
        prompt: &[u32],
        continued: Option<&str>,
        mut show: impl FnMut(&str) -> Result<bool>,
    ) -> Result<(String, Generated)> {
        let mut stream = self.tokenizer.text_stream();
        if continued.is_some() {
            stream.skip(prompt)?;
        }
        stream.stop_at(&self.stops);
        // The prompt waits for the first token, so that a failure prints no result.
        let (mut start, mut text, mut shown) =
            (continued.unwrap_or_default(), String::new(), Ok(true));
        let mut add = |piece: String| {
            text += &piece;
            show(&(mem::take(&mut start).to_owned() + &piece))
        };
        let generated = self.model.generate_streaming(prompt, &self.settings, |token| {
            shown = stream.push(token).and_then(&mut add);
            let goes_on = matches!(shown, Ok(true)) && !stream.has_stopped();
            if goes_on { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        })?;
        shown?;
        add(stream.finish()?)?;
        Ok((text, generated))
    }

    pub fn warn_if_full(&self, generated: &Generated) {
        if generated.stop == Stop::ContextFull {
            let (count, context) = (generated.tokens.len(), self.model.config().context_length());
            log::warn!(
                "stopped after {count} tokens, since the model's context of {context} is full"
            );
        }
    }
}
