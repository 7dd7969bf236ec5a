//! A taste of what a trained model writes.

use std::ops::ControlFlow;

use rushlight::Result;
use rushlight_models::{CausalLm, Chat, GenerateSettings, Message};

use crate::Trained;

const DEFAULT_PROMPT: &str = "The";

impl Trained {
    /// A prompt and what the model writes after it. A classifier has no sample, and nor has a sharded model.
    ///
    /// A model that learned chats takes `prompt` as the user's message, and without one answers the
    /// first chat of its validation data.
    pub fn sample(
        &self,
        prompt: Option<&str>,
        settings: &GenerateSettings,
    ) -> Result<Option<String>> {
        let Some((model, tokenizer)) = self.model::<CausalLm>().zip(self.model.tokenizer()) else {
            return Ok(None);
        };
        let mut ids = match (&self.model.first_prompt, prompt) {
            (Some(ids), None) if !ids.is_empty() => ids.clone(),
            (_, Some(prompt)) if self.model.is_chat_tuned => {
                tokenizer.encode_chat_prompt(&Chat::new(vec![Message::new("user", prompt)]))?
            }
            _ => tokenizer.encode(prompt.unwrap_or(DEFAULT_PROMPT))?,
        };
        // The model's config learns of its end token only when it is saved.
        let end = tokenizer.learned_stop_token();
        let stop = |token| {
            if Some(token) == end { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        };
        let written = model.generate_streaming(&ids, settings, stop)?.tokens;
        ids.extend(written.into_iter().filter(|&token| Some(token) != end));
        tokenizer.decode(&ids).map(Some)
    }
}
