//! First values for parameters, drawn from the device's seeded sequence.
//!
//! Each function gives an `f32` tensor, for [`Parameter::new`] or for
//! [`load`](crate::Variable::load) into a layer's own parameter. A weight is
//! `[outputs, inputs, kernel..]`, as in PyTorch.
//!
//! ```
//! use rushlight::nn::init;
//! # use rushlight::prelude::*;
//!
//! # let device = Device::cpu()?;
//! let layer = Linear::new(64, 32, &device)?;
//! layer.weight().load(&init::xavier_uniform(layer.weight().shape(), 1.0, &device))?;
//! # Ok::<(), rushlight::Error>(())
//! ```

use std::f64::consts::FRAC_1_SQRT_2;
use std::ops::Range;

use crate::{DType, Device, Parameter, Result, Tensor};

/// The gain for a layer that ReLU follows.
pub const RELU_GAIN: f64 = std::f64::consts::SQRT_2;

/// The gain for a layer that tanh follows.
pub const TANH_GAIN: f64 = 5.0 / 3.0;

/// A normal distribution has less than one uniform draw's worth beyond this many deviations.
const FURTHEST_DEVIATION: f64 = 5.5;
/// Enough halvings of that range to reach the last digit of an f32.
const HALVINGS: usize = 24;

/// Uniform within `range`.
#[track_caller]
pub fn uniform(shape: impl AsRef<[usize]>, range: Range<f64>, device: &Device) -> Tensor {
    Tensor::rand(shape, device) * (range.end - range.start) + range.start
}

/// Normal around 0.
#[track_caller]
pub fn normal(shape: impl AsRef<[usize]>, std: f64, device: &Device) -> Tensor {
    Tensor::randn(shape, device) * std
}

/// [`normal`], given that the values lie in `range`.
///
/// # Panics
/// If next to none of them do.
#[track_caller]
pub fn trunc_normal(
    shape: impl AsRef<[usize]>,
    std: f64,
    range: Range<f64>,
    device: &Device,
) -> Tensor {
    let [low, high] = [range.start, range.end]
        .map(|bound| (bound / std).clamp(-FURTHEST_DEVIATION, FURTHEST_DEVIATION) * FRAC_1_SQRT_2);
    assert!(low < high, "a normal with the deviation {std} has nothing in {range:?}");
    let mut found = Tensor::full([], low, DType::F32, device);
    let mut width = Tensor::full([], high - low, DType::F32, device);
    // Inverts the error function at a uniform draw, by bisection.
    let wanted = found.erf().lerp(&(&found + &width).erf(), Tensor::rand(shape, device));
    for _ in 0..HALVINGS {
        width = &width * width.constant(0.5);
        let middle = &found + &width;
        found = middle.erf().le(&wanted).select(middle, found);
    }
    (found * (std / FRAC_1_SQRT_2)).clamp(range.start, range.end)
}

/// Uniform with the deviation `gain * √(2 / (fan in + fan out))`.
#[track_caller]
pub fn xavier_uniform(shape: impl AsRef<[usize]>, gain: f64, device: &Device) -> Tensor {
    let [inputs, outputs] = fans(shape.as_ref());
    uniform_with_std(shape, gain * (2.0 / (inputs + outputs)).sqrt(), device)
}

/// Normal with the deviation `gain * √(2 / (fan in + fan out))`.
#[track_caller]
pub fn xavier_normal(shape: impl AsRef<[usize]>, gain: f64, device: &Device) -> Tensor {
    let [inputs, outputs] = fans(shape.as_ref());
    normal(shape, gain * (2.0 / (inputs + outputs)).sqrt(), device)
}

/// Uniform with the deviation `gain / √(fan in)`.
#[track_caller]
pub fn kaiming_uniform(shape: impl AsRef<[usize]>, gain: f64, device: &Device) -> Tensor {
    let [inputs, _] = fans(shape.as_ref());
    uniform_with_std(shape, gain / inputs.sqrt(), device)
}

/// Normal with the deviation `gain / √(fan in)`.
#[track_caller]
pub fn kaiming_normal(shape: impl AsRef<[usize]>, gain: f64, device: &Device) -> Tensor {
    let [inputs, _] = fans(shape.as_ref());
    normal(shape, gain / inputs.sqrt(), device)
}

/// `gain` times a random matrix of `[outputs, all the rest]` with orthonormal rows, or columns if
/// those are fewer. It is computed on the host.
#[track_caller]
pub fn orthogonal(shape: impl AsRef<[usize]>, gain: f64, device: &Device) -> Result<Tensor> {
    let shape = shape.as_ref();
    fans(shape);
    let (rows, cols) = (shape[0], shape[1..].iter().product::<usize>());
    let (count, length) = (rows.min(cols), rows.max(cols));
    let draws = Tensor::randn([count, length], device).to_vec::<f32>()?;
    let mut vectors: Vec<f64> = draws.into_iter().map(f64::from).collect();
    let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
    for number in 0..count {
        let (own, later) = vectors[number * length..].split_at_mut(length);
        let norm = dot(own, own).sqrt();
        own.iter_mut().for_each(|element| *element /= norm);
        for other in later.chunks_mut(length) {
            let shared = dot(own, other);
            other.iter_mut().zip(&*own).for_each(|(element, own)| *element -= shared * own);
        }
    }
    let values = vectors.into_iter().map(|element| (element * gain) as f32).collect();
    let matrix = Tensor::from_vec(values, [count, length], device);
    Ok(if rows > cols { matrix.t() } else { matrix }.reshape(shape))
}

/// A layer's parameter as PyTorch draws it: uniform within `±1/√fan_in`.
pub(super) fn fan_in_parameter(
    shape: &[usize],
    fan_in: usize,
    device: &Device,
) -> Result<Parameter> {
    let bound = if fan_in == 0 { 0.0 } else { (fan_in as f64).sqrt().recip() };
    Parameter::new(&(Tensor::rand(shape, device) * (2.0 * bound) - bound))
}

#[track_caller]
fn uniform_with_std(shape: impl AsRef<[usize]>, std: f64, device: &Device) -> Tensor {
    let bound = std * 3f64.sqrt();
    uniform(shape, -bound..bound, device)
}

/// How many inputs each output sees, and the reverse.
#[track_caller]
fn fans(shape: &[usize]) -> [f64; 2] {
    let [outputs, inputs, kernel @ ..] = shape else {
        panic!("a weight is [outputs, inputs, ..], not {shape:?}");
    };
    [inputs, outputs].map(|count| (count * kernel.iter().product::<usize>()) as f64)
}
