//! Rushlight's wgpu back end: it runs a plan on Vulkan, Metal, DX12, OpenGL or a browser's WebGPU.
//!
//! This crate is internal. Its API changes without notice; depend on `rushlight` instead.

pub mod adapters;
mod capabilities;
mod device;
mod markers;
mod memory;
mod pipelines;
mod polling;
mod program;
mod queue;
mod shaders;
mod shared;
mod timestamps;
mod transfer;
#[cfg(feature = "testing")]
mod translate;
mod trials;

pub use device::{device_descriptor, open};
pub use wgpu;
