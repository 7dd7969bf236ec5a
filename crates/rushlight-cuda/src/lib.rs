//! Rushlight's CUDA back end: it runs a plan on an NVIDIA GPU.
//!
//! This crate is internal. Its API changes without notice; depend on `rushlight` instead.
