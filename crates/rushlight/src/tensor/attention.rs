//! Scaled dot-product attention.

use rushlight_ir::Literal;
use rushlight_ir::graph::{self, Op};
use smallvec::smallvec;

use crate::{DType, Tensor};

/// The settings of [`Tensor::attention`].
#[derive(Clone, Debug, Default)]
pub struct AttentionOptions {
    causal: bool,
    dropout: f64,
    scale: Option<f64>,
    mask: Option<Tensor>,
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
        let scale = options.scale.unwrap_or(1.0 / (size as f64).sqrt());
        let mut args = vec![q, k, v, Tensor::slot(Literal::float(scale as f32), self.device())];
        if rate > 0.0 {
            args.push(self.device().next_random_key());
        }
        if let Some(mask) = &options.mask {
            let scores = [batch, heads, queries, keys.size(2)];
            let fits = mask.dtype() == DType::Bool && mask.expands_to(&scores);
            assert!(fits, "attention: the mask must be bool and fit {scores:?}, not {mask:?}");
            args.push(mask.clone());
        }
        let op = Op::Attention(graph::AttentionOptions {
            causal: options.causal,
            masked: options.mask.is_some(),
            dropout_bits: rate.abs().to_bits(),
        });
        let (shape, dtype) = (smallvec![batch, queries, heads, size], args[0].dtype());
        let results = Tensor::record_only(op, &args.iter().collect::<Vec<_>>(), shape, dtype);
        results.part(0, results.shape(), dtype).transpose(1, 2)
    }

    /// One result of an op that has several.
    #[track_caller]
    pub(crate) fn part(&self, position: usize, shape: &[usize], dtype: DType) -> Tensor {
        Tensor::record(Op::Part(position), &[self], shape.into(), dtype)
    }
}
