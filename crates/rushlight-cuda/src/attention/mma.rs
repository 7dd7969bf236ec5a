//! Launching attention and its gradient on `mma.sync`.

use rushlight_ir::Result;
use rushlight_ir::library::{AttentionProblem, Call, Role};

use crate::driver::Address;
use crate::kernels::mma_attention::{self, Workspace};
use crate::kernels::{Gpu, Source};
use crate::modules::Function;
use crate::provider::{OwnKernels, Run};

pub(crate) struct MmaForward(pub AttentionProblem);

pub(crate) struct MmaGradient(AttentionProblem, Workspace);

impl MmaGradient {
    pub fn new(problem: AttentionProblem, gpu: &Gpu) -> MmaGradient {
        MmaGradient(problem, Workspace::of(&problem, gpu))
    }
}

impl OwnKernels for MmaForward {
    fn sources(&self, call: &Call, gpu: &Gpu) -> Vec<Source> {
        vec![mma_attention::forward(&self.0, call, gpu)]
    }

    unsafe fn queue(&self, functions: &[Function], call: &Call, run: &Run<'_>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { Arguments::of(&self.0, call, run).launch(functions, run) }
    }
}

impl OwnKernels for MmaGradient {
    fn sources(&self, call: &Call, gpu: &Gpu) -> Vec<Source> {
        mma_attention::gradient(&self.0, call, gpu)
    }

    fn workspace_bytes(&self, _: &Gpu) -> usize {
        self.1.bytes
    }

    unsafe fn queue(&self, functions: &[Function], call: &Call, run: &Run<'_>) -> Result<()> {
        let MmaGradient(problem, workspace) = self;
        let arguments = Arguments {
            terms: run.workspace + workspace.terms as u64,
            seers: run.workspace + workspace.seers as u64,
            part_sums: run.workspace + workspace.part_sums as u64,
            parts: workspace.parts as u32,
            ..Arguments::of(problem, call, run)
        };
        // SAFETY: the caller's promise.
        unsafe { arguments.launch(functions, run) }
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
        let address = |role| call.optional(role).map_or(0, run.resolve);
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

    /// # Safety
    /// `functions` must be of this family and for this problem, and the memory that the arguments
    /// name must be allocated until they have run.
    unsafe fn launch(&self, functions: &[Function], run: &Run<'_>) -> Result<()> {
        let arguments = [std::ptr::from_ref(self).cast()];
        // SAFETY: this is each kernel's one parameter, and the caller vouches for the memory.
        functions
            .iter()
            .try_for_each(|one| unsafe { one.launch_with(arguments.into_iter(), run.stream) })
    }
}
