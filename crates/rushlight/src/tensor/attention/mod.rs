//! Scaled dot-product attention.

mod paged;

use rushlight_ir::Literal;
use rushlight_ir::graph::Op;
use rushlight_ir::library::{self, Role};
use smallvec::smallvec;

use crate::{DType, Tensor};

/// The settings of [`Tensor::attention`].
#[derive(Clone, Debug, Default)]
pub struct AttentionOptions {
    causal: bool,
    dropout: f64,
    scale: Option<f64>,
    mask: Option<Tensor>,
    lengths: Option<Tensor>,
    window: Option<usize>,
    ranges: Option<[Tensor; 2]>,
    soft_cap: Option<f64>,
    sinks: Option<Tensor>,
}

impl AttentionOptions {
    /// Every query sees every key, with no dropout.
    pub fn new() -> AttentionOptions {
        AttentionOptions::default()
    }

    /// Whether query `i` sees only the keys `0..=i`.
    #[must_use]
    pub fn causal(self, causal: bool) -> AttentionOptions {
        AttentionOptions { causal, ..self }
    }

    /// The share of attention weights to drop, in `0.0..1.0`. Vendors' kernels have the rate built
    /// in, so unlike other numbers, each rate needs a plan of its own.
    #[must_use]
    pub fn dropout(self, dropout: f64) -> AttentionOptions {
        AttentionOptions { dropout, ..self }
    }

    /// The factor on the scores, in place of one over the root of the head size.
    #[must_use]
    pub fn scale(self, scale: f64) -> AttentionOptions {
        AttentionOptions { scale: Some(scale), ..self }
    }

    /// A boolean tensor, true where a query sees a key, that broadcasts to
    /// `[batch, heads, queries, keys]`. With a mask, the whole matrix of scores is computed.
    #[must_use]
    pub fn mask(self, mask: &Tensor) -> AttentionOptions {
        AttentionOptions { mask: Some(mask.clone()), ..self }
    }

    /// Integers `[batch]`: each entry's keys from this position on are padding, which no query
    /// sees. The padding must be finite. Unlike a mask, lengths keep the fused kernels.
    #[must_use]
    pub fn lengths(self, lengths: &Tensor) -> AttentionOptions {
        AttentionOptions { lengths: Some(lengths.clone()), ..self }
    }

    /// Query `i` sees no key before `i + 1 - window`. The keys outside it cost nothing.
    #[must_use]
    pub fn window(self, window: usize) -> AttentionOptions {
        AttentionOptions { window: Some(window), ..self }
    }

    /// Each query sees only the keys from its start up to its end, or none if that is no further.
    /// This keeps rows that are packed end to end apart, and the keys outside a range cost nothing.
    ///
    /// Both are integers that broadcast to `[batch, queries]`. Neither may decrease from one query
    /// to the next: a step down fails the next read, as an index out of range does. Keys and values
    /// must be finite even where they are not seen.
    ///
    /// ```
    /// # use rushlight::prelude::*;
    /// # let device = Device::cpu()?;
    /// // A row of three tokens and one of two, each causal.
    /// let starts = Tensor::from_vec(vec![0, 0, 0, 3, 3], [5], &device);
    /// let ends = Tensor::arange(5, &device) + 1;
    /// let x = Tensor::randn([1, 4, 5, 16], &device);
    /// let mixed = x.attention(&x, &x, &AttentionOptions::new().ranges(&starts, &ends));
    /// # assert_eq!(mixed.to_vec::<f32>()?.len(), x.numel());
    /// # Ok::<(), rushlight::Error>(())
    /// ```
    #[must_use]
    pub fn ranges(self, starts: &Tensor, ends: &Tensor) -> AttentionOptions {
        AttentionOptions { ranges: Some([starts.clone(), ends.clone()]), ..self }
    }

    /// Bounds the scaled scores: each `s` becomes `cap * tanh(s / cap)`. The cap must be positive.
    #[must_use]
    pub fn soft_cap(self, cap: f64) -> AttentionOptions {
        AttentionOptions { soft_cap: Some(cap), ..self }
    }

    /// Floats `[heads]`: one more score in each of a head's softmaxes, which takes its share of the
    /// weight and adds nothing to the output. It is neither scaled nor capped, and has a gradient.
    #[must_use]
    pub fn sinks(self, sinks: &Tensor) -> AttentionOptions {
        AttentionOptions { sinks: Some(sinks.clone()), ..self }
    }

    /// The factor on the scores, once the settings that bear on each score are known to fit.
    #[track_caller]
    fn checked_scale(&self, heads: usize, head_size: usize) -> f64 {
        if let Some(cap) = self.soft_cap {
            let fits = cap > 0.0 && (cap as f32).is_normal();
            assert!(fits, "attention: the soft cap {cap} is not positive and finite");
        }
        if let Some(sinks) = &self.sinks {
            let fits = sinks.dtype().is_float() && sinks.shape() == [heads];
            assert!(fits, "attention: the sinks must be {heads} floats, not {sinks:?}");
        }
        self.scale.unwrap_or(1.0 / (head_size as f64).sqrt())
    }

