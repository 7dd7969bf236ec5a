//! Chooses each row's next token from its logits, on the device.

use rushlight::{DType, Error, ErrorKind, Kernel, Result, Tensor, autocast, no_grad};

use super::pages::PAGE_SIZE;
use super::pass::Lists;
use crate::{GenerateSettings, ModelConfig};

/// Below this, `-ln(1 - x)` is its series, since a GPU's logarithm is coarse near 1.
const SMALL_DRAW: f64 = 1.0 / 64.0;

pub(super) struct Sampler {
    temperature: f64,
    top_k: usize,
    top_p: f64,
    min_p: f64,
    repetition_penalty: f64,
    /// The ids that are never chosen.
    suppressed: Vec<u32>,
}

impl Sampler {
    pub fn new(settings: &GenerateSettings, config: &ModelConfig) -> Result<Self> {
        let (temperature, own) = (settings.temperature, &config.generation);
        let lacking_in_draws = if temperature > 0.0 { own.lacking_in_draws } else { None };
        if let Some(setting) = own.lacking.or(lacking_in_draws) {
            let message = format!(
                "the model's generation config sets {setting}, which is not supported; remove it"
            );
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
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
                suppressed: own.suppressed.clone(),
            });
        };
        Err(Error::new(ErrorKind::Invalid, problem))
    }

    /// `i32` `[rows]`, with -1 where the logits are not finite. It applies the penalty, the temperature,
    /// top-k, top-p and min-p, in the order of `transformers`. `ids` are those of the cache.
    pub fn choose(&self, logits: &Tensor, lists: &Lists<Tensor>, ids: &Tensor) -> Tensor {
        let choose = || {
            let logits = self.without_suppressed(self.penalized(logits.to(DType::F32), lists, ids));
            let best = logits.max_dim(1, true);
            let scores = if self.temperature == 0.0 {
                logits
            } else {
                let [high, low] = [&lists.high_keys, &lists.low_keys].map(|it| it.to(DType::I64));
                self.race(&(&best - logits), &(high * (1i64 << 32) + low))
            };
            best.squeeze(1).is_finite().select(scores.argmax(1, false), -1).to(DType::I32)
        };
        no_grad(|| autocast(DType::F32, choose))
    }

    fn without_suppressed(&self, logits: Tensor) -> Tensor {
        if self.suppressed.is_empty() {
            return logits;
        }
        let count = logits.size(1);
        let mut marks = vec![0; count];
        for &id in self.suppressed.iter().filter(|&&id| (id as usize) < count) {
            marks[id as usize] = 1;
        }
        Tensor::from_bytes(marks, [count], DType::Bool, logits.device())
            .select(f32::NEG_INFINITY, &logits)
    }

    fn penalized(&self, logits: Tensor, lists: &Lists<Tensor>, ids: &Tensor) -> Tensor {
        let (penalty, device) = (self.repetition_penalty, logits.device());
        if penalty == 1.0 {
            return logits;
        }
        let (rows, positions) = (logits.size(0), lists.pages.size(1) * PAGE_SIZE);
        let by_page = ids.reshape([ids.numel() / PAGE_SIZE, PAGE_SIZE]);
        let texts = by_page.index_select(0, &lists.pages.flatten(0, 1)).reshape([rows, positions]);
        let places =
            texts.to(DType::I64) + Tensor::arange(rows, device).unsqueeze(1) * logits.size(1);
        let is_real =
            Tensor::arange(positions, device).lt(lists.lengths.to(DType::I64).unsqueeze(1));
        let marks = Tensor::ones([rows * positions, 1], DType::Bool, device);
        let is_seen = Tensor::zeros([logits.numel(), 1], DType::Bool, device)
            .put_rows(&is_real.select(places, -1).flatten(0, 1), &marks);
        let lowered = logits.lt(0.0).select(&logits * penalty, &logits / penalty);
        is_seen.reshape(logits.shape()).select(lowered, &logits)
    }

    /// Scores whose highest is the drawn token's, from how far each logit lies below the best.
    ///
    /// Each token waits an exponential time, at the rate of its weight, and the first one wins. Unlike
    /// a walk along summed weights, that seldom changes its choice when the logits round otherwise.
    fn race(&self, gaps: &Tensor, keys: &Tensor) -> Tensor {
        let temperature = self.temperature.clamp(1e-30, 1e30);
        // A draw of 0 would win whatever its weight.
        let draws = keys.rand_from_keys(gaps.size(1)).maximum(0.5 / f64::from(1 << 24));
        let series = &draws * (1.0 + &draws * (0.5 + &draws / 3.0));
        let waits = draws.lt(SMALL_DRAW).select(series, -(1.0 - &draws).log());
        let mut is_kept = gaps.le(-self.min_p.ln() * temperature);
        if self.top_k < gaps.size(1) || self.top_p < 1.0 {
            is_kept = is_kept & gaps.le(self.cutoff(gaps, temperature));
        }
        is_kept.select(-(gaps / temperature + waits.log()), f32::NEG_INFINITY)
    }

    /// `[rows, 1]`: the widest gap that top-k and top-p leave. Tokens that tie with the last stay too.
    fn cutoff(&self, gaps: &Tensor, temperature: f64) -> Tensor {
        let (count, device) = (self.top_k.min(gaps.size(1)), gaps.device());
        let by_sorting = |[gaps, ..]: [&Tensor; 4]| {
            let least = gaps.topk(count, 1, false).0;
            let last = least.narrow(1, count - 1, 1);
            if self.top_p == 1.0 {
                return [last];
            }
            let weights = |gaps: &Tensor| (gaps / -temperature).exp();
            let total = gaps.le(&last).select(weights(gaps), 0.0).sum_dim(1, true);
            let reaches = weights(&least).cumsum(1).ge(total * self.top_p);
            [reaches.select(&least, last).min_dim(1, true)]
        };
        let kernel = Kernel::new("cutoff", ["gaps", "top_k", "top_p", "temperature"], ["cutoff"])
            .cuda(include_str!("cutoff.cu"))
            .threads([1024, 1, 1])
            .groups([gaps.size(0), 1, 1]);
        let top_k = Tensor::full([], count as i64, DType::I64, device);
        let [top_p, temperature] =
            [self.top_p, temperature].map(|it| Tensor::full([], it, DType::F32, device));
        let [cutoff] = kernel.run([gaps, &top_k, &top_p, &temperature], by_sorting);
        cutoff
    }
}

