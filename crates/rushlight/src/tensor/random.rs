//! Random draws that are made of uniform ones. All but keyed ones come from the device's seeded sequence.

use std::ops::Range;

use rushlight_ir::graph::Op;

use crate::{DType, Device, Tensor};

/// Three uniform draws of this many bits fill an `i64` up to its sign.
const BITS_PER_DRAW: i32 = 21;

impl Tensor {
    /// [`Tensor::randn`] in this tensor's shape and type.
    #[track_caller]
    pub fn randn_like(&self) -> Tensor {
        self.check_float("randn_like");
        Tensor::randn(self.shape(), self.device()).to(self.dtype())
    }

    /// A new last dimension of `count` uniform `f32` draws from `0..1` for each of these `i64` keys.
    /// The draws follow from their key alone, which should itself be random in all its bits.
    #[track_caller]
    pub fn rand_from_keys(&self, count: usize) -> Tensor {
        assert!(self.dtype() == DType::I64, "rand_from_keys: the keys must be i64, not {self:?}");
        let mut shape = self.own_shape();
        shape.push(count);
        Tensor::record(Op::Random, &[self], shape, DType::F32)
    }

    /// `i64` numbers drawn uniformly from `range`.
    #[track_caller]
    pub fn randint(range: Range<i64>, shape: impl AsRef<[usize]>, device: &Device) -> Tensor {
        let Some(count @ 1..) = range.end.checked_sub(range.start) else {
            panic!("randint: the range {range:?} is empty, or longer than an i64 can count");
        };
        random_bits(shape.as_ref(), device).remainder(count) + range.start
    }

    /// The `i64` numbers `0..count` in a random order.
    #[track_caller]
    pub fn randperm(count: usize, device: &Device) -> Tensor {
        random_bits(&[count], device).argsort(0, false)
    }

    /// 1 with the probability that each element gives, and otherwise 0.
    #[track_caller]
    pub fn bernoulli(&self) -> Tensor {
        self.check_float("bernoulli");
        Tensor::rand(self.shape(), self.device()).lt(self.to(DType::F32)).to(self.dtype())
    }

    /// `count` `i64` positions in the last dimension, drawn in proportion to these weights. A
    /// weight of 0 is drawn only when no other is left. A row of zeros, or one with a weight that is
    /// negative or not finite, fails the next read as the index -1.
    ///
    /// With `replacement`, the work is `count` times the number of weights.
    #[track_caller]
    pub fn multinomial(&self, count: usize, replacement: bool) -> Tensor {
        self.check_float("multinomial");
        let (size, last) = (self.size(-1), self.rank() - 1);
        let fits = size > 0 && (replacement || count <= size);
        assert!(fits, "multinomial: cannot draw {count} from each row of {:?}", self.shape());
        let mut weights = self.to(DType::F32);
        let zero = weights.constant(0.0);
        let is_sound = (weights.is_finite() & weights.ge(&zero)).all_dim(-1, true)
            & weights.gt(&zero).any_dim(-1, true);
        if replacement {
            let rows = weights.unsqueeze(last);
            weights = rows.expand(rows.shape_with(last, count));
        }
        // A race: each position waits an exponential time, at a rate of its weight.
        let draws = Tensor::rand(weights.shape(), self.device());
        // A device's logarithm may give 0 for a draw just below 1.
        let waits = (-draws.log()).maximum(draws.constant(1e-9));
        let speeds = weights.gt(draws.constant(0.0)).select(&weights / waits, draws.constant(-1.0));
        let drawn =
            if replacement { speeds.argmax(-1, false) } else { speeds.topk(count, -1, true).1 };
        is_sound.select(&drawn, drawn.constant(-1.0)).checked_below(size)
    }
}

/// Numbers drawn uniformly from all `i64`s that are not negative.
#[track_caller]
fn random_bits(shape: &[usize], device: &Device) -> Tensor {
    let scale = 2f64.powi(BITS_PER_DRAW);
    let mut bits = Tensor::zeros([], DType::I64, device);
    for _ in 0..3 {
        let draw = Tensor::rand(shape, device);
        bits = &bits * bits.constant(scale) + (&draw * draw.constant(scale)).to(DType::I64);
    }
    bits
}
