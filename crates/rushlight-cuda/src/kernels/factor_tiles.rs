//! What the matmuls that go through `factor_tiles.cuh` share.

use rushlight_ir::DType;
use rushlight_ir::plan::{FusedMatmul, Matmul};

use super::addressing::WIDEST_ACCESS;
use super::{Gpu, HOPPER, MACHINE, SCALAR, constants};

const TILE_ROWS: usize = FusedMatmul::BLOCK_ROWS;
pub(super) const TILE_COLS: usize = 256;
/// The rows of a cluster's two tiles.
pub(super) const PAIR_ROWS: usize = 2 * TILE_ROWS;
const STAGE_BYTES: usize = 48 << 10;

/// How a kernel divides its shared memory, and in which order it takes its tiles.
pub(super) struct Tiling {
    pub stages: usize,
    pub result_bytes: usize,
    /// How many pairs of tiles a band is high.
    pub band: usize,
}

impl Tiling {
    /// With the barriers, and room to align the stages.
    pub fn shared_bytes(&self) -> u32 {
        (self.stages * STAGE_BYTES + self.result_bytes + (2 << 10)) as u32
    }

    /// All that `factor_tiles.cuh` needs, and then that.
    pub fn header(&self, matmul: &Matmul) -> String {
        let sizes = constants(&[
            ("u32 ROWS", matmul.m),
            ("u32 COLS", matmul.n),
            ("u32 TERMS", matmul.k),
            ("u32 TILE_ROWS", TILE_ROWS),
            ("u32 TILE_COLS", TILE_COLS),
            ("int B_BY_ROW", usize::from(!matmul.b.transposed)),
            ("u32 STAGES", self.stages),
            ("u32 STAGE_BYTES", STAGE_BYTES),
            ("u32 RESULT_BYTES", self.result_bytes),
            ("u32 BAND", self.band),
        ]);
        [MACHINE, &sizes, SCALAR, HOPPER, include_str!("factor_tiles.cuh")].join("\n")
    }
}

/// One cluster of two blocks for each two multiprocessors.
pub(super) fn grid(gpu: &Gpu) -> [u32; 3] {
    [gpu.multiprocessors as u32 / 2 * 2, 1, 1]
}

/// Whether the GPU can fetch these factors, and the tiles keep it busy.
pub(super) fn suits(matmul: &Matmul, gpu: &Gpu) -> bool {
    let Matmul { m, n, a, b, input_dtype, output_dtype, .. } = *matmul;
    gpu.compute_capability == (9, 0)
        && [input_dtype, output_dtype] == [DType::BF16; 2]
        && !a.transposed
        && ((a.pitch | b.pitch) * input_dtype.size()).is_multiple_of(WIDEST_ACCESS)
        && (a.place.offset | b.place.offset).is_multiple_of(WIDEST_ACCESS)
        && m.max(n) < 1 << 30
        && 10 * n.next_multiple_of(TILE_COLS) <= 11 * n
        && m.div_ceil(TILE_ROWS) * n.div_ceil(TILE_COLS) >= 2 * gpu.multiprocessors
}
