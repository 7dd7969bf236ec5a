//! Every op and its gradient.
//!
//! Each case costs a few CUDA compilations, so ops that share code paths share their awkward
//! shapes: not every op meets every shape in every type.

mod activations;
mod arranging;
mod attention;
mod attention_long;
mod attention_ranges;
mod decoding;
mod delta;
mod elementwise;
mod functions;
mod grouped;
mod images;
mod indexing;
mod matmul;
mod ordering;
mod reductions;
mod statistics;
#[cfg(feature = "wgpu")]
mod tensor_cores;
mod views;

use rushlight::DType;

const FLOATS: [DType; 3] = [DType::F32, DType::BF16, DType::F16];
const INTEGERS: [DType; 4] = [DType::I64, DType::I32, DType::U32, DType::U8];

/// A vocabulary's width: long, and divisible by no vector length.
const WIDE: usize = 50_257;
