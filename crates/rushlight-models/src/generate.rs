//! Continues a prompt, a token at a time.

use rushlight::{DType, Error, ErrorKind, Result, Tensor};

use crate::CausalLm;

/// How [`CausalLm::generate`] continues a prompt.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct GenerateSettings {
    /// The most new tokens. 64 by default.
    pub max_tokens: usize,
    /// What the logits are divided by; 0 always takes the likeliest token. 0.7 by default.
    pub temperature: f64,
    /// The same seed gives the same text.
    pub seed: u64,
    /// The type to compute in. By default, the one that the device prefers.
    pub dtype: Option<DType>,
}

impl Default for GenerateSettings {
    fn default() -> Self {
        Self { max_tokens: 64, temperature: 0.7, seed: 0, dtype: None }
    }
}

/// A prompt's continuation.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Generated {
    /// The new tokens, without the stop token.
    pub tokens: Vec<u32>,
    /// Why there are no more.
    pub stop: Stop,
}

/// Why generation ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stop {
    /// The model chose one of its end-of-text tokens.
    EndToken,
    /// [`GenerateSettings::max_tokens`] was reached.
    MaxTokens,
    /// The model cannot read a longer text.
    ContextFull,
}

impl CausalLm {
    /// Continues `prompt`, or the model's start token if it is empty. The model's mode and the
    /// device's random state are left as they were.
    pub fn generate(&self, prompt: &[u32], settings: &GenerateSettings) -> Result<Generated> {
        let config = self.config();
        let prompt = if prompt.is_empty() { config.tokens.start.as_slice() } else { prompt };
        let (length, context) = (prompt.len(), config.context_length());
        let refuse = |message: String| Err(Error::new(ErrorKind::Invalid, message));
        if length == 0 {
            return refuse(
                "the prompt is empty and the model has no start token; give some text".into(),
            );
        }
        if length > context {
            return refuse(format!(
                "the prompt has {length} tokens, but the model reads at most {context}; shorten it"
            ));
        }
        if !(0.0..f64::INFINITY).contains(&settings.temperature) {
            return refuse(format!(
                "the temperature must be 0 or more, not {}",
                settings.temperature
            ));
        }
        config.check_tokens(prompt)?;

        let device = self.device();
        let random_state = device.random_state();
        device.seed(settings.seed);
        let dtype = settings.dtype.unwrap_or_else(|| device.info().preferred_dtype());
        let generated = self.inference(dtype, || self.decode(prompt, settings, dtype));
        device.set_random_state(random_state);
        generated
    }

    fn decode(
        &self,
        prompt: &[u32],
        settings: &GenerateSettings,
        dtype: DType,
    ) -> Result<Generated> {
        // The last new token is never read, so it needs no position.
        let room = self.config().context_length() + 1 - prompt.len();
        let limit = settings.max_tokens.min(room);
        let mut cache = self.kv_cache(prompt.len() + limit.saturating_sub(1), dtype)?;
        let mut tokens = Vec::new();
        let mut unread: Vec<i64> = prompt.iter().map(|&id| id.into()).collect();
        while tokens.len() < limit {
            let choice = self.device().step(|| {
                let shape = [1, unread.len()];
                let ids = Tensor::from_vec(unread, shape, self.device());
                choose(&self.next_logits(&ids, &mut cache), settings.temperature)
            })?;
            let Ok(token) = u32::try_from(choice.item::<i64>()?) else {
                let message = "the model's output is not finite; its weights are damaged, or its training diverged";
                return Err(Error::new(ErrorKind::Invalid, message));
            };
            if self.config().tokens.stop.contains(&token) {
                return Ok(Generated { tokens, stop: Stop::EndToken });
            }
            tokens.push(token);
            unread = vec![token.into()];
        }
        let stop = if limit < settings.max_tokens { Stop::ContextFull } else { Stop::MaxTokens };
        Ok(Generated { tokens, stop })
    }
}

/// Draws a token on the device, or gives -1 if the logits are not finite.
///
/// The largest of the scaled logits plus Gumbel noise is a draw from their softmax. Scaling the
/// noise instead picks the same token, and makes a temperature of 0 greedy.
fn choose(logits: &Tensor, temperature: f64) -> Tensor {
    let logits = logits.to(DType::F32).flatten(0, -1);
    let uniform = Tensor::rand(logits.shape(), logits.device()).maximum(f32::MIN_POSITIVE);
    let noise = -(-uniform.log()).log();
    let token = (&logits + noise * temperature).argmax(0, false);
    let failed = Tensor::full([], -1.0, token.dtype(), logits.device());
    logits.max().is_finite().select(&token, &failed)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn draws_follow_the_softmax_of_the_scaled_logits() -> Result<()> {
        let device = rushlight::Device::cpu()?;
        let logits = Tensor::from_vec(vec![0.0, 0.5 * 3f32.ln(), -50.0], [1, 3], &device);
        let mut counts = [0; 3];
        for _ in 0..1000 {
            counts[device.step(|| choose(&logits, 0.5))?.item::<i64>()? as usize] += 1;
        }
        assert!((700..800).contains(&counts[1]) && counts[2] == 0, "{counts:?}");
        Ok(())
    }
}
