//! Launching our own kernels for attention and its gradient.

use std::ptr::from_ref;

use cudarc::driver::sys::CUtensorMap;
use rushlight_ir::Result;
use rushlight_ir::library::{AttentionProblem, Call, Role};

use super::layout::{strides, vector_sizes};
use crate::driver::Address;
use crate::kernels::attention::{Workspace, hopper, mma};
use crate::kernels::{Gpu, Source};
use crate::modules::Function;
use crate::own_kernels::OwnKernels;
use crate::run::Run;
use crate::tensor_map::tensor_map;

/// The instructions that the kernels multiply with.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Family {
    Mma,
    Hopper,
}

/// Either pass.
pub(crate) struct OwnAttention {
    family: Family,
    problem: AttentionProblem,
    is_gradient: bool,
    workspace: Workspace,
}

impl OwnAttention {
    pub fn new(family: Family, problem: AttentionProblem, is_gradient: bool, gpu: &Gpu) -> Self {
        let workspace = match family {
            Family::Mma => mma::workspace(&problem, is_gradient, gpu),
            Family::Hopper => hopper::workspace(&problem, is_gradient, gpu),
        };
        Self { family, problem, is_gradient, workspace }
    }

    /// As `Maps` in `sweep.cuh` lists them. The forward pass uses only the first three.
    fn maps(&self, call: &Call, run: &Run<'_>) -> Result<Vec<CUtensorMap>> {
        let map = |role| {
            let sizes = vector_sizes(&self.problem, role);
            let strides = strides(call.heads(role), sizes);
            let outer = [2, 1, 0].map(|axis| (sizes[axis], strides[axis]));
            tensor_map(run.address(call, role), self.problem.head_size, &outer, hopper::BOX)
        };
        let last = if self.is_gradient { Role::OutputGrad } else { Role::Output };
        [Role::Queries, Role::Keys, Role::Values, Role::Output, last].into_iter().map(map).collect()
    }
}

impl OwnKernels for OwnAttention {
    fn sources(&self, call: &Call, gpu: &Gpu) -> Vec<Source> {
        match self.family {
            Family::Mma => mma::sources(&self.problem, self.is_gradient, call, gpu),
            Family::Hopper => hopper::sources(&self.problem, self.is_gradient, gpu),
        }
    }

    fn workspace_bytes(&self, _: &Gpu) -> usize {
        self.workspace.bytes
    }

    unsafe fn queue(&self, functions: &[Function], call: &Call, run: &Run<'_>) -> Result<()> {
        let Workspace { parts, terms, seers, part_sums, fixed_point, .. } = self.workspace;
        let [sweeps_twice, peaks, totals] =
            fixed_point.unwrap_or_default().map(|offset| run.workspace + offset as u64);
        if fixed_point.is_some() {
            // SAFETY: the word lies in the workspace, for which the caller vouches.
            unsafe { run.stream.fill(sweeps_twice, size_of::<u32>(), 0)? };
        }
        let arguments = Arguments {
            terms: run.workspace + terms as u64,
            seers: run.workspace + seers as u64,
            part_sums: run.workspace + part_sums as u64,
            sweeps_twice,
            peaks,
            totals,
            parts: parts as u32,
            ..Arguments::of(&self.problem, call, run)
        };
        let maps = if self.family == Family::Hopper { self.maps(call, run)? } else { Vec::new() };
        let parameters = [from_ref(&arguments).cast(), maps.as_ptr().cast()];
        // SAFETY: each kernel takes the first parameter, and only Hopper's sweeps the second, which is
        // then filled. The driver reads no more than a kernel takes. The caller vouches for the memory.
        functions
            .iter()
            .try_for_each(|one| unsafe { one.launch_with(parameters.into_iter(), run.stream) })
    }
}

/// The address, and the strides of entries, heads and positions.
type Heads = [u64; 4];

/// As `arguments.cuh` declares it. What a pass lacks is 0.
#[derive(Default)]
#[repr(C)]
struct Arguments {
    q: Heads,
    k: Heads,
    v: Heads,
    output: Heads,
    d_output: Heads,
    dq: Heads,
    dk: Heads,
    dv: Heads,
    scale: Address,
    cap: Address,
    sinks: Address,
    dropout_key: Address,
    ranges: Address,
    log_sum_exp: Address,
    terms: Address,
    seers: Address,
    part_sums: Address,
    sweeps_twice: Address,
    peaks: Address,
    totals: Address,
    batch: u32,
    heads: u32,
    kv_heads: u32,
    queries: u32,
    keys: u32,
    parts: u32,
}

impl Arguments {
    /// All but what lies in the workspace.
    fn of(problem: &AttentionProblem, call: &Call, run: &Run<'_>) -> Arguments {
        let address = |role| run.address_or_zero(call, role);
        let heads = |role| {
            if call.optional(role).is_none() {
                return Heads::default();
            }
            let of = call.heads(role);
            [
                address(role),
                of.batch_stride as u64,
                of.head_stride as u64,
                of.position_stride as u64,
            ]
        };
        Arguments {
            q: heads(Role::Queries),
            k: heads(Role::Keys),
            v: heads(Role::Values),
            output: heads(Role::Output),
            d_output: heads(Role::OutputGrad),
            dq: heads(Role::QueriesGrad),
            dk: heads(Role::KeysGrad),
            dv: heads(Role::ValuesGrad),
            scale: address(Role::Scale),
            cap: address(Role::Cap),
            sinks: address(Role::Sinks),
            dropout_key: address(Role::DropoutKey),
            ranges: address(Role::Ranges),
            log_sum_exp: address(Role::LogSumExp),
            batch: problem.batch as u32,
            heads: problem.heads as u32,
            kv_heads: problem.kv_heads as u32,
            queries: problem.queries as u32,
            keys: problem.keys as u32,
            ..Arguments::default()
        }
    }
}
