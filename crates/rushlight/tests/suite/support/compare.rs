//! Tensors on the host, and how far two of them may differ.

use rushlight::prelude::*;

#[derive(Clone, Debug, PartialEq)]
pub struct Values {
    shape: Vec<usize>,
    dtype: DType,
    floats: Vec<f32>,
    integers: Vec<i64>,
}

/// The error allowed in a float. Integers, infinities and NaN must always match.
#[derive(Clone, Copy, Debug)]
pub enum Tolerance {
    /// This share of the element's size plus the mean size of all, since sums cancel.
    Relative(f32),
    /// This share of the largest element's size.
    OfLargest(f32),
    Absolute(f32),
}

impl Tolerance {
    /// A few roundings in a 16-bit type; in f32, the error of a sum of many thousand terms.
    pub fn of(dtype: DType) -> Tolerance {
        Tolerance::Relative(match dtype {
            DType::BF16 => 1.0 / 64.0,
            DType::F16 => 1.0 / 512.0,
            _ => 3e-5,
        })
    }
}

impl Values {
    pub fn read(tensor: &Tensor) -> Values {
        let (shape, dtype) = (tensor.shape().to_vec(), tensor.dtype());
        let (mut floats, mut integers) = (Vec::new(), Vec::new());
        match dtype {
            DType::Bool => integers.extend(tensor.to_bytes().unwrap().into_iter().map(i64::from)),
            _ if dtype.is_float() => floats = tensor.to_vec().unwrap(),
            _ => integers = tensor.to_vec().unwrap(),
        }
        Values { shape, dtype, floats, integers }
    }

    /// The size of the largest finite element.
    pub fn largest(&self) -> f32 {
        let integers = self.integers.iter().map(|&integer| (integer as f32).abs());
        self.finite_sizes().chain(integers).fold(0.0, f32::max)
    }

    fn finite_sizes(&self) -> impl Iterator<Item = f32> {
        self.floats.iter().map(|float| float.abs()).filter(|size| size.is_finite())
    }

    /// How these differ from `expected`, if by more than `tolerance`.
    pub fn difference(&self, expected: &Values, tolerance: Tolerance) -> Option<String> {
        assert_eq!((&self.shape, self.dtype), (&expected.shape, expected.dtype));
        let (share, floor) = match tolerance {
            Tolerance::Relative(share) => {
                let sum: f64 = expected.finite_sizes().map(f64::from).sum();
                (share, share * (sum / expected.floats.len() as f64) as f32)
            }
            Tolerance::OfLargest(share) => (0.0, share * expected.largest()),
            Tolerance::Absolute(error) => (0.0, error),
        };
        // Near zero, f16 has steps of a fixed size.
        let floor = if self.dtype == DType::F16 { floor + 2f32.powi(-24) } else { floor };
        let floats_agree = |a: f32, e: f32| {
            if e.is_finite() {
                (a - e).abs() <= floor + share * e.abs()
            } else {
                a == e || (a.is_nan() && e.is_nan())
            }
        };
        let difference = first_difference(&self.floats, &expected.floats, floats_agree)
            .or_else(|| first_difference(&self.integers, &expected.integers, |a, e| a == e))?;
        Some(format!("{} {:?}: {difference}", self.dtype, self.shape))
    }
}

fn first_difference<T: Copy + std::fmt::Debug>(
    actual: &[T],
    expected: &[T],
    agree: impl Fn(T, T) -> bool,
) -> Option<String> {
    let mut wrong = (0..expected.len()).filter(|&at| !agree(actual[at], expected[at]));
    let first = wrong.next()?;
    let shown = first..expected.len().min(first + 6);
    let (actual, expected) = (&actual[shown.clone()], &expected[shown]);
    Some(format!(
        "{} wrong; from element {first}, {actual:?} should be {expected:?}",
        wrong.count() + 1
    ))
}
