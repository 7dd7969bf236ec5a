//! The source of the kernels that round a matmul's factor to 8 bits.

use rushlight_ir::plan::{Fp8, Narrowing};

use super::{FP8, Gpu, MACHINE, Source, constants};

const TILE: usize = 128;
/// After a right guess a block may have nothing to do, so there are only so many for a multiprocessor.
const BLOCKS_AFTER_GUESS: usize = 8;

/// Room for the parts of the largest magnitude, if the step searches for that itself.
pub(crate) fn narrow_workspace_bytes(narrowing: &Narrowing) -> usize {
    let searches = narrowing.scaling.is_some_and(|scaling| scaling.largest.is_none());
    if searches { Narrowing::PARTS * size_of::<f32>() } else { 0 }
}

/// The parameters of each are the matrix, the parts of its largest magnitude, the scale, the two
/// copies, and the used and the next guess.
pub(crate) fn narrow(narrowing: &Narrowing, gpu: &Gpu) -> Vec<Source> {
    let Narrowing { lines, length, pitch, format, scaling, copies, .. } = *narrowing;
    let is_guessed = scaling.is_some_and(|it| it.guess.is_some());
    let sizes = constants(&[
        ("u32 LINES", lines),
        ("u32 LENGTH", length),
        ("u32 PITCH", pitch),
        ("u32 TILE", TILE),
        ("u32 PARTS", Narrowing::PARTS),
        ("bool IS_WIDE", scaling.is_some().into()),
        ("bool FOLLOWS_WRITER", scaling.is_some_and(|it| it.largest.is_some()).into()),
        ("bool IS_GUESSED", is_guessed.into()),
        ("bool IS_E5M2", (format == Fp8::E5M2).into()),
        ("bool STRAIGHT", copies[0].is_some().into()),
        ("bool TURNED", copies[1].is_some().into()),
    ]);
    let source = |name: &str, blocks: usize| Source {
        name: name.into(),
        code: [MACHINE, FP8, &sizes, include_str!("narrow.cu")].join("\n"),
        grid: [blocks as u32, 1, 1],
        block: [256, 1, 1],
        shared_bytes: 0,
    };
    let tiles = lines.div_ceil(TILE) * length.div_ceil(TILE);
    let mut sources = Vec::new();
    if narrow_workspace_bytes(narrowing) > 0 {
        sources.push(source("find_largest", Narrowing::PARTS));
    }
    let most = if is_guessed { BLOCKS_AFTER_GUESS * gpu.multiprocessors } else { tiles };
    sources.push(source("narrow", tiles.min(most)));
    sources
}
