//! Reductions of short runs, in an order that depends on nothing but their length.

use crate::math::Math;

/// How many partial results a reduction keeps: enough to hide the latency of a vector addition.
const LANES: usize = 32;

/// Combines `values` in interleaved lanes, and then the lanes pairwise.
#[inline(always)]
pub fn fold<T: Copy>(values: &[T], identity: T, combine: impl Fn(T, T) -> T) -> T {
    let (chunks, rest) = values.as_chunks::<LANES>();
    let mut result = identity;
    if let Some((first, others)) = chunks.split_first() {
        let mut lanes = *first;
        for chunk in others {
            for lane in 0..LANES {
                lanes[lane] = combine(lanes[lane], chunk[lane]);
            }
        }
        result = merge(lanes, &combine);
    }
    for &value in rest {
        result = combine(result, value);
    }
    result
}

#[inline(always)]
fn merge<T: Copy, const N: usize>(lanes: [T; N], combine: impl Fn(T, T) -> T) -> T {
    // Left visible, the narrowing tree leads the vectorizer to use narrow vectors in the loop above.
    let mut lanes = std::hint::black_box(lanes);
    // Each round combines the upper half of the lanes that are left into the lower half.
    for level in (0..N.ilog2()).rev() {
        for lane in 0..1 << level {
            lanes[lane] = combine(lanes[lane], lanes[lane + (1 << level)]);
        }
    }
    lanes[0]
}

/// The sum of the products of `a` and `b`, which are equally long.
#[inline(always)]
pub fn dot(math: Math, a: &[f32], b: &[f32]) -> f32 {
    const WIDTH: usize = 16;
    assert_eq!(a.len(), b.len());
    let ((a_chunks, a_rest), (b_chunks, b_rest)) = (a.as_chunks::<WIDTH>(), b.as_chunks::<WIDTH>());
    let mut lanes = [0.0; WIDTH];
    for (a, b) in a_chunks.iter().zip(b_chunks) {
        for lane in 0..WIDTH {
            lanes[lane] = math.mul_add(a[lane], b[lane], lanes[lane]);
        }
    }
    let mut sum = merge(lanes, |a, b| a + b);
    for (&a, &b) in a_rest.iter().zip(b_rest) {
        sum = math.mul_add(a, b, sum);
    }
    sum
}

/// The larger value, or NaN if either is.
#[inline(always)]
#[allow(clippy::eq_op, reason = "this is the test for NaN that any type has")]
pub fn larger<T: PartialOrd>(a: T, b: T) -> T {
    if (a > b) | (a != a) { a } else { b }
}

/// The smaller value, or NaN if either is.
#[inline(always)]
#[allow(clippy::eq_op, reason = "this is the test for NaN that any type has")]
pub fn smaller<T: PartialOrd>(a: T, b: T) -> T {
    if (a < b) | (a != a) { a } else { b }
}
