//! What a model's files say about generating text.

use serde::Deserialize;
use serde_json::{Map, Value};

/// Settings that change which tokens are chosen, each with the number that turns it off.
const LACKING: [(&str, f64); 14] = [
    ("num_beams", 1.0),
    ("no_repeat_ngram_size", 0.0),
    ("min_length", 0.0),
    ("min_new_tokens", 0.0),
    ("bad_words_ids", 0.0),
    ("begin_suppress_tokens", 0.0),
    ("sequence_bias", 0.0),
    ("stop_strings", 0.0),
    ("forced_bos_token_id", -1.0),
    ("forced_eos_token_id", -1.0),
    ("exponential_decay_length_penalty", 0.0),
    ("encoder_repetition_penalty", 1.0),
    ("guidance_scale", 1.0),
    ("penalty_alpha", 0.0),
];
/// The same, for those that greedy decoding pays no heed to.
const LACKING_IN_DRAWS: [(&str, f64); 3] =
    [("typical_p", 1.0), ("epsilon_cutoff", 0.0), ("eta_cutoff", 0.0)];

#[derive(Clone, Default)]
pub(crate) struct GenerationDefaults {
    pub start: Option<u32>,
    pub stop: Vec<u32>,
    /// The tokens that are never written.
    pub suppressed: Vec<u32>,
    pub top_k: Option<usize>,
    pub top_p: Option<f64>,
    pub min_p: Option<f64>,
    pub repetition_penalty: Option<f64>,
    /// A setting that is on and that Rushlight lacks. It matters only to generation.
    pub lacking: Option<&'static str>,
    pub lacking_in_draws: Option<&'static str>,
}

impl GenerationDefaults {
    /// Takes what a config names. Token ids come as a number or a list.
    pub fn update(&mut self, config: &Map<String, Value>) {
        let get = |key: &str| config.get(key).filter(|value| !value.is_null());
        let ids = |key: &str| {
            let value = get(key)?;
            let values = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
            Some(values.iter().filter_map(|id| u32::deserialize(id).ok()).collect::<Vec<_>>())
        };
        if let Some(start) = ids("bos_token_id") {
            self.start = start.first().copied();
        }
        if let Some(stop) = ids("eos_token_id") {
            self.stop = stop;
        }
        self.suppressed = ids("suppress_tokens").unwrap_or_default();
        self.top_k = get("top_k").and_then(|count| usize::deserialize(count).ok());
        self.top_p = get("top_p").and_then(Value::as_f64);
        self.min_p = get("min_p").and_then(Value::as_f64);
        self.repetition_penalty = get("repetition_penalty").and_then(Value::as_f64);
        let is_on = |value: &Value, off: f64| {
            value.as_f64() != Some(off) && value.as_array().is_none_or(|list| !list.is_empty())
        };
        let first_on = |settings: &[(&'static str, f64)]| {
            let on = settings.iter().find(|(key, off)| get(key).is_some_and(|it| is_on(it, *off)));
            on.map(|(key, _)| *key)
        };
        (self.lacking, self.lacking_in_draws) = (first_on(&LACKING), first_on(&LACKING_IN_DRAWS));
    }
}
