//! The source of a matmul that runs fused kernels on its result, for Hopper GPUs.

use rushlight_ir::DType;
use rushlight_ir::plan::{FusedMatmul, Matmul};

use super::addressing::WIDEST_ACCESS;
use super::epilogue::{self, LANES, TILE_COLS};
use super::fused::{FAULT, indent, pointers};
use super::{Gpu, HOPPER, MACHINE, SCALAR, Source, VECTOR, constants};

const TILE_ROWS: usize = FusedMatmul::BLOCK_ROWS;
/// Three stages of factors, a tile's result, the barriers, and room to align them.
const SHARED_BYTES: usize = (3 * 48 + 64 + 2) << 10;
/// Past this length of sum, the pass that is saved is too small a part to pay for leaving cuBLASLt.
const MOST_TERMS: usize = 2048;

/// Whether [`fused_matmul`] can do this work, faster than cuBLASLt and the kernels behind it.
pub(crate) fn suits_fused_matmul(fused: &FusedMatmul, gpu: &Gpu) -> bool {
    let Matmul { m, n, k, a, b, bias, input_dtype, output_dtype, .. } = fused.matmul;
    let offsets = a.place.offset | b.place.offset | bias.map_or(0, |bias| bias.offset);
    gpu.compute_capability == (9, 0)
        && [input_dtype, output_dtype] == [DType::BF16; 2]
        && !a.transposed
        && (a.pitch | b.pitch | n).is_multiple_of(LANES)
        && offsets.is_multiple_of(WIDEST_ACCESS)
        && k <= MOST_TERMS
        && m.max(n) < 1 << 30
        && 10 * n.next_multiple_of(TILE_COLS) <= 11 * n
        && m.div_ceil(TILE_ROWS) * n.div_ceil(TILE_COLS) >= 2 * gpu.multiprocessors
        && fused.epilogues.iter().all(epilogue::suits)
}

/// Its parameters are the tensor maps of a and b, the bias, the operands of each kernel, and the
/// fault record.
pub(crate) fn fused_matmul(fused: &FusedMatmul, gpu: &Gpu) -> Source {
    let FusedMatmul { matmul: Matmul { m, n, k, b, bias, .. }, epilogues } = fused;
    let (mut functions, mut parameters, mut calls) = (String::new(), String::new(), Vec::new());
    for (number, one) in epilogues.iter().enumerate() {
        let (namespace, prefix) = (format!("epilogue{number}"), format!("e{number}p"));
        functions += &epilogue::source(one, &namespace);
        parameters += &pointers(&one.kernel, &prefix);
        let operands = String::from_iter((0..one.places.len()).map(|it| format!("{prefix}{it}, ")));
        calls.push(format!("{namespace}::finish(memory, tile, warp, parity, {operands}fault);"));
    }
    let instructions: usize = epilogues.iter().map(|it| it.kernel.body.len()).sum();
    let name = format!("matmul_{m}x{k}x{n}_then_{instructions}_instructions");
    let entry = include_str!("fused_matmul.cu")
        .replace("$name", &name)
        .replace("$parameters", &(parameters + FAULT))
        .replace("$calls", &indent(&calls, 3))
        .replace("$epilogues", &functions);
    let sizes = constants(&[
        ("Row ROWS", *m),
        ("Col COLS", *n),
        ("u32 TERMS", *k),
        ("u32 TILE_ROWS", TILE_ROWS),
        ("u32 TILE_COLS", TILE_COLS),
        ("u32 TEAM", 32),
        ("int LANES", LANES),
        ("int B_BY_ROW", usize::from(!b.transposed)),
        ("int HAS_BIAS", usize::from(bias.is_some())),
    ]);
    let types = "typedef u32 Row;\ntypedef u32 Col;";
    let headers = [SCALAR, VECTOR, HOPPER];
    let code = [MACHINE, types, &sizes, &headers.join("\n"), &entry].join("\n");
    Source {
        name,
        code,
        grid: [gpu.multiprocessors as u32 / 2 * 2, 1, 1],
        block: [512, 1, 1],
        shared_bytes: SHARED_BYTES as u32,
    }
}
