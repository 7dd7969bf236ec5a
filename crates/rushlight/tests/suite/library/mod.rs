//! Tests of module trees, layers, optimizers and checkpoints.

mod accumulation;
mod batch_norm;
mod checkpoint;
mod layers;
mod loader;
mod memory;
mod modes;
mod optimizers;
mod reference;
mod resume;
mod sequences;
mod state;
mod tree;

use rushlight::nn::{Buffer, Counter, Flag};
use rushlight::prelude::*;
use rushlight::{Result, testing};

use crate::support::{assert_error, file_names, floats, parameter};

/// A module with an entry of every kind.
#[derive(Module)]
struct Tracked {
    layer: Linear,
    mean: Buffer,
    cache: Buffer,
    batches: Counter,
    warm: Flag,
}

impl Tracked {
    fn new(device: &Device) -> Result<Tracked> {
        Ok(Tracked {
            layer: Linear::new(2, 3, device)?,
            mean: Buffer::new(&Tensor::rand([3], device))?,
            cache: Buffer::non_persistent(&Tensor::arange(2, device))?,
            batches: Counter::new(0),
            warm: Flag::new(false),
        })
    }
}

fn on_every_device(test: impl Fn(&Device) -> Result<()>) {
    for device in testing::devices() {
        test(&device).unwrap_or_else(|error| panic!("on {device}: {error}"));
    }
}

/// Gradients that hold `value` in every element of every parameter.
fn uniform_gradients(model: &impl Module, value: f32) -> Gradients {
    let mut gradients = Gradients::new();
    for (_, p) in model.named_parameters().unwrap() {
        gradients.insert(&p, Tensor::full(p.shape(), value, p.dtype(), &p.device()));
    }
    gradients
}

fn names<T>(listing: Vec<(String, T)>) -> Vec<String> {
    listing.into_iter().map(|(name, _)| name).collect()
}

#[track_caller]
fn assert_within(tolerance: f32, actual: &[f32], expected: &[f32]) {
    let all_close = actual.iter().zip(expected).all(|(a, e)| (a - e).abs() <= tolerance);
    assert!(actual.len() == expected.len() && all_close, "{actual:?} is not {expected:?}");
}

#[track_caller]
fn assert_values(actual: &Tensor, expected: &[f32]) {
    assert_within(1e-5, &actual.to(DType::F32).to_vec().unwrap(), expected);
}