    /// The keys of each query as one operand, unless it sees all of them or just a causal mask's.
    #[track_caller]
    fn key_ranges(&self, q: &Tensor, keys: usize) -> Option<Tensor> {
        let (batch, queries, device) = (q.size(0), q.size(2), q.device());
        let window = self.window.filter(|&window| window < queries);
        if window.is_none() && self.lengths.is_none() && self.ranges.is_none() {
            return None;
        }
        let positions = Tensor::arange(queries, device);
        let [none, all] = [0, keys].map(|bound| positions.constant(bound as f64));
        let (mut starts, mut ends) = (none.clone(), all.clone());
        if let Some([first, last]) = &self.ranges {
            (starts, ends) = (rising(first, [batch, queries]), rising(last, [batch, queries]));
        }
        if let Some(window) = window {
            starts = starts.maximum(&positions + (1 - window as i64));
        }
        if self.causal {
            ends = ends.minimum(&positions + positions.constant(1.0));
        }
        if let Some(lengths) = &self.lengths {
            let fits = lengths.dtype().is_integer() && lengths.shape() == [batch];
            assert!(fits, "attention: the lengths must be {batch} integers, not {lengths:?}");
            ends = ends.minimum(lengths.to(DType::I64).unsqueeze(1));
        }
        let [starts, ends] =
            [starts, ends].map(|it| it.expand([batch, queries]).reshape([batch, 1, queries, 1]));
        let bounds = Tensor::arange(2, device).eq(&none).select(starts, ends);
        Some(bounds.maximum(none).minimum(all).to(DType::I32))
    }
}

/// `bounds` as `i64` of this shape. One that is below the one before it fails the next read.
#[track_caller]
fn rising(bounds: &Tensor, shape: [usize; 2]) -> Tensor {
    let fits = bounds.dtype().is_integer() && bounds.expands_to(&shape);
    assert!(
        fits,
        "attention: a range's bounds must be integers that fit {shape:?}, not {bounds:?}"
    );
    let bounds = bounds.expand(shape);
    let positions = bounds.positions_along(1);
    let [zero, one] = [0.0, 1.0].map(|value| positions.constant(value));
    let before = bounds.pick(1, &(positions - one).maximum(&zero)).to(DType::I64);
    let bounds = bounds.to(DType::I64);
    // Adding the checked zeros keeps the check from being dropped as unused.
    (&bounds - before).minimum(zero).checked_below(1) + bounds
}

impl Tensor {
    /// Attention of these queries, each tensor being `[batch, heads, positions, head size]`.
    ///
    /// Keys and values may have fewer heads, each shared by a group of query heads. A query that
    /// sees no key gives zeros.
    #[track_caller]
    pub fn attention(&self, keys: &Tensor, values: &Tensor, options: &AttentionOptions) -> Tensor {
        let (q, k, v) = (self.autocast(), keys.autocast(), values.autocast());
        q.check_float("attention");
        let fits = match (q.shape(), k.shape()) {
            (&[batch, heads, _, size], &[kv_batch, kv_heads @ (1..), _, kv_size]) => {
                (batch, size) == (kv_batch, kv_size) && heads.is_multiple_of(kv_heads)
            }
            _ => false,
        };
        let fits = fits && k.shape() == v.shape() && [k.dtype(), v.dtype()] == [q.dtype(); 2];
        assert!(fits, "attention: queries {q:?}, keys {k:?} and values {v:?} do not fit");
        let (batch, heads, queries, size) = (q.size(0), q.size(1), q.size(2), q.size(3));

        let rate = options.dropout as f32;
        assert!((0.0..1.0).contains(&rate), "attention: the dropout rate {rate} is not in 0..1");
        let scale = options.checked_scale(heads, size);
        if let Some(mask) = &options.mask {
            let scores = [batch, heads, queries, k.size(2)];
            let fits = mask.dtype() == DType::Bool && mask.expands_to(&scores);
            assert!(fits, "attention: the mask must be bool and fit {scores:?}, not {mask:?}");
        }
        let ranges = options.key_ranges(&q, k.size(2));
        let settings = library::AttentionOptions {
            causal: options.causal && ranges.is_none(),
            masked: options.mask.is_some(),
            ranged: ranges.is_some(),
            capped: options.soft_cap.is_some(),
            has_sinks: options.sinks.is_some(),
            dropout_bits: rate.abs().to_bits(),
        };
        let slot = |value: f64| Tensor::slot(Literal::float(value as f32), self.device());
        let argument = |role| match role {
            Role::Queries => Some(q.clone()),
            Role::Keys => Some(k.clone()),
            Role::Values => Some(v.clone()),
            Role::Scale => Some(slot(scale)),
            Role::DropoutKey => Some(self.device().next_random_key()),
            Role::Mask => options.mask.clone(),
            Role::Ranges => ranges.clone(),
            Role::Cap => options.soft_cap.map(slot),
            Role::Sinks => {
                options.sinks.as_ref().map(|it| it.to(DType::F32).reshape([heads, 1, 1]))
            }
            _ => unreachable!("attention takes no {role:?}"),
        };
        let args = Vec::from_iter(settings.arguments().into_iter().filter_map(argument));
        let (op, shape) = (Op::Attention(settings), smallvec![batch, queries, heads, size]);
        let results = Tensor::record_only(op, &Vec::from_iter(&args), shape, q.dtype());
        results.part(0, results.shape(), q.dtype()).transpose(1, 2)
    }

    /// Rotary positions: turns each pair of elements `i` and `i + size / 2` of the last dimension by
    /// an angle. `cos` and `sin` broadcast to this shape with half the last dimension.
    #[track_caller]
    pub fn rope(&self, cos: &Tensor, sin: &Tensor) -> Tensor {
        self.check_float("rope");
        let (size, last) = (self.size(-1), self.rank() - 1);
        let half = self.shape_with(last, size / 2);
        let fits = size.is_multiple_of(2) && cos.expands_to(&half) && sin.expands_to(&half);
        assert!(fits, "rope: {self:?} does not fit the angles {cos:?} and {sin:?}");
        let halves = self.split(&[size / 2; 2], last);
        let [a, b, cos, sin] = [&halves[0], &halves[1], cos, sin].map(|x| x.to(DType::F32));
        let turned = [&a * &cos - &b * &sin, &b * &cos + &a * &sin];
        Tensor::cat(&turned.map(|half| half.to(self.dtype())), last)
    }
}
