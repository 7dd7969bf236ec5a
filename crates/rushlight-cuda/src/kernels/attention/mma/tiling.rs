//! How a kernel cuts its work, within a GPU's shared memory.

use super::AMPERE;
use crate::kernels::Gpu;

/// Each thread takes nearly all the registers that it may, so this many warps fill a multiprocessor.
const RESIDENT_WARPS: usize = 8;
/// The shared memory that the driver keeps for each block, on top of the most that one may ask for.
const RESERVED_BYTES: usize = 1 << 10;

/// The most elements of a head whose sums fit in one warp's registers.
pub(super) const LARGEST_SLICE: usize = 256;

/// What a kernel sums.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Pass {
    Output,
    Dq,
    DkAndDv,
    /// The same, with one warp of a pair on each.
    DkAndDvInPairs,
}

impl Pass {
    /// The sums of both dk and dv fit in one warp's registers only for heads of up to 128.
    pub fn by_key(head_size: usize) -> Pass {
        if head_size <= 128 { Pass::DkAndDv } else { Pass::DkAndDvInPairs }
    }

    pub fn is_by_key(self) -> bool {
        matches!(self, Pass::DkAndDv | Pass::DkAndDvInPairs)
    }

    pub fn own_tiles(self) -> usize {
        if self == Pass::Output { 1 } else { 2 }
    }

    /// How many teams share a row, each with products of its own.
    pub fn teams(self) -> usize {
        if self == Pass::DkAndDvInPairs { 2 } else { 1 }
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Tiling {
    pass: Pass,
    warps: usize,
    /// How many warps of a team share a row, each with a part of the head.
    pub slices: usize,
    pub warp_rows: usize,
    /// The columns that are fetched at once, and those of them whose scores are in registers at once.
    pub cols: usize,
    pub span: usize,
    /// How many of the warp's own tiles stay in registers.
    pub held_tiles: usize,
    /// How many of the block's own tiles give their memory to the stages once they are in registers.
    /// That delays the first stage, so it serves only where the memory is short.
    pub overlaid_tiles: usize,
}

/// Turing cannot copy in the background, so a second stage would gain it nothing.
pub(super) fn stages(gpu: &Gpu) -> usize {
    if gpu.compute_capability >= AMPERE { 2 } else { 1 }
}

/// Warps, a warp's rows, columns, span and held tiles. The first of each list is the fastest on an
/// H100 or H200, or close to it, and the rest need less and less shared memory for each warp, or in all.
fn candidates(pass: Pass, head_size: usize) -> &'static [[usize; 5]] {
    match (pass, head_size) {
        (Pass::Output, ..=64) => &[[4, 32, 64, 64, 1]],
        (Pass::Dq, ..=64) => &[[4, 32, 64, 32, 2], [4, 32, 32, 32, 2]],
        (Pass::DkAndDv, ..=64) => &[[4, 32, 64, 32, 0], [4, 32, 32, 32, 0]],
        (Pass::Output, ..=128) => &[[4, 32, 64, 64, 0], [4, 32, 32, 32, 0], [4, 16, 32, 32, 1]],
        (Pass::Dq, ..=128) => {
            &[[4, 32, 32, 32, 0], [8, 16, 64, 64, 2], [8, 16, 32, 32, 2], [4, 16, 32, 32, 2]]
        }
        (Pass::DkAndDv, _) => {
            &[[4, 16, 64, 32, 2], [8, 16, 64, 32, 2], [8, 16, 32, 32, 2], [4, 16, 32, 32, 2]]
        }
        (Pass::Output, ..=LARGEST_SLICE) => {
            &[[8, 16, 64, 64, 0], [8, 16, 32, 32, 1], [8, 16, 16, 16, 1], [4, 16, 16, 16, 1]]
        }
        (Pass::Dq, ..=LARGEST_SLICE) => &[
            [8, 16, 48, 48, 0],
            [8, 16, 16, 16, 1],
            [4, 16, 32, 32, 1],
            [4, 16, 16, 16, 1],
            [2, 16, 16, 16, 1],
        ],
        (Pass::DkAndDvInPairs, ..=LARGEST_SLICE) => {
            &[[4, 16, 32, 32, 1], [8, 16, 32, 32, 1], [4, 16, 16, 16, 1]]
        }
        (Pass::Output, _) => &[[8, 16, 32, 32, 1], [8, 16, 16, 16, 1], [4, 16, 16, 16, 1]],
        (Pass::Dq, _) => {
            &[[8, 16, 32, 32, 1], [8, 16, 16, 16, 1], [4, 16, 16, 16, 1], [2, 16, 16, 16, 1]]
        }
        (Pass::DkAndDvInPairs, _) => &[[8, 16, 32, 32, 1], [8, 16, 16, 16, 1], [4, 16, 16, 16, 1]],
    }
}

impl Tiling {
    /// The first candidate that keeps a multiprocessor full, or else the first that fits at all.
    pub fn choose(pass: Pass, head_size: usize, gpu: &Gpu) -> Tiling {
        let slices = head_size.div_ceil(LARGEST_SLICE);
        let all = candidates(pass, head_size).iter().flat_map(
            |&[warps, warp_rows, cols, span, held_tiles]| {
                let apart = Tiling {
                    pass,
                    warps,
                    slices,
                    warp_rows,
                    cols,
                    span,
                    held_tiles,
                    overlaid_tiles: 0,
                };
                [apart, Tiling { overlaid_tiles: held_tiles * pass.teams(), ..apart }]
            },
        );
        let reserved = if gpu.compute_capability >= AMPERE { RESERVED_BYTES } else { 0 };
        let fit = |tiling: &Tiling, blocks: usize| {
            let each = tiling.shared_bytes(head_size, gpu) + reserved;
            blocks * each <= gpu.max_shared_bytes + reserved
        };
        (all.clone().find(|tiling| fit(tiling, RESIDENT_WARPS / tiling.warps)))
            .or_else(|| all.clone().find(|tiling| fit(tiling, 1)))
            .expect("the last candidate fits in Turing's 64 KiB")
    }

    pub fn rows(&self) -> usize {
        self.warps / (self.pass.teams() * self.slices) * self.warp_rows
    }

    pub fn threads(&self) -> usize {
        32 * self.warps
    }

    /// How many blocks the registers of the whole GPU hold.
    pub fn blocks_at_once(&self, gpu: &Gpu) -> usize {
        gpu.multiprocessors * RESIDENT_WARPS / self.warps
    }

    /// As `sweep.cuh` lays it out.
    pub fn shared_bytes(&self, head_size: usize, gpu: &Gpu) -> usize {
        let pitch = head_size.next_multiple_of(64) * size_of::<u16>();
        let terms = if self.pass.is_by_key() { 2 * size_of::<f32>() } else { 0 };
        let senders =
            if self.slices > 1 { self.warps } else { (self.pass.teams() - 1) * self.warps / 2 };
        let (tile, swept) = (self.rows() * pitch, stages(gpu) * self.cols * (2 * pitch + terms));
        swept.max(self.overlaid_tiles * tile)
            + (self.pass.own_tiles() - self.overlaid_tiles) * tile
            + senders * self.warp_rows * self.span * size_of::<f32>()
    }
}