#[cfg(test)]
mod tests {
    use rushlight::Device;
    use rushlight::testing::devices;

    use super::*;
    use crate::generate::pass::{Next, PassSizes, Piece, pack, unpack};
    use crate::random::random;

    fn sampler(change: impl FnOnce(&mut GenerateSettings)) -> Sampler {
        let mut settings = GenerateSettings { temperature: 1.0, ..GenerateSettings::default() };
        change(&mut settings);
        Sampler::new(&settings, &ModelConfig::preset("gpt2").unwrap()).unwrap()
    }

    /// The choices of `rows` that have these logits, after the text 3, 1, 3.
    fn choices(sampler: &Sampler, logits: &[f32], rows: usize, device: &Device) -> Vec<i32> {
        let piece = |number| Piece {
            state: 0,
            number,
            positions: 2..3,
            ids: None,
            text_length: 3,
            next: Next::Draw(0),
            pages: &[0],
        };
        let sizes = PassSizes { tokens: rows, keys: 0, rows, width: 1 };
        let lists =
            pack(&Vec::from_iter((0..rows).map(piece)), sizes, |row| random(5, row as u64), device);
        let ids = Tensor::from_vec([&[3, 1, 3][..], &[2; 13]].concat(), [16, 1], device);
        let logits = Tensor::from_vec(logits.repeat(rows), [rows, logits.len()], device);
        device
            .step(|| sampler.choose(&logits, &unpack(&lists, sizes), &ids))
            .unwrap()
            .to_vec()
            .unwrap()
    }

