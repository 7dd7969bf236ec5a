//! Tiles whose threads each keep a few sums: see `matmul.wgsl`.

use rushlight_ir::plan::Matmul;

use super::{Tile, along_depth};
use crate::capabilities::Capabilities;
use crate::shaders::template::Template;
use crate::shaders::windows::QUAD_BYTES;

/// A shorter slice is not worth its sums.
const SHORTEST_SLICE: usize = 128;
/// Storing this many sums of slices costs next to nothing.
const CHEAP_SUMS: usize = 1 << 18;

/// It has no more blocks to stage than threads.
#[derive(Clone, Copy)]
pub(super) struct PlainTile {
    /// The threads down and across.
    threads: [usize; 2],
    /// The quads of each thread, down and across.
    quads: [usize; 2],
    depth: usize,
    unroll: usize,
}

const FLAT: PlainTile = PlainTile { threads: [4, 16], quads: [1, 1], depth: 8, unroll: 1 };
const SMALL: PlainTile = PlainTile { threads: [16, 16], quads: [1, 1], depth: 16, unroll: 1 };
const MEDIUM: PlainTile = PlainTile { threads: [16, 16], quads: [2, 2], depth: 8, unroll: 8 };
const LARGE: PlainTile = PlainTile { threads: [16, 16], quads: [2, 2], depth: 16, unroll: 16 };

impl PlainTile {
    pub fn choose(&Matmul { m, n, .. }: &Matmul, device: &Capabilities) -> PlainTile {
        if m <= 2 * FLAT.size()[0] {
            FLAT
        } else if m.min(n) <= SMALL.size()[0] || device.is_software {
            SMALL
        } else if LARGE.shared_bytes() <= device.shared_bytes {
            LARGE
        } else {
            MEDIUM
        }
    }

    fn shared_bytes(&self) -> usize {
        (self.depth * (self.size()[0] + self.size()[1]) / 4 + 8) * QUAD_BYTES
    }
}

impl Tile for PlainTile {
    fn name(&self) -> &'static str {
        "a matmul"
    }

    fn size(&self) -> [usize; 2] {
        [0, 1].map(|side| 4 * self.threads[side] * self.quads[side])
    }

    /// Slices occupy a device that the tiles alone would not, and they lose less to rounding than
    /// one long sum.
    fn slices(&self, product: &Matmul, tiles: usize, device: &Capabilities) -> usize {
        let to_occupy = device.busy_threads / (self.threads[0] * self.threads[1]) / tiles;
        let cheap = CHEAP_SUMS / (product.batch * product.m * product.n);
        to_occupy.max(cheap.min(product.k.isqrt())).min(product.k / SHORTEST_SLICE)
    }

    fn unit(&self) -> usize {
        4
    }

    fn code(&self, product: &Matmul) -> String {
        Template::default()
            .set("THREADS_DOWN", self.threads[0])
            .set("THREADS_ACROSS", self.threads[1])
            .set("DOWN", self.quads[0])
            .set("ACROSS", self.quads[1])
            .set("DEPTH", self.depth)
            .set("UNROLL", self.unroll)
            .list("ALONG_DEPTH", along_depth(product))
            .expand(include_str!("../wgsl/matmul.wgsl"))
    }

    fn cost(&self, depth: usize) -> (u64, usize) {
        let rounds = (depth / self.depth + 2) * (self.depth / self.unroll + 2);
        (2 * depth as u64, rounds + 16 * self.quads[0] * self.quads[1])
    }
}
