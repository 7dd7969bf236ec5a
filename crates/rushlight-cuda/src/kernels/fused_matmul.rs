//! The source of a matmul that runs fused kernels on its result, for Hopper GPUs.

use rushlight_ir::plan::{FusedMatmul, Matmul};

use super::addressing::WIDEST_ACCESS;
use super::epilogue::{self, LANES};
use super::factor_tiles::{self, Tiling};
use super::fused::{FAULT, indent, pointers};
use super::{Gpu, Source, VECTOR, constants};

const TILING: Tiling = Tiling { stages: 3, result_bytes: 64 << 10, band: 1 };
/// Past this length of sum, the pass that is saved is too small a part to pay for leaving cuBLASLt.
const MOST_TERMS: usize = 2048;

/// Whether [`fused_matmul`] can do this work, faster than cuBLASLt and the kernels behind it.
pub(crate) fn suits_fused_matmul(fused: &FusedMatmul, gpu: &Gpu) -> bool {
    let Matmul { n, k, bias, .. } = fused.matmul;
    factor_tiles::suits(&fused.matmul, gpu)
        && n.is_multiple_of(LANES)
        && bias.is_none_or(|bias| bias.offset.is_multiple_of(WIDEST_ACCESS))
        && k <= MOST_TERMS
        && fused.epilogues.iter().all(epilogue::suits)
}

/// Its parameters are the tensor maps of a and b, the bias, the operands of each kernel, and the
/// fault record.
pub(crate) fn fused_matmul(fused: &FusedMatmul, gpu: &Gpu) -> Source {
    let FusedMatmul { matmul: matmul @ Matmul { m, n, k, bias, .. }, epilogues } = fused;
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
        ("u32 TEAM", 32),
        ("int LANES", LANES),
        ("int HAS_BIAS", usize::from(bias.is_some())),
    ]);
    let types = "typedef u32 Row;\ntypedef u32 Col;";
    let code = [&TILING.header(matmul), types, &sizes, VECTOR, &entry].join("\n");
    Source {
        name,
        code,
        grid: factor_tiles::grid(gpu),
        block: [512, 1, 1],
        shared_bytes: TILING.shared_bytes(),
    }
}
