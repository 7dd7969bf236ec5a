//! Launching our own kernels for attention's gradient.

use std::ffi::c_void;
use std::ptr::from_ref;

use rushlight_ir::Result;
use rushlight_ir::plan::{Attention, AttentionGrad, Heads};

use super::{Dims, strides, vector_sizes};
use crate::driver::{Address, Stream};
use crate::kernels::ATTENTION_TILE;
use crate::launch::Resolve;
use crate::modules::Function;
use crate::tensor_map::tensor_map;

/// # Safety
/// `functions` must be the kernels of `grad`, whose memory must be allocated until they have run.
pub(crate) unsafe fn queue_own_grad(
    functions: &[Function],
    grad: &AttentionGrad,
    resolve: Resolve,
    workspace: Address,
    stream: &Stream,
) -> Result<()> {
    let Attention { problem, q, k, v, output, scale, log_sum_exp, .. } = grad.forward;
    let map = |of: Heads, sizes: Dims| {
        let strides = strides((&of, sizes));
        let outer = [2, 1, 0].map(|axis| (sizes[axis], strides[axis]));
        tensor_map(resolve(of.place), problem.head_size, &outer, ATTENTION_TILE)
    };
    let [by_query, by_key, ..] = vector_sizes(&problem);
    let (q, output) = (map(q, by_query)?, map(output, by_query)?);
    let (k, v, d_output) = (map(k, by_key)?, map(v, by_key)?, map(grad.d_output, by_query)?);
    let passes = [
        ([q, d_output, output, k, v], [grad.dq; 2]),
        ([k, v, output, q, d_output], [grad.dk, grad.dv]),
    ];
    for (function, (maps, results)) in functions.iter().zip(passes) {
        let [first, second] = results.map(|result| resolve(result.place));
        let addresses = [resolve(scale), resolve(log_sum_exp), workspace, first, second];
        let rest = addresses.iter().map(|address| from_ref(address).cast());
        let arguments = [maps.as_ptr().cast::<c_void>()].into_iter().chain(rest);
        // SAFETY: these are the kernel's parameters, and the caller vouches for the memory.
        unsafe { function.launch_with(arguments, stream)? };
    }
    let Some(sum_of_parts) = functions.get(2) else { return Ok(()) };
    // SAFETY: as above.
    unsafe {
        sum_of_parts.launch(&[workspace, resolve(grad.dk.place), resolve(grad.dv.place)], stream)
    }
}
