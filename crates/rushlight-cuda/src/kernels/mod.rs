//! CUDA source for the steps that no library runs.
//!
//! Most sizes and strides are constants in the source, which needs no header.

mod addressing;
pub(crate) mod attention;
mod custom;
pub(crate) mod delta;
mod epilogue;
mod factor_tiles;
mod few_rows;
mod fused;
mod fused_matmul;
mod geometry;
pub(crate) mod grouped;
mod index_add;
mod loss;
mod narrow;
mod passes;
mod precision;
mod put_rows;
mod scalar;
mod sort;
mod values;

use rushlight_ir::backend::Limits;

pub(crate) use custom::custom;
pub(crate) use few_rows::{FewRows, few_rows};
pub(crate) use fused::{fused, most_twins, twins};
pub(crate) use fused_matmul::{fused_matmul, suits_fused_matmul};
pub(crate) use index_add::{index_add, index_add_workspace};
pub(crate) use loss::{BOX_LINES, fused_loss, fused_loss_workspace_bytes, suits_fused_loss};
pub(crate) use narrow::{narrow, narrow_workspace_bytes};
pub(crate) use put_rows::put_rows;
pub(crate) use sort::{sort, sort_workspace};

/// What the generated kernels, cuBLASLt and cuDNN ask of a plan.
pub(crate) const LIMITS: Limits = Limits {
    kernel_operands: 32,
    two_way_columns: 4096,
    column_blocks: 256,
    pitch_alignment: 128,
    attention_alignment: 16,
};

/// What every source starts with.
pub(crate) const MACHINE: &str = include_str!("machine.cuh");
pub(crate) const SCALAR: &str = include_str!("scalar.cuh");
const FP8: &str = include_str!("fp8.cuh");
const VECTOR: &str = concat!(include_str!("fp8.cuh"), include_str!("vector.cuh"));
const PAIR: &str = include_str!("pair.cuh");
const FOUR_BITS: &str = include_str!("four_bits.cuh");
const WARP_PRODUCT: &str = include_str!("warp_product.cuh");
const HOPPER: &str = concat!(include_str!("hopper.cuh"), include_str!("tensor_cores.cuh"));

/// See `machine.cuh`.
const CHAINED: &str = "#define CHAINED\n";

/// A kernel and how to launch it.
#[derive(Clone, Debug)]
pub(crate) struct Source {
    /// The `extern "C"` entry, named for what it does.
    pub name: String,
    pub code: String,
    pub grid: [u32; 3],
    pub block: [u32; 3],
    /// Dynamic shared memory.
    pub shared_bytes: u32,
}

impl Source {
    /// The same, made to start while earlier kernels still run, if it knows to wait for them.
    pub fn chained(self) -> Source {
        let waits = self.code.contains("await_earlier();");
        if waits { Source { code: format!("{CHAINED}{}", self.code), ..self } } else { self }
    }

    pub fn is_chained(&self) -> bool {
        self.code.starts_with(CHAINED)
    }
}

/// What the generator must know about a GPU.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Gpu {
    pub compute_capability: (u32, u32),
    pub multiprocessors: usize,
    /// The most shared memory that a block can opt in to.
    pub max_shared_bytes: usize,
}

/// `definitions` of `T`, `IS_BF16` and `THREADS`, and after them `squares.cuh` with all that it needs.
fn with_squares(definitions: String) -> String {
    [&definitions, PAIR, WARP_PRODUCT, include_str!("squares.cuh")].join("\n")
}

/// Defines a C constant for each pair of a declaration and a value.
fn constants(values: &[(&str, usize)]) -> String {
    values
        .iter()
        .map(|(declaration, value)| format!("constexpr {declaration} = {value}u;\n"))
        .collect()
}
