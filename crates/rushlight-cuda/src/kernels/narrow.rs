//! The source of the kernels that round a matmul's factor to 8 bits.

use rushlight_ir::plan::{Fp8, Narrowing};

use super::{MACHINE, Source, constants};

const TILE: usize = 128;
/// The blocks that search for the largest magnitude.
const PARTS: usize = 512;

pub(crate) const NARROW_WORKSPACE: usize = PARTS * size_of::<f32>();

/// The parameters of both are the matrix, the workspace, the scale and the two copies.
pub(crate) fn narrow(narrowing: &Narrowing) -> Vec<Source> {
    let Narrowing { lines, length, pitch, format, copies, .. } = *narrowing;
    let sizes = constants(&[
        ("u32 LINES", lines),
        ("u32 LENGTH", length),
        ("u32 PITCH", pitch),
        ("u32 TILE", TILE),
        ("u32 PARTS", PARTS),
        ("bool IS_E5M2", (format == Fp8::E5M2).into()),
        ("bool STRAIGHT", copies[0].is_some().into()),
        ("bool TURNED", copies[1].is_some().into()),
    ]);
    let source = |(name, blocks): (&str, usize)| Source {
        name: name.into(),
        code: [MACHINE, &sizes, include_str!("narrow.cu")].join("\n"),
        grid: [blocks as u32, 1, 1],
        block: [256, 1, 1],
        shared_bytes: 0,
    };
    let tiles = lines.div_ceil(TILE) * length.div_ceil(TILE);
    [("find_largest", PARTS), ("narrow", tiles)].map(source).into()
}
