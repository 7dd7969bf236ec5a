//! The kernels of grouped products: `hopper.cu` for large ones there, `mma.cu` for others in 16 bits, and
//! `plain.cu` for the rest.

use rushlight_ir::DType;
use rushlight_ir::library::{GroupedOuter, GroupedProduct};

use super::{FOUR_BITS, Gpu, HOPPER, MACHINE, PAIR, SCALAR, Source, constants, with_squares};

/// The terms in a stage of `mma.cu`.
const DEPTH: usize = 64;
/// Four stages, a part of the result, the barriers, and room to align them.
const HOPPER_SHARED_BYTES: usize = (4 * 48 + 16 + 2) << 10;
/// Their ends must fit beside that.
const MOST_HOPPER_GROUPS: usize = 2048;

#[derive(Clone, Copy, PartialEq)]
enum Method {
    Plain,
    Mma,
    Hopper,
}

/// Either op. An outer product has the form of a turned one whose terms are the rows.
pub(crate) struct Grouped {
    pub op: GroupedProduct,
    /// Of each group's result, if it is an outer product.
    height: Option<usize>,
    method: Method,
}

impl Grouped {
    pub fn product(op: GroupedProduct, gpu: &Gpu) -> Grouped {
        let mut grouped = Grouped::new(op, None, gpu);
        let is_large = op.rows >= 48 * op.groups && op.inputs.min(op.outputs) >= 256;
        let suits = op.four_bits.is_none() && op.groups <= MOST_HOPPER_GROUPS;
        if grouped.method == Method::Mma && gpu.compute_capability == (9, 0) && is_large && suits {
            grouped.method = Method::Hopper;
        }
        grouped
    }

    pub fn outer(
        GroupedOuter { rows, groups, height, width, dtype }: GroupedOuter,
        gpu: &Gpu,
    ) -> Grouped {
        let op = GroupedProduct {
            rows,
            groups,
            inputs: 0,
            outputs: width,
            dtype,
            is_turned: true,
            four_bits: None,
            further_inputs: 0,
        };
        Grouped::new(op, Some(height), gpu)
    }

    fn new(op: GroupedProduct, height: Option<usize>, gpu: &Gpu) -> Grouped {
        let widths = op.inputs | op.outputs | op.further_inputs | height.unwrap_or(0);
        let suits =
            op.dtype != DType::F32 && gpu.compute_capability >= (8, 0) && widths.is_multiple_of(8);
        Grouped { op, height, method: if suits { Method::Mma } else { Method::Plain } }
    }

    /// The rows and columns of the result that a block works on at once.
    pub fn tile(&self) -> [usize; 2] {
        let op = &self.op;
        match self.method {
            Method::Plain => [64, 64],
            Method::Hopper => [128, 256],
            Method::Mma => {
                // Some groups are well above the mean.
                let rows = self.height.unwrap_or(op.rows * 3 / 2 / op.groups);
                let rows = rows.next_power_of_two().clamp(16, 128);
                // Four warps need four squares, and four bits whole blocks.
                let fewest = if op.four_bits.is_some() { 64 } else { (1024 / rows).max(16) };
                // With few rows in all, more blocks keep more of the memory busy.
                let most = if self.height.is_none() && op.rows <= 64 { 64 } else { 128 };
                [rows, op.outputs.next_power_of_two().clamp(fewest, most)]
            }
        }
    }

    /// The stages of `mma.cu`, and their bytes together.
    fn stages(&self, gpu: &Gpu) -> (usize, usize) {
        let bytes = |size: usize, is_by_terms: bool| {
            2 * if is_by_terms { DEPTH * (size + 8) } else { size * (DEPTH + 8) }
        };
        let [rows, cols] = self.tile();
        let stage = bytes(rows, self.height.is_some()) + bytes(cols, self.op.is_turned);
        // Decoding hides its loads behind the work of other blocks, not in a long ring.
        let most = if self.op.four_bits.is_some() { 2 } else { 3 };
        let stages = ((gpu.max_shared_bytes / 2 - 2048) / stage).clamp(2, most);
        (stages, stages * stage)
    }

    /// Whether the kernel takes the `Maps` of `hopper.cu` before the `Arguments` of `work.cuh`.
    pub fn takes_maps(&self) -> bool {
        self.method == Method::Hopper
    }

    pub fn source(&self, gpu: &Gpu) -> Source {
        let GroupedProduct { rows, groups, inputs, outputs, dtype, four_bits, .. } = self.op;
        let ([tile_rows, tile_cols], (stages, staged_bytes)) = (self.tile(), self.stages(gpu));
        let tiles_down = match self.height {
            Some(height) => groups * height.div_ceil(tile_rows),
            None => rows / tile_rows + groups.min(rows),
        };
        let tiles = tiles_down * outputs.div_ceil(tile_cols);
        let (word, entry, threads, blocks, shared_bytes) = match self.method {
            Method::Plain => ("plain", include_str!("plain.cu"), 256, tiles, 0),
            Method::Mma => ("mma", include_str!("mma.cu"), 128, tiles, staged_bytes),
            Method::Hopper => {
                ("hopper", include_str!("hopper.cu"), 288, gpu.multiprocessors, HOPPER_SHARED_BYTES)
            }
        };
        let mut sizes = constants(&[
            ("u32 THREADS", threads),
            ("u32 GROUPS", groups),
            ("u32 INPUTS", inputs),
            ("u32 FURTHER_INPUTS", self.op.further_inputs),
            ("u32 COLS", outputs),
            ("u32 HEIGHT", self.height.unwrap_or(1)),
            ("u32 IS_OUTER", self.height.is_some().into()),
            ("u32 IS_TURNED", self.op.is_turned.into()),
            ("u32 IS_BF16", (dtype == DType::BF16).into()),
            ("u32 TILE_ROWS", tile_rows),
            ("u32 TILE_COLS", tile_cols),
            ("u32 BLOCK", four_bits.map_or(0, |it| it.block)),
            ("u32 SCALE_GROUP", four_bits.and_then(|it| it.group).unwrap_or(0)),
        ]);
        // Rounding to the type of the rows comes anyway.
        let stored = four_bits.map(|it| it.dtype).filter(|&it| it != dtype).unwrap_or(DType::F32);
        sizes += &format!("typedef {dtype:?} T;\ntypedef {stored:?} Stored;\n");
        let headers = match self.method {
            Method::Plain => sizes,
            Method::Mma => {
                let warps_down = (tile_rows / 16).min(if tile_cols == 16 { 4 } else { 2 });
                let ring = constants(&[("u32 STAGES", stages), ("u32 WARPS_DOWN", warps_down)]);
                with_squares(sizes + &ring) + FOUR_BITS
            }
            Method::Hopper => {
                let factors = format!("#define FACTORS \"{dtype}.{dtype}\"");
                [&sizes, &factors, PAIR, HOPPER].join("\n")
            }
        };
        let name = format!("grouped_{word}_{}x{outputs}", self.height.unwrap_or(inputs));
        let entry = entry.replace("$name", &name);
        Source {
            name,
            code: [MACHINE, SCALAR, &headers, include_str!("work.cuh"), &entry].join("\n"),
            grid: [blocks as u32, 1, 1],
            block: [threads as u32, 1, 1],
            shared_bytes: shared_bytes as u32,
        }
    }
}
