//! The source of a matmul that takes its logits straight to cross-entropy, for Hopper GPUs.

use rushlight_ir::plan::{FusedLoss, Matmul};

use super::addressing::WIDEST_ACCESS;
use super::factor_tiles::{self, PAIR_ROWS, TILE_COLS, Tiling};
use super::{Gpu, Source, constants};

/// The lines of a box in which the gradient leaves: the rows of one warp.
pub(crate) const BOX_LINES: usize = 16;
/// The longest sum at which this is known to beat cuBLASLt.
const MOST_TERMS: usize = 4096;
/// The pass that is saved takes as long as a product of at least so many terms. That has to pay for
/// the idle rows of the last tiles.
const SAVED_TERMS: usize = 512;
/// The most of the left factor that should have to stay in the cache.
const BAND_BYTES: usize = 16 << 20;
/// The pass over the classes must cost more than those over the terms, which scale the rows.
const FEWEST_CLASSES_PER_TERM: usize = 8;
/// See `rows.cuh`.
const MOST_CLASSES: usize = 1 << 22;
/// The warps in a block of the kernels before and after the product.
const GUESSERS: usize = 8;
const ADDERS: usize = 32;

/// Whether [`fused_loss`] can do this work, faster than cuBLASLt and the kernel behind it.
pub(crate) fn suits_fused_loss(fused: &FusedLoss, gpu: &Gpu) -> bool {
    let Matmul { m, n, k, output, output_dtype, .. } = fused.matmul;
    let idle_rows = m.next_multiple_of(PAIR_ROWS) - m;
    factor_tiles::suits(&fused.matmul, gpu)
        && k <= MOST_TERMS
        && idle_rows * k <= SAVED_TERMS * m
        && (FEWEST_CLASSES_PER_TERM * k..=MOST_CLASSES).contains(&n)
        && (output.pitch * output_dtype.size()).is_multiple_of(WIDEST_ACCESS)
}

/// Room for the `Rows` of `rows.cuh`.
pub(crate) fn fused_loss_workspace_bytes(fused: &FusedLoss) -> usize {
    (3 + fused.matmul.n.div_ceil(TILE_COLS)) * fused.matmul.m * size_of::<f32>()
}

/// The kernels, with their parameters:
/// - The guess takes a, b, the labels and the workspace.
/// - The product takes the tensor maps of a, b and the output, the labels, the workspace, and whether
///   this is its second run.
/// - The end takes the output, the labels, the workspace, the losses and the rows' factors.
pub(crate) fn fused_loss(fused: &FusedLoss, gpu: &Gpu) -> Vec<Source> {
    let Matmul { m, n, k, a, b, output, input_dtype, .. } = fused.matmul;
    let bands = (m * k * input_dtype.size()).div_ceil(BAND_BYTES);
    let tiling =
        Tiling { stages: 4, result_bytes: 32 << 10, band: m.div_ceil(PAIR_ROWS).div_ceil(bands) };
    let sizes = constants(&[
        ("u64 A_PITCH", a.pitch),
        ("u64 B_PITCH", b.pitch),
        ("u64 GRADIENT_PITCH", output.pitch),
        ("bool KEEPS_GRADIENT", fused.keeps_gradient().into()),
        ("u32 BOX_LINES", BOX_LINES),
        ("u32 GUESSERS", GUESSERS),
        ("u32 ADDERS", ADDERS),
    ]);
    let header = [&tiling.header(&fused.matmul), &sizes, include_str!("rows.cuh")].join("\n");
    let end = |name: &str, blocks: usize, warps: usize| Source {
        name: name.into(),
        code: [&header, include_str!("ends.cu")].join("\n"),
        grid: [blocks as u32, 1, 1],
        block: [32 * warps as u32, 1, 1],
        shared_bytes: 0,
    };
    let name = format!("matmul_{m}x{k}x{n}_then_loss");
    let product = Source {
        code: [&*header, &include_str!("product.cu").replace("$name", &name)].join("\n"),
        name,
        grid: factor_tiles::grid(gpu),
        block: [384, 1, 1],
        shared_bytes: tiling.shared_bytes(),
    };
    let guess = end("guess_loss_shifts", m.div_ceil(GUESSERS), GUESSERS);
    vec![guess, product, end("finish_loss", m.div_ceil(32), ADDERS)]
}
