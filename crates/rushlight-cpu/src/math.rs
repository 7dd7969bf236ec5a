//! Elementary functions without branches or calls, so that loops over them become vector code.

use std::f32::consts::{FRAC_1_SQRT_2, LOG2_E};
use std::f64::consts::{FRAC_2_PI, FRAC_PI_2, LN_2};

/// Beyond this magnitude, [`Math::sin`] and [`Math::cos`] are not accurate.
pub const LARGEST_ANGLE: f32 = 1_000_000.0;

/// ln 2 in two parts. The first is short enough that its product with any exponent is exact.
const LN_2_HIGH: f32 = 355.0 / 512.0;
const LN_2_LOW: f32 = (LN_2 - LN_2_HIGH as f64) as f32;

/// π/2 in two parts, of which the first has 33 bits.
const QUARTER_TURN_HIGH: f64 = f64::from_bits(FRAC_PI_2.to_bits() & !0xf_ffff);
const QUARTER_TURN_LOW: f64 = (FRAC_PI_2 - QUARTER_TURN_HIGH) + 6.123_233_995_736_766e-17;

/// Adding one of these rounds a small number to an integer, which the sum's low bits then hold.
const ROUNDER: f32 = (3 << 22) as f32;
const WIDE_ROUNDER: f64 = (3u64 << 51) as f64;

/// A least-squares fit of `erf(x) / x - 1` by powers of `x²`, for `x` up to 1.
const ERF_NEAR: [f32; 7] =
    [0.12837917, -0.37612626, 0.11283597, -0.026854329, 0.005189312, -8.018855e-4, 7.8824974e-5];

/// A least-squares fit of `ln erfc(x)` by powers of `x - 1`, for `x` from 1 to 4.
const ERF_FAR: [f32; 7] =
    [-1.8496056, -2.6389654, -0.8431367, -0.041419223, 0.009741133, -0.0017085726, 1.5327828e-4];

/// The arithmetic of one instruction set.
#[derive(Clone, Copy)]
pub struct Math {
    /// Whether there is a fused multiply-add. It is a constant once a loop is inlined.
    pub fused: bool,
}

impl Math {
    /// `a * b + c`.
    #[inline(always)]
    pub fn mul_add(self, a: f32, b: f32, c: f32) -> f32 {
        if self.fused { a.mul_add(b, c) } else { a * b + c }
    }

    /// The polynomial with these coefficients, the constant one first.
    #[inline(always)]
    fn polynomial<const N: usize>(self, x: f32, coefficients: [f32; N]) -> f32 {
        let mut sum = coefficients[N - 1];
        for power in (0..N - 1).rev() {
            sum = self.mul_add(sum, x, coefficients[power]);
        }
        sum
    }

    /// `(n, q)` such that `eˣ = 2ⁿ (1 + q)`.
    #[inline(always)]
    fn split_exp(self, x: f32) -> (i32, f32) {
        let rounded = self.mul_add(x, LOG2_E, ROUNDER);
        let n = rounded - ROUNDER;
        let r = self.mul_add(n, -LN_2_LOW, self.mul_add(n, -LN_2_HIGH, x));
        let series = [0.5, 1.0 / 6.0, 1.0 / 24.0, 1.0 / 120.0, 1.0 / 720.0, 1.0 / 5040.0];
        let exponent = rounded.to_bits().wrapping_sub(ROUNDER.to_bits()) as i32;
        (exponent, self.mul_add(r * r, self.polynomial(r, series), r))
    }

    #[inline(always)]
    pub fn exp(self, x: f32) -> f32 {
        // Masked scores are common, and some processors are slow to underflow.
        let vanishes = x < -104.0;
        let (n, q) = self.split_exp(at_most(if vanishes { 0.0 } else { x }, 89.0));
        // Two factors reach both the subnormal numbers and infinity.
        let first = power_of_two(n >> 1);
        let result = self.mul_add(q, first, first) * power_of_two(n.wrapping_sub(n >> 1));
        if vanishes { 0.0 } else { result }
    }

