//! Launching the matmuls that do more with their result than store it.

use std::ffi::c_void;
use std::ptr::from_ref;

use cudarc::driver::sys::CUtensorMap;
use rushlight_ir::Result;
use rushlight_ir::plan::{FusedLoss, FusedMatmul, Matmul, Matrix};

use crate::driver::Address;
use crate::kernels::BOX_LINES;
use crate::modules::Function;
use crate::run::Run;
use crate::tensor_map::{LINE, tensor_map};

/// # Safety
/// `function` must be the kernel of `fused`, whose memory must be allocated until it has run.
pub(crate) unsafe fn queue_fused(
    function: &Function,
    fused: &FusedMatmul,
    run: &Run,
) -> Result<()> {
    let bias = fused.matmul.bias.map_or(0, run.resolve);
    let operands = fused.epilogues.iter().flat_map(|it| &it.places).copied().map(run.resolve);
    let addresses = Vec::from_iter([bias].into_iter().chain(operands).chain([run.fault]));
    // SAFETY: these are the kernel's parameters, and the caller vouches for the memory.
    unsafe { launch(function, &factor_maps(&fused.matmul, run)?, &addresses, run) }
}

/// # Safety
/// As for [`queue_fused`].
pub(crate) unsafe fn queue_loss(
    functions: &[Function],
    fused: &FusedLoss,
    run: &Run,
) -> Result<()> {
    let [guess, product, end] = functions else { unreachable!("a fused loss has three kernels") };
    let Matmul { m, n, a, b, output, .. } = fused.matmul;
    let [a, b, gradient, labels, losses, row_factors] =
        [a.place, b.place, output.place, fused.labels, fused.losses, fused.row_factors]
            .map(run.resolve);
    let [a_map, b_map] = factor_maps(&fused.matmul, run)?;
    // Without a gradient, any map will do.
    let gradient_map =
        if fused.keeps_gradient() { map_of(output, [m, n], BOX_LINES, run)? } else { a_map };
    let maps = [a_map, b_map, gradient_map];
    // SAFETY: these are the kernels' parameters, and the caller vouches for the memory.
    unsafe {
        guess.launch(&[a, b, labels, run.workspace], run.stream)?;
        for is_second_run in [0, 1] {
            launch(product, &maps, &[labels, run.workspace, is_second_run], run)?;
        }
        end.launch(&[gradient, labels, run.workspace, losses, row_factors], run.stream)
    }
}

fn factor_maps(&Matmul { m, n, k, a, b, .. }: &Matmul, run: &Run) -> Result<[CUtensorMap; 2]> {
    Ok([map_of(a, [m, k], FusedMatmul::BLOCK_ROWS, run)?, map_of(b, [k, n], LINE, run)?])
}

fn map_of(
    matrix: Matrix,
    [rows, cols]: [usize; 2],
    lines: usize,
    run: &Run,
) -> Result<CUtensorMap> {
    let (length, count) = if matrix.transposed { (rows, cols) } else { (cols, rows) };
    tensor_map((run.resolve)(matrix.place), length, &[(count, matrix.pitch)], lines)
}

/// # Safety
/// The kernel must take these `maps` and then these `addresses`.
unsafe fn launch(
    function: &Function,
    maps: &[CUtensorMap],
    addresses: &[Address],
    run: &Run,
) -> Result<()> {
    let maps = maps.iter().map(|map| from_ref(map).cast::<c_void>());
    let rest = addresses.iter().map(|address| from_ref(address).cast());
    // SAFETY: the caller vouches for the parameters.
    unsafe { function.launch_with(maps.chain(rest), run.stream) }
}
