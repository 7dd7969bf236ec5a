//! Rotary settings in the terms of llama.cpp.

use super::{RopeSettings, Scaling, nonzero};
use crate::export::{GgufLayout, Ropes};

/// The divisor of a pair that stands still.
const STILL: f64 = 1e30;
const ORIGINAL: &str = "rope.scaling.original_context_length";
const KIND: &str = "rope.scaling.type";

impl RopeSettings {
    /// Adds its keys and tables. An error names what the architecture lacks.
    pub fn add_to(&self, layout: &mut GgufLayout, known: Ropes) -> Result<(), String> {
        layout.context = self.context();
        layout.set("rope.freq_base", self.theta);
        layout.set("rope.dimension_count", self.head_dim);
        if known.three_axes {
            // The pairs take the three axes in turn, and a pair past its axis's count stands still.
            let [first, second, third] = [2, 1, 0].map(|more| (self.head_dim / 2 + more) / 3);
            let sections = [first, second, third, 0];
            layout.set("rope.dimension_sections", rushlight_gguf::Value::from_iter(sections));
        }
        match &self.scaling {
            Scaling::Default {} => {}
            Scaling::Dynamic { .. } => layout.context = self.max_position_embeddings,
            Scaling::Linear { factor } => {
                layout.set(KIND, "linear");
                layout.set("rope.scaling.factor", *factor);
            }
            Scaling::Llama3 { .. } | Scaling::Proportional { .. } if known.by_pair => {
                layout.tables.push(("rope_freqs", self.divisors(1)));
            }
            Scaling::LongRope { original, .. } if known.long => {
                layout.set(KIND, "longrope");
                layout.set(ORIGINAL, *original as usize);
                layout.set("rope.scaling.attn_factor", self.amplitude());
                layout.tables.push(("rope_factors_short", self.divisors(1)));
                layout.tables.push(("rope_factors_long", self.divisors(usize::MAX)));
            }
            Scaling::Yarn(yarn) if known.yarn => {
                let turns = [
                    nonzero(yarn.beta_fast).unwrap_or(32.0),
                    nonzero(yarn.beta_slow).unwrap_or(1.0),
                ];
                let is_exact = yarn.truncate != Some(false);
                if !is_exact && known.rounds_blend {
                    log::warn!(
                        "llama.cpp rounds the bounds of YaRN's blend, so its results differ a little"
                    );
                }
                if !(is_exact || known.rounds_blend) || (turns != [32.0, 1.0] && !known.own_blend) {
                    return Err("YaRN's truncate, beta_fast or beta_slow".into());
                }
                let factor = self.stretch(yarn.factor, yarn.original);
                // llama.cpp gives the angles an amplitude of its own, which the key multiplies.
                let growth = |weight: f64| 1.0 + 0.1 * weight * factor.max(1.0).ln();
                let divisor =
                    if known.own_blend { nonzero(yarn.mscale_all_dim).unwrap_or(0.0) } else { 0.0 };
                layout.set(KIND, "yarn");
                layout.set(ORIGINAL, yarn.original as usize);
                layout.set("rope.scaling.factor", factor);
                layout.set("rope.scaling.yarn_beta_fast", turns[0]);
                layout.set("rope.scaling.yarn_beta_slow", turns[1]);
                layout.set("rope.scaling.yarn_log_multiplier", divisor);
                layout.set(
                    "rope.scaling.attn_factor",
                    self.amplitude() * growth(divisor) / growth(1.0),
                );
            }
            other => {
                return Err(format!(
                    "the rope_type {} in this family",
                    serde_json::json!(other)["rope_type"]
                ));
            }
        }
        Ok(())
    }

    /// Adds the keys of layers with a window, which llama.cpp never stretches.
    pub fn add_to_windowed(&self, layout: &mut GgufLayout) -> Result<(), String> {
        if !matches!(self.scaling, Scaling::Default {}) {
            return Err("a rope_type for the layers with a window".into());
        }
        layout.set("rope.freq_base_swa", self.theta);
        layout.set("rope.dimension_count_swa", self.head_dim);
        Ok(())
    }

    /// How much slower than plain each pair turns in a text of `length` tokens.
    fn divisors(&self, length: usize) -> Vec<f32> {
        let plain = Self::plain(self.theta, self.head_dim).frequencies(length);
        let divisor = |(plain, own): (f64, f64)| (plain / own).min(STILL) as f32;
        plain.into_iter().zip(self.frequencies(length)).map(divisor).collect()
    }
}
