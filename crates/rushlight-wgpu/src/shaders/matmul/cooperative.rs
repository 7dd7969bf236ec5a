//! Tiles of f16 products on cooperative matrices: see `matmul_cooperative.wgsl`.

use rushlight_ir::DType;
use rushlight_ir::plan::Matmul;

use super::{Tile, along_depth};
use crate::capabilities::{Capabilities, Matrices, THREADS};
use crate::shaders::cooperative::{OCTET, SPEED, Workgroup, has_octets};
use crate::shaders::template::Template;

/// The terms that are staged at once.
const DEPTH: usize = 32;
const SHORTEST_SLICE: usize = 256;

#[derive(Clone, Copy)]
pub(super) struct CooperativeTile {
    matrices: Matrices,
    size: [usize; 2],
    /// The teams down and across.
    teams: [usize; 2],
}

impl CooperativeTile {
    pub fn choose(product: &Matmul, device: &Capabilities) -> Option<CooperativeTile> {
        let Matmul { batch, m, n, a, b, input_dtype, .. } = *product;
        let is_aligned = [a, b].iter().all(|it| has_octets(it.place, &[it.pitch, it.batch_stride]));
        if input_dtype != DType::F16 || !is_aligned {
            return None;
        }
        let matrices = device.matrices?;
        let large = CooperativeTile { matrices, size: [128, 128], teams: [2, 4] };
        let small = CooperativeTile { matrices, size: [64, 64], teams: [2, 2] };
        // Matrices of 8 x 8 would take too many instructions, and few tiles leave the device idle.
        let suits_large = matrices.size == 16
            && m.min(n) > small.size[0]
            && batch * m * n >= 8 * device.busy_threads
            && large.threads() <= THREADS;
        let fits = |tile: &Self| tile.workgroup(product).shared_bytes() <= device.shared_bytes;
        if suits_large && fits(&large) {
            return Some(large);
        }
        fits(&small).then_some(small)
    }

    fn threads(&self) -> usize {
        Workgroup::threads(self.matrices, self.teams[0] * self.teams[1])
    }

    fn workgroup(&self, product: &Matmul) -> Workgroup {
        let staged = |name, lines: usize| match along_depth(product).any(|along| along == name) {
            true => lines * (DEPTH + OCTET),
            false => DEPTH * (lines + OCTET),
        };
        Workgroup {
            matrices: self.matrices,
            teams: self.teams[0] * self.teams[1],
            halves: staged("a", self.size[0]) + staged("b", self.size[1]),
            floats: self.teams[0] * self.matrices.size * (self.size[1] + 4),
        }
    }
}

impl Tile for CooperativeTile {
    fn name(&self) -> &'static str {
        "a matmul on tensor cores"
    }

    fn size(&self) -> [usize; 2] {
        self.size
    }

    /// Beside tensor cores, the sums of slices are dear, so they are only for a device that would idle.
    fn slices(&self, product: &Matmul, tiles: usize, device: &Capabilities) -> usize {
        (device.busy_threads / 4 / self.threads() / tiles).min(product.k / SHORTEST_SLICE)
    }

    fn unit(&self) -> usize {
        OCTET
    }

    fn code(&self, product: &Matmul) -> String {
        let size = self.matrices.size;
        let way = |name| if along_depth(product).any(|it| it == name) { "along" } else { "across" };
        let fetches = self.size.map(|lines| lines * DEPTH / OCTET / self.threads());
        let main = Template::default()
            .set("DEPTH", DEPTH)
            .set("STEPS", DEPTH / size)
            .set("TEAMS_ACROSS", self.teams[1])
            .set("DOWN", self.size[0] / self.teams[0] / size)
            .set("ACROSS", self.size[1] / self.teams[1] / size)
            .set("FETCHES_A", fetches[0])
            .set("FETCHES_B", fetches[1])
            .set("WAY_A", way("a"))
            .set("WAY_B", way("b"))
            .list("ALONG_DEPTH", along_depth(product))
            .list("RAGGED", along_depth(product).filter(|_| !product.k.is_multiple_of(OCTET)))
            .expand(include_str!("../wgsl/matmul_cooperative.wgsl"));
        self.workgroup(product).code() + &main
    }

    fn cost(&self, depth: usize) -> (u64, usize) {
        let finishing = 2 * self.size[0] * self.size[1] / self.threads();
        (2 * depth as u64 / SPEED, depth / DEPTH + 2 + finishing)
    }
}