    #[inline(always)]
    pub fn log(self, x: f32) -> f32 {
        let (normal, shift) = if x < f32::MIN_POSITIVE { (x * 8_388_608.0, 23) } else { (x, 0) };
        // x = 2ⁿ (1 + f), where 1 + f lies between √½ and √2.
        let n = normal.to_bits().wrapping_sub(FRAC_1_SQRT_2.to_bits()) as i32 >> 23;
        let f = f32::from_bits(normal.to_bits().wrapping_sub((n << 23) as u32)) - 1.0;
        let n = n.wrapping_sub(shift) as f32;
        // ln(1 + f) = 2 atanh(s), and 2 s = f - s f.
        let s = f / (2.0 + f);
        let tail = s * s * self.polynomial(s * s, [2.0 / 3.0, 0.4, 2.0 / 7.0, 2.0 / 9.0]);
        let result = self.mul_add(n, LN_2_HIGH, f + self.mul_add(s, tail - f, n * LN_2_LOW));
        let result = if x < f32::INFINITY { result } else { x };
        let result = if x == 0.0 { f32::NEG_INFINITY } else { result };
        if x < 0.0 { f32::NAN } else { result }
    }

    #[inline(always)]
    pub fn tanh(self, x: f32) -> f32 {
        let (n, q) = self.split_exp(2.0 * at_most(x.abs(), 10.0));
        let scale = power_of_two(n);
        let exp_minus_one = self.mul_add(scale, q, scale - 1.0);
        (exp_minus_one / (exp_minus_one + 2.0)).copysign(x)
    }

    #[inline(always)]
    pub fn erf(self, x: f32) -> f32 {
        let size = at_most(x.abs(), 4.0);
        let near = self.mul_add(size, self.polynomial(size * size, ERF_NEAR), size);
        let (n, q) = self.split_exp(self.polynomial(size - 1.0, ERF_FAR));
        let far = self.mul_add(1.0 + q, -power_of_two(n), 1.0);
        (if size < 1.0 { near } else { far }).copysign(x)
    }

    #[inline(always)]
    pub fn sin(self, x: f32) -> f32 {
        if x == 0.0 { x } else { self.shifted_sin(x, 0) }
    }

    #[inline(always)]
    pub fn cos(self, x: f32) -> f32 {
        self.shifted_sin(x, 1)
    }

    /// The sine of `x` plus some quarter turns.
    #[inline(always)]
    fn shifted_sin(self, x: f32, quarters: u32) -> f32 {
        let rounded = f64::from(x) * FRAC_2_PI + WIDE_ROUNDER;
        let n = rounded - WIDE_ROUNDER;
        let r = (f64::from(x) - n * QUARTER_TURN_HIGH - n * QUARTER_TURN_LOW) as f32;
        let odd = [-1.0 / 6.0, 1.0 / 120.0, -1.0 / 5040.0, 1.0 / 362_880.0];
        let even = [1.0, -0.5, 1.0 / 24.0, -1.0 / 720.0, 1.0 / 40320.0, -1.0 / 3_628_800.0];
        let sine = self.mul_add(r * r * r, self.polynomial(r * r, odd), r);
        let cosine = self.polynomial(r * r, even);
        let quadrant = (rounded.to_bits() as u32).wrapping_add(quarters);
        // The four quadrants give sine, cosine, -sine and -cosine.
        let value = if quadrant & 1 == 0 { sine } else { cosine };
        if quadrant & 2 == 0 { value } else { -value }
    }
}

/// Unlike `f32::min`, this keeps a NaN.
#[inline(always)]
fn at_most(x: f32, limit: f32) -> f32 {
    if x > limit { limit } else { x }
}

#[inline(always)]
fn power_of_two(exponent: i32) -> f32 {
    // The exponent has a bias of 127, and lies above the 23 bits of the fraction.
    f32::from_bits((exponent.wrapping_add(127) as u32) << 23)
}
