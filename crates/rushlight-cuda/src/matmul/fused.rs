//! Launching a matmul that runs a fused kernel on its result.

use std::ffi::c_void;
use std::ptr::from_ref;

use rushlight_ir::Result;
use rushlight_ir::plan::{FusedMatmul, Matmul, Matrix};

use crate::driver::{Address, Stream};
use crate::modules::Function;
use crate::run::Resolve;
use crate::tensor_map::{LINE, tensor_map};

/// # Safety
/// `function` must be the kernel of `fused`, whose memory must be allocated until it has run.
pub(crate) unsafe fn queue_fused(
    function: &Function,
    fused: &FusedMatmul,
    resolve: Resolve,
    fault: Address,
    stream: &Stream,
) -> Result<()> {
    let Matmul { m, n, k, a, b, bias, .. } = fused.matmul;
    let map = |matrix: Matrix, rows, cols, lines| {
        let (length, count) = if matrix.transposed { (rows, cols) } else { (cols, rows) };
        tensor_map(resolve(matrix.place), length, &[(count, matrix.pitch)], lines)
    };
    let (a, b) = (map(a, m, k, FusedMatmul::BLOCK_ROWS)?, map(b, k, n, LINE)?);
    let operands = fused.epilogues.iter().flat_map(|it| &it.places).copied().map(resolve);
    let addresses: Vec<Address> =
        [bias.map_or(0, resolve)].into_iter().chain(operands).chain([fault]).collect();
    let maps = [&a, &b].map(|map| from_ref(map).cast::<c_void>());
    let rest = addresses.iter().map(|address| from_ref(address).cast());
    // SAFETY: these are the kernel's parameters, and the caller vouches for the memory.
    unsafe { function.launch_with(maps.into_iter().chain(rest), stream) }
}
