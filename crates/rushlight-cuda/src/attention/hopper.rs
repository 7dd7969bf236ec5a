//! Attention's gradient on Hopper's own instructions.

use std::ffi::c_void;
use std::ptr::from_ref;

use rushlight_ir::Result;
use rushlight_ir::library::{AttentionProblem, Call, Role};

use super::vendor::{strides, vector_sizes};
use crate::kernels::{self, ATTENTION_TILE, Gpu, Source};
use crate::modules::Function;
use crate::provider::{OwnKernels, Run};
use crate::tensor_map::tensor_map;

pub(crate) struct HopperGradient(pub AttentionProblem);

impl OwnKernels for HopperGradient {
    fn sources(&self, call: &Call, gpu: &Gpu) -> Vec<Source> {
        kernels::attention_grad(&self.0, call, gpu)
    }

    fn workspace_bytes(&self, gpu: &Gpu) -> usize {
        kernels::attention_grad_workspace(&self.0, gpu)
    }

    unsafe fn queue(&self, functions: &[Function], call: &Call, run: &Run<'_>) -> Result<()> {
        let map = |role| {
            let sizes = vector_sizes(&self.0, role);
            let strides = strides(call.heads(role), sizes);
            let outer = [2, 1, 0].map(|axis| (sizes[axis], strides[axis]));
            tensor_map(run.address(call, role), self.0.head_size, &outer, ATTENTION_TILE)
        };
        let (q, k, v) = (map(Role::Queries)?, map(Role::Keys)?, map(Role::Values)?);
        let (output, d_output) = (map(Role::Output)?, map(Role::OutputGrad)?);
        let [scale, log_sum_exp, dq, dk, dv] =
            [Role::Scale, Role::LogSumExp, Role::QueriesGrad, Role::KeysGrad, Role::ValuesGrad]
                .map(|role| run.address(call, role));
        let passes =
            [([q, d_output, output, k, v], [dq; 2]), ([k, v, output, q, d_output], [dk, dv])];
        for (function, (maps, [first, second])) in functions.iter().zip(passes) {
            let addresses = [scale, log_sum_exp, run.workspace, first, second];
            let rest = addresses.iter().map(|address| from_ref(address).cast());
            let arguments = [maps.as_ptr().cast::<c_void>()].into_iter().chain(rest);
            // SAFETY: these are the kernel's parameters, and the caller vouches for the memory.
            unsafe { function.launch_with(arguments, run.stream)? };
        }
        let Some(sum_of_parts) = functions.get(2) else { return Ok(()) };
        // SAFETY: as above.
        unsafe { sum_of_parts.launch(&[run.workspace, dk, dv], run.stream) }
    }
}
