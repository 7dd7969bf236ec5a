//! Activations, and other element-wise functions that are formulas over the primitive ones.

use std::f64::consts::LOG2_E;

use super::formula::Formula;
use crate::{Dim, Tensor};

macro_rules! formulas {
    ($($(#[$doc:meta])* $name:ident($x:ident $(, $setting:ident)?) => $formula:expr;)+) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $name(&self $(, $setting: f64)?) -> Tensor {
            let (formula, $x) = Formula::of(stringify!($name), self);
            formula.gives($formula)
        }
    )+};
}

impl Tensor {
    formulas! {
        /// `x * sigmoid(x)`.
        silu(x) => &x * x.sigmoid();
        /// The negative elements times `slope`.
        leaky_relu(x, slope) => x.gt(x.constant(0.0)).select(&x, &x * slope);
        /// `alpha * (exp(x) - 1)` in place of the negative elements.
        elu(x, alpha) => {
            let is_positive = x.gt(x.constant(0.0));
            is_positive.select(&x, is_positive.select(x.constant(0.0), &x).expm1() * alpha)
        };
        /// `log(1 + exp(x))`, without overflow.
        softplus(x) => {
            let is_positive = x.gt(x.constant(0.0));
            is_positive.select(&x, x.constant(0.0)) + is_positive.select(-&x, &x).exp().log1p()
        };
        /// The logarithm of [`Tensor::sigmoid`], without its underflow.
        log_sigmoid(x) => -(-x).softplus();
        /// `x * tanh(softplus(x))`.
        mish(x) => &x * x.softplus().tanh();
        /// Each element brought into `0..=6`.
        relu6(x) => x.ge(x.constant(6.0)).select(x.constant(6.0), x.relu());
        /// `relu6(x + 3) / 6`.
        hardsigmoid(x) => (&x + x.constant(3.0)).relu6() / x.constant(6.0);
        /// `x * hardsigmoid(x)`.
        hardswish(x) => &x * x.hardsigmoid();
        /// `log(1 + x)`, with all its digits near 0.
        log1p(x) => {
            let is_small = x.abs().lt(x.constant(0.25));
            let small = is_small.select(&x, x.constant(0.0));
            // The series of 2 atanh(s), where 1 + x = (1 + s) / (1 - s).
            let s = &small / (&small + x.constant(2.0));
            let series = s.square().polynomial(&[2.0, 2.0 / 3.0, 2.0 / 5.0, 2.0 / 7.0, 2.0 / 9.0]);
            is_small.select(s * series, (&x + x.constant(1.0)).log())
        };
        /// `exp(x) - 1`, with all its digits near 0.
        expm1(x) => {
            let is_small = x.abs().lt(x.constant(0.25));
            let small = is_small.select(&x, x.constant(0.0));
            let factorials = [1.0, 2.0, 6.0, 24.0, 120.0, 720.0, 5040.0];
            let series = small.polynomial(&factorials.map(f64::recip));
            is_small.select(small * series, x.exp() - x.constant(1.0))
        };
        /// The logarithm to base 2.
        log2(x) => x.log() * x.constant(LOG2_E);
        /// The tangent.
        tan(x) => x.sin() / x.cos();
        /// One over each element.
        reciprocal(x) => x.constant(1.0) / &x;
        /// The least whole number that is not below each element.
        ceil(x) => -(-x).floor();
        /// Each element without its fraction.
        trunc(x) => x.lt(x.constant(0.0)).select(x.ceil(), x.floor());
        /// The nearest whole number. A half goes to the even one.
        round(x) => {
            let (below, half) = (x.floor(), x.constant(0.5));
            let (fraction, halved) = (&x - &below, &below * &half);
            let goes_up = fraction.gt(&half) | (fraction.eq(&half) & halved.ne(halved.floor()));
            goes_up.select(&below + x.constant(1.0), &below)
        };
        /// -1, 0 or 1. NaN gives 0.
        sign(x) => {
            let zero = x.constant(0.0);
            // Through `floor`, so that the gradient is zero and not missing.
            let otherwise = x.eq(&zero).select(x.floor(), &zero);
            let unless_positive = x.lt(&zero).select(x.constant(-1.0), otherwise);
            x.gt(&zero).select(x.constant(1.0), unless_positive)
        };
    }

    /// The first half along `dim`, times the sigmoid of the second.
    #[track_caller]
    pub fn glu(&self, dim: impl Dim) -> Tensor {
        let (formula, x) = Formula::of("glu", self);
        let halves = x.chunk(2, dim);
        formula.gives(&halves[0] * halves[1].sigmoid())
    }

    /// Where the elements are NaN.
    #[track_caller]
    pub fn is_nan(&self) -> Tensor {
        self.ne(self)
    }

    /// The polynomial with these coefficients, lowest power first.
    #[track_caller]
    fn polynomial(&self, coefficients: &[f64]) -> Tensor {
        let (&highest, lower) = coefficients.split_last().expect("there is a coefficient");
        let mut sum = self.constant(highest);
        for &coefficient in lower.iter().rev() {
            sum = sum * self + self.constant(coefficient);
        }
        sum
    }
}
