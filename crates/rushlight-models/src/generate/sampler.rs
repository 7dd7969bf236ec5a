//! Chooses each next token from its logits.

use std::collections::HashSet;

use rushlight::{Error, ErrorKind, Result};

use crate::random::random;
use crate::{GenerateSettings, ModelConfig};

/// Tokens this much less likely than the best are not worth sorting.
const NEGLIGIBLE: f64 = 1e-12;

pub(crate) struct Sampler {
    temperature: f64,
    top_k: usize,
    top_p: f64,
    min_p: f64,
    repetition_penalty: f64,
    seen: HashSet<u32>,
    seed: u64,
    draws: u64,
}

impl Sampler {
    pub fn new(settings: &GenerateSettings, config: &ModelConfig, prompt: &[u32]) -> Result<Self> {
        let (temperature, own) = (settings.temperature, &config.generation);
        let top_k = settings.top_k.or(own.top_k).filter(|&count| count > 0).unwrap_or(usize::MAX);
        let top_p = settings.top_p.or(own.top_p).unwrap_or(1.0);
        let min_p = settings.min_p.or(own.min_p).unwrap_or(0.0);
        let penalty = settings.repetition_penalty.or(own.repetition_penalty).unwrap_or(1.0);
        let problem = if !(0.0..f64::INFINITY).contains(&temperature) {
            format!("the temperature must be 0 or more, not {temperature}")
        } else if !(0.0..=1.0).contains(&top_p) {
            format!("top-p must be from 0 to 1, not {top_p}")
        } else if !(0.0..=1.0).contains(&min_p) {
            format!("min-p must be from 0 to 1, not {min_p}")
        } else if !(penalty.is_finite() && penalty > 0.0) {
            format!("the repetition penalty must be above 0, not {penalty}")
        } else {
            return Ok(Self {
                temperature,
                top_k,
                top_p,
                min_p,
                repetition_penalty: penalty,
                seen: prompt.iter().copied().collect(),
                seed: settings.seed,
                draws: 0,
            });
        };
        Err(Error::new(ErrorKind::Invalid, problem))
    }

    /// Applies the penalty, the temperature, top-k, top-p and min-p, in the order of `transformers`.
    pub fn choose(&mut self, logits: &mut [f32]) -> Result<u32> {
        let penalty = self.repetition_penalty as f32;
        for &id in &self.seen {
            let logit = &mut logits[id as usize];
            *logit = if *logit < 0.0 { *logit * penalty } else { *logit / penalty };
        }
        let best =
            (0..logits.len()).fold(0, |best, id| if logits[id] > logits[best] { id } else { best });
        if !logits[best].is_finite() || logits.iter().any(|logit| logit.is_nan()) {
            let message = "the model's output is not finite; its weights are damaged, its training diverged, or it overflows --dtype f16";
            return Err(Error::new(ErrorKind::Invalid, message));
        }
        let token = if self.temperature == 0.0 { best } else { self.draw(logits, logits[best]) };
        self.seen.insert(token as u32);
        Ok(token as u32)
    }

    fn draw(&mut self, logits: &[f32], best: f32) -> usize {
        let weights =
            logits.iter().map(|&logit| (f64::from(logit - best) / self.temperature).exp());
        let mut tokens: Vec<_> = weights.enumerate().filter(|it| it.1 > NEGLIGIBLE).collect();
        let likeliest_first = |left: &(usize, f64), right: &(usize, f64)| {
            right.1.total_cmp(&left.1).then(left.0.cmp(&right.0))
        };
        let exceeds_top_k = self.top_k < tokens.len();
        if exceeds_top_k {
            tokens.select_nth_unstable_by(self.top_k, likeliest_first);
            tokens.truncate(self.top_k);
        }
        if exceeds_top_k || self.top_p < 1.0 || self.min_p > 0.0 {
            tokens.sort_unstable_by(likeliest_first);
        }
        // The likeliest token has the weight 1.
        let likely = tokens.partition_point(|it| it.1 >= self.min_p);
        let mut total = 0.0;
        for (_, weight) in &mut tokens {
            total += *weight;
            *weight = total;
        }
        let reaching = |sum: f64| tokens[tokens.partition_point(|it| it.1 < sum)];
        let (_, kept) = reaching(self.top_p * total);
        reaching(self.uniform() * kept.min(tokens[likely - 1].1)).0
    }

    /// A number in `[0, 1)`.
    fn uniform(&mut self) -> f64 {
        let bits = random(self.seed, self.draws);
        self.draws += 1;
        (bits >> 11) as f64 / (1u64 << 53) as f64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The share of draws that each of four tokens gets, whose probabilities are 0.1 to 0.4.
    fn shares(change: impl FnOnce(&mut GenerateSettings)) -> [f64; 4] {
        let mut settings = GenerateSettings { temperature: 1.0, ..GenerateSettings::default() };
        change(&mut settings);
        let mut sampler =
            Sampler::new(&settings, &ModelConfig::preset("gpt2").unwrap(), &[]).unwrap();
        let mut shares = [0.0; 4];
        for _ in 0..4000 {
            let mut logits = [0.1f32, 0.2, 0.3, 0.4].map(f32::ln);
            shares[sampler.choose(&mut logits).unwrap() as usize] += 1.0 / 4000.0;
        }
        shares
    }

    #[test]
    fn a_seed_fixes_the_draws_and_top_k_keeps_the_lowest_ids_of_a_tie() {
        let settings = GenerateSettings {
            temperature: 1.0,
            top_k: Some(4),
            seed: 7,
            ..GenerateSettings::default()
        };
        let mut sampler =
            Sampler::new(&settings, &ModelConfig::preset("gpt2").unwrap(), &[]).unwrap();
        let logits = Vec::from_iter((0..1000).map(|id| (id % 3) as f32));
        assert_eq!(
            [(); 8].map(|()| sampler.choose(&mut logits.clone()).unwrap()),
            [5, 2, 11, 8, 5, 2, 5, 5]
        );
    }

    #[test]
    fn draws_follow_the_probabilities_that_the_settings_leave() {
        for (found, weights) in [
            (shares(|_| {}), [1.0, 2.0, 3.0, 4.0]),
            (shares(|it| it.temperature = 0.5), [1.0, 4.0, 9.0, 16.0]),
            (shares(|it| it.temperature = 0.0), [0.0, 0.0, 0.0, 1.0]),
            (shares(|it| it.top_k = Some(2)), [0.0, 0.0, 3.0, 4.0]),
            (shares(|it| it.top_p = Some(0.75)), [0.0, 2.0, 3.0, 4.0]),
            (shares(|it| it.top_p = Some(0.0)), [0.0, 0.0, 0.0, 1.0]),
            (shares(|it| (it.top_k, it.top_p) = (Some(3), Some(0.75))), [0.0, 0.0, 3.0, 4.0]),
            (shares(|it| it.min_p = Some(0.6)), [0.0, 0.0, 3.0, 4.0]),
            (shares(|it| it.repetition_penalty = Some(2.0)), [1.0, 4.0, 9.0, 16.0]),
        ] {
            let total: f64 = weights.iter().sum();
            for (share, weight) in found.into_iter().zip(weights) {
                let fits =
                    (share - weight / total).abs() < 0.03 && (share == 0.0) == (weight == 0.0);
                assert!(fits, "{found:?} for {weights:?}");
            }
        }
    }
}