    #[test]
    fn draws_follow_the_probabilities_that_the_settings_leave() {
        let all = [
            (sampler(|_| {}), [1.0, 2.0, 3.0, 4.0]),
            (sampler(|it| it.temperature = 0.5), [1.0, 4.0, 9.0, 16.0]),
            (sampler(|it| it.temperature = 0.0), [0.0, 0.0, 0.0, 1.0]),
            (sampler(|it| it.temperature = 1e-300), [0.0, 0.0, 0.0, 1.0]),
            (sampler(|it| (it.temperature, it.top_k) = (1e300, Some(2))), [0.0, 0.0, 1.0, 1.0]),
            (sampler(|it| it.top_k = Some(2)), [0.0, 0.0, 3.0, 4.0]),
            (sampler(|it| it.top_p = Some(0.75)), [0.0, 2.0, 3.0, 4.0]),
            (sampler(|it| it.top_p = Some(0.0)), [0.0, 0.0, 0.0, 1.0]),
            (sampler(|it| (it.top_k, it.top_p) = (Some(3), Some(0.75))), [0.0, 0.0, 3.0, 4.0]),
            (sampler(|it| it.min_p = Some(0.6)), [0.0, 0.0, 3.0, 4.0]),
            (sampler(|it| it.min_p = Some(1.0)), [0.0, 0.0, 0.0, 1.0]),
            (sampler(|it| it.repetition_penalty = Some(2.0)), [10.0, 4.0, 30.0, 16.0]),
        ];
        for device in devices() {
            for (sampler, weights) in &all {
                let drawn = choices(sampler, &[0.1f32, 0.2, 0.3, 0.4].map(f32::ln), 4000, &device);
                for (token, weight) in (0..).zip(weights) {
                    let share = drawn.iter().filter(|&&it| it == token).count() as f64 / 4000.0;
                    let fits = (share - weight / weights.iter().sum::<f64>()).abs() < 0.03;
                    assert!(
                        fits && (share == 0.0) == (*weight == 0.0),
                        "{device}: {share} for {weights:?}"
                    );
                }
            }
        }
    }

    #[test]
    fn a_wide_row_keeps_the_fewest_tokens_that_top_k_and_top_p_allow_and_their_ties() {
        let gap = |id: u64| if id == 77 { 0.0 } else { (random(1, id) % 4000) as f32 / 64.0 };
        let gaps = Vec::from_iter((0..20_011).map(gap));
        let mut sorted = gaps.clone();
        sorted.sort_by(f32::total_cmp);
        for (top_k, top_p) in [(1, 1.0), (50, 1.0), (0, 0.9), (0, 0.3), (300, 0.8)] {
            let last = sorted[if top_k == 0 { sorted.len() } else { top_k } - 1];
            let weights =
                sorted.iter().filter(|&&gap| gap <= last).map(|&gap| (f64::from(gap) / -0.7).exp());
            let mut left = top_p * weights.clone().sum::<f64>();
            let count = weights
                .take_while(|weight| {
                    left -= weight;
                    left + weight > 0.0
                })
                .count();
            let expected = sorted.partition_point(|&gap| gap <= sorted[count - 1]);
            let sampler = sampler(|it| (it.top_k, it.top_p) = (Some(top_k), Some(top_p)));
            for device in devices() {
                let gaps = Tensor::from_vec(gaps.repeat(2), [2, gaps.len()], &device);
                let kept = gaps.le(sampler.cutoff(&gaps, 0.7)).to(DType::I64).sum_dim(1, false);
                assert_eq!(
                    kept.to_vec::<i64>().unwrap(),
                    [expected as i64; 2],
                    "{device}: {top_k}, {top_p}"
                );
            }
        }
    }

    #[test]
    fn logits_that_are_not_finite_choose_nothing() {
        for device in devices() {
            for sampler in [sampler(|it| it.temperature = 0.0), sampler(|it| it.top_p = Some(0.9))]
            {
                let choice = |odd: f32| choices(&sampler, &[0.0, odd, 50.0, 0.0], 1, &device)[0];
                assert_eq!([f32::NAN, f32::INFINITY, f32::NEG_INFINITY].map(choice), [-1, -1, 2]);
            }
        }
    }
}
