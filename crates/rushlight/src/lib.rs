//! Lazy tensors, autograd, layers and optimizers for CUDA, wgpu and the CPU.
//!
//! Operations only record. When a [`Device::step`] ends or a tensor is read, the recorded graph is
//! compiled, or found in a cache of plans, and run.
//!
//! ```
//! use rushlight::prelude::*;
//!
//! let device = Device::cpu()?;
//! let weight = Parameter::new(&Tensor::zeros([2], DType::F32, &device))?;
//! let target = Tensor::from_vec(vec![3.0f32, -1.0], [2], &device);
//! for _ in 0..50 {
//!     device.step(|| {
//!         let gradients = (weight.tensor() - &target).square().sum().backward();
//!         weight.assign(&(weight.tensor() - gradients.get(&weight).unwrap() * 0.25));
//!     })?;
//! }
//! assert_eq!(weight.tensor().to_vec::<f32>()?, [3.0, -1.0]);
//! # Ok::<(), rushlight::Error>(())
//! ```
//!
//! A mistake in the calling code (shapes, types, mixed devices) panics where it is recorded.
//! Everything else (memory, drivers, an index out of range) is an [`Error`].

#![deny(unsafe_code)]

// Lets `#[derive(Module)]` name this crate from inside it.
extern crate self as rushlight;

mod autograd;
pub mod checkpoint;
#[cfg(not(target_family = "wasm"))]
pub mod comm;
pub mod data;
mod device;
mod dtype;
mod engine;
mod error;
mod files;
mod four_bit;
mod kernel;
pub mod nn;
pub mod optim;
pub mod profile;
mod scope;
mod sharding;
mod stream;
mod sync;
mod tensor;
#[cfg(feature = "testing")]
#[doc(hidden)]
pub mod testing;
mod variable;

pub use autograd::{Gradients, custom_gradient, recompute, recompute_around_attention};
#[cfg(feature = "wgpu")]
pub use device::WgpuHandles;
pub use device::{
    Device, DeviceInfo, Draft, PlannedStep, RandomState, RepeatedStep, Stats, StepOutput,
};
pub use dtype::{DType, Element};
pub use error::{Error, ErrorKind, Result};
pub use four_bit::{BlockScales, FourBit};
pub use kernel::Kernel;
#[doc(hidden)]
pub use rushlight_ir::backend::ASSUMED_MEMORY_BYTES;
/// The version of wgpu that [`Device::from_wgpu`] and [`WgpuHandles`] use.
#[cfg(feature = "wgpu")]
#[doc(no_inline)]
pub use rushlight_wgpu::wgpu;
pub use scope::{autocast, autocast_fp8, no_grad, on_host};
pub use sharding::{Sharding, sharded};
pub use stream::{Event, Stream, TimedEvent};
pub use tensor::{AttentionOptions, Dim, IGNORED_LABEL, Operand, Readback, Tensor};
pub use tensor::{ConvOptions, Interpolation, PerAxis, PoolOptions};
pub use tensor::{CrossEntropyOptions, DeltaRule, Dims, Groups, Padding, Reduction, Span, Spans};
pub use variable::{Parameter, Variable, VariableId};

/// The names that most programs use.
pub mod prelude {
    pub use crate::nn::{BatchNorm, Conv2d};
    pub use crate::nn::{Dropout, Embedding, LayerNorm, Linear, Module, Stateful};
    pub use crate::optim::{Accumulator, Adam, AdamW, Group, Muon, Schedule, Sgd};
    pub use crate::{AttentionOptions, DType, Device, Gradients, Parameter, Tensor, Variable};
    pub use crate::{ConvOptions, PoolOptions};
    pub use crate::{Padding, Reduction, autocast, no_grad, recompute};
}

#[cfg(doctest)]
#[doc = include_str!("../../../README.md")]
struct ReadmeExamples;
