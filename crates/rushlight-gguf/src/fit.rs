//! Finds the even grid that lies closest to a few numbers.
//!
//! A grid that just spans them wastes its levels on the outermost one. So several widths are tried side
//! by side, and the levels that each gives are fitted to the numbers by least squares. Large numbers
//! count for more there, since a model depends more on them.

use std::array::from_fn;

const TRIES: usize = 16;
type Tries = [f32; TRIES];

/// `f32::round` is a call on older x86, which would keep loops from being vectorized. Adding this
/// leaves no bits for a fraction.
const WHOLE: f32 = 12_582_912.0;

/// The whole number from `least` to `most` that is nearest to `value`.
#[inline]
pub(crate) fn level(value: f32, least: f32, most: f32) -> f32 {
    (value.clamp(least, most) + WHOLE) - WHOLE
}

pub(crate) fn ratio(above: f32, below: f32) -> f32 {
    let quotient = above / below;
    if quotient.is_finite() { quotient } else { 0.0 }
}

/// The one of largest size, with its sign.
pub(crate) fn extreme(values: &[f32]) -> f32 {
    values.iter().fold(0.0, |most, &value| if value.abs() > most.abs() { value } else { most })
}

/// How much the error of each counts.
pub(crate) fn importance<const N: usize>(values: &[f32; N]) -> [f32; N] {
    let typical = (values.iter().map(|it| it * it).sum::<f32>() / N as f32).sqrt();
    values.map(|value| 1.0 + ratio(value.abs(), typical))
}

/// How many levels more than the grid has each try would need.
fn excess(number: usize) -> f32 {
    (number as f32 - 7.0) / 8.0
}

/// The weighted sums of the levels, of their squares, and of their products with the values.
fn sums(
    values: &[f32],
    weights: &[f32],
    origin: f32,
    densities: Tries,
    range: [f32; 2],
) -> [Tries; 3] {
    let [mut levels, mut squares, mut products] = [[0.0; TRIES]; 3];
    for (&value, &weight) in values.iter().zip(weights) {
        for at in 0..TRIES {
            let level = level((value - origin) * densities[at], range[0], range[1]);
            levels[at] += weight * level;
            squares[at] += weight * level * level;
            products[at] += weight * level * value;
        }
    }
    [levels, squares, products]
}

/// The step of a grid whose levels go from `-half` to `half - 1`.
pub(crate) fn around_zero<const N: usize>(values: &[f32; N], half: f32) -> f32 {
    let outermost = extreme(values);
    let weights = values.map(|value| ratio(value, outermost).powi(2));
    let densities = from_fn(|at| ratio(-half - excess(at), outermost));
    let [_, squares, products] = sums(values, &weights, 0.0, densities, [-half, half - 1.0]);
    let steps: Tries = from_fn(|at| ratio(products[at], squares[at]));
    let gain = |&at: &usize| steps[at] * products[at];
    steps[(0..TRIES).max_by(|one, other| gain(one).total_cmp(&gain(other))).unwrap_or(0)]
}

/// The step of a grid whose levels go from 0 to `most`, and how far below zero it starts.
pub(crate) fn from_below<const N: usize>(values: &[f32; N], most: f32) -> [f32; 2] {
    let low = values.iter().fold(0.0, |low, &value| value.min(low));
    let high = values.iter().fold(low, |high, &value| value.max(high));
    let (weights, densities) =
        (importance(values), from_fn(|at| ratio(most + excess(at), high - low)));
    let [levels, squares, products] = sums(values, &weights, low, densities, [0.0, most]);
    let mass: f32 = weights.iter().sum();
    let total: f32 = weights.iter().zip(values).map(|(weight, value)| weight * value).sum();
    let fitted = (0..TRIES).map(|at| {
        let slope = ratio(
            mass * products[at] - total * levels[at],
            mass * squares[at] - levels[at].powi(2),
        );
        let start = ((total - slope * levels[at]) / mass).min(0.0);
        let step = ratio(products[at] - start * levels[at], squares[at]);
        (step * products[at] + start * total, [step, -start])
    });
    fitted.max_by(|one, other| one.0.total_cmp(&other.0)).map_or([0.0; 2], |(_, grid)| grid)
}
