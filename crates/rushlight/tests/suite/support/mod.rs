//! What the tests share.

mod check;
mod compare;
mod rng;

use std::fs;
use std::path::Path;

use rushlight::prelude::*;
use rushlight::{Result, testing};

pub use self::check::{Inputs, check};
pub use self::compare::{Tolerance, Values};
pub use self::rng::Rng;

/// Runs `test` on the oracle and on each device, naming the device in the captured output.
pub fn on_every_device(mut test: impl FnMut(&Device)) {
    for device in [testing::oracle()].into_iter().chain(testing::devices()) {
        println!("on {device}");
        test(&device);
    }
}

pub fn floats(values: &[f32], shape: impl AsRef<[usize]>, device: &Device) -> Tensor {
    Tensor::from_vec(values.to_vec(), shape, device)
}

pub fn integers(values: &[i64], shape: impl AsRef<[usize]>, device: &Device) -> Tensor {
    Tensor::from_vec(values.to_vec(), shape, device)
}

pub fn parameter(values: &[f32], shape: impl AsRef<[usize]>, device: &Device) -> Parameter {
    Parameter::new(&floats(values, shape, device)).unwrap()
}

/// The gradient of the sum of `output` by each of `parameters`.
#[track_caller]
pub fn gradients_of<const N: usize>(output: &Tensor, parameters: [&Parameter; N]) -> [Tensor; N] {
    let gradients = output.sum().backward();
    parameters.map(|parameter| gradients.get(parameter).expect("it has a gradient").clone())
}

/// Asserts that each element is within 1e-5 of what is expected, or is the same infinity or NaN.
#[track_caller]
pub fn assert_close(tensor: &Tensor, expected: &[f32]) {
    let actual = tensor.to_vec::<f32>().unwrap();
    let agree =
        |(a, e): (&f32, &f32)| a == e || (a - e).abs() <= 1e-5 || (a.is_nan() && e.is_nan());
    let fits = actual.len() == expected.len() && actual.iter().zip(expected).all(agree);
    assert!(fits, "{tensor:?} is {actual:?}, not {expected:?}");
}

#[track_caller]
pub fn assert_exact(tensor: &Tensor, expected: &[f32]) {
    assert_eq!(tensor.to_vec::<f32>().unwrap(), expected, "{tensor:?}");
}

#[track_caller]
pub fn assert_integers(tensor: &Tensor, expected: &[i64]) {
    assert_eq!(tensor.to_vec::<i64>().unwrap(), expected, "{tensor:?}");
}

/// Asserts that every element is within `tolerance` of `expected`.
#[track_caller]
pub fn assert_all(tensor: &Tensor, expected: f32, tolerance: f32) {
    let values = tensor.to_vec::<f32>().unwrap();
    assert!(!values.is_empty(), "{tensor:?} is empty");
    for (position, value) in values.into_iter().enumerate() {
        let fits = (value - expected).abs() <= tolerance;
        assert!(fits, "element {position} of {tensor:?} is {value}, not {expected}");
    }
}

#[track_caller]
pub fn assert_error<T>(result: Result<T>, pieces: &[&str]) {
    let Err(error) = result else { panic!("expected an error about {pieces:?}") };
    let message = error.to_string();
    assert!(
        pieces.iter().all(|piece| message.contains(piece)),
        "{message:?} lacks one of {pieces:?}"
    );
}

/// The names in `folder`, sorted.
pub fn file_names(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name());
    let mut names: Vec<String> = entries.map(|name| name.into_string().unwrap()).collect();
    names.sort();
    names
}

/// The length of the difference, as a share of that of `expected`.
pub fn relative_error(actual: &Tensor, expected: &Tensor) -> f32 {
    let (actual, expected) = (actual.to(DType::F32), expected.to(DType::F32));
    let error = (actual - &expected).square().sum() / expected.square().sum();
    error.item::<f32>().unwrap().sqrt()
}

/// The GPUs among the tests' devices, for work that only they do differently from the CPU.
pub fn cuda_devices() -> impl Iterator<Item = rushlight::Device> {
    rushlight::testing::devices().into_iter().filter(|device| device.info().backend() == "cuda")
}
