//! A softmax that is corrected as each block of scores comes in.

use crate::isa::Isa;
use crate::math::Math;
use crate::reduce::{fold, larger};

/// What a query's softmax has seen so far.
#[derive(Clone, Copy)]
pub struct Softmax {
    highest: f32,
    /// The sum of `exp(score - highest)`.
    sum: f32,
}

impl Softmax {
    pub const EMPTY: Softmax = Softmax { highest: f32::NEG_INFINITY, sum: 0.0 };

    /// Turns `scores` into weights, and returns the factor that brings earlier weights in line.
    #[inline(always)]
    pub fn absorb(&mut self, math: Math, scores: &mut [f32]) -> f32 {
        let highest = larger(self.highest, fold(scores, f32::NEG_INFINITY, larger));
        // While every score is -∞, the weights are 0 and not NaN: a later key may still count.
        let shift = if highest == f32::NEG_INFINITY { 0.0 } else { highest };
        for score in scores.iter_mut() {
            *score = math.exp(*score - shift);
        }
        let correction = math.exp(self.highest - shift);
        *self = Softmax { highest, sum: self.sum * correction + fold(scores, 0.0, |a, b| a + b) };
        correction
    }

    /// Takes in what `other` has seen, and returns the factors that bring the weights of each in line.
    pub fn join(&mut self, math: Math, other: Softmax) -> [f32; 2] {
        let (mut factors, mut both) = ([self.highest, other.highest], Softmax::EMPTY);
        both.absorb(math, &mut factors);
        *self = Softmax { sum: self.sum * factors[0] + other.sum * factors[1], ..both };
        factors
    }

    /// Turns the weighted sum of the values into the query's output, and returns the log-sum-exp.
    pub fn finish(mut self, isa: Isa, sink: Option<f32>, output: &mut [f32]) -> f32 {
        let correction = sink.map_or(1.0, |sink| isa.run(|math| self.absorb(math, &mut [sink])));
        // A query that sees no key keeps its zeros.
        if self.sum != 0.0 {
            output.iter_mut().for_each(|value| *value = *value * correction / self.sum);
        }
        self.highest + self.sum.ln()
    }
}

/// Multiplies the scores by `scale`, and then bounds them by `cap`.
#[inline(always)]
pub fn rescale(math: Math, scores: &mut [f32], scale: f32, cap: Option<f32>) {
    match cap {
        Some(cap) => scores.iter_mut().for_each(|it| *it = cap * math.tanh(*it * (scale / cap))),
        None => scores.iter_mut().for_each(|score| *score *= scale),
    }
}
