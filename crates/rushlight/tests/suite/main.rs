//! The tests of tensors, gradients and the engine, on every device that the machine has.
//!
//! `RUSHLIGHT_TEST_DEVICES` and `RUSHLIGHT_TEST_REQUIRE` choose the devices: see
//! `rushlight::testing::devices`. `RUSHLIGHT_TEST_SEEDS=0..5000` runs more random graphs.

mod autograd;
mod bounds;
mod comm;
mod devices;
mod epilogues;
mod extending;
mod failures;
mod four_bit;
mod fp8;
mod fused_loss;
mod host_values;
mod kernels;
mod known_values;
mod library;
mod misuse;
mod ops;
mod plan_cache;
mod plans;
mod random_graphs;
mod randomness;
mod rewrites;
mod streams;
mod support;
mod variables;
