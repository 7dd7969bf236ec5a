//! Rushlight's compiler: it turns a recorded [`Graph`] into a [`Plan`] that a [`Backend`] runs.
//!
//! This crate is internal. Its API changes without notice; depend on `rushlight` instead.

#![forbid(unsafe_code)]

pub mod backend;
pub mod convolution;
pub mod custom;
pub mod dry;
pub mod dtype;
pub mod graph;
pub mod kernel;
pub mod layout;
pub mod library;
mod narrowing;
pub mod ops;
#[cfg(feature = "testing")]
pub mod oracle;
mod passes;
mod place;
pub mod plan;
mod print;
pub mod random;
pub mod slice;
pub mod streams;

pub use backend::{Backend, Error, Result, Target};
pub use dtype::{Class, DType, Literal};
pub use graph::Graph;
pub use passes::{compile, lanes, smallest_offloaded};
pub use plan::Plan;
