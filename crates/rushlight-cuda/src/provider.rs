//! The one place that decides what runs a library op, on a real GPU and in plans without one.

use std::sync::Arc;

use rushlight_ir::Result;
use rushlight_ir::convolution::ConvolutionProblem;
use rushlight_ir::custom::CustomKernel;
use rushlight_ir::library::{
    AttentionProblem, Call, IndexAdd, Library, PagedAttention, PutRows, Role, Sort,
};

use crate::attention::{Family, OwnAttention, cudnn_scratch_bytes, suits_cudnn};
use crate::driver::{Address, Stream};
use crate::kernels::attention::{hopper, mma, paged};
use crate::kernels::delta::Chunked;
use crate::kernels::grouped::Grouped;
use crate::kernels::{self, Gpu, Source};
use crate::launch::Resolve;
use crate::modules::Function;

/// cuDNN's gradient may take one part in this many of the GPU's memory as scratch.
const CUDNN_SCRATCH_SHARE: usize = 16;

/// All that a choice may depend on. No answer ever changes.
pub(crate) trait Site {
    fn gpu(&self) -> Gpu;

    fn memory_bytes(&self) -> usize;

    /// Why cuDNN cannot run the forward pass, or the gradient too if that is wanted.
    fn cudnn_declines_attention(&self, _: &AttentionProblem, with_gradient: bool)
    -> Option<String>;

    fn cudnn_declines_convolution(&self, _: &ConvolutionProblem) -> Option<String>;
}

/// What runs a library op.
pub(crate) enum Provider {
    Own(Box<dyn OwnKernels>),
    CudnnAttention(AttentionProblem),
    CudnnConvolution(ConvolutionProblem),
    /// The communicator that a run is given.
    Peers,
}

/// Kernels of our own for one library op.
pub(crate) trait OwnKernels: Send {
    fn sources(&self, call: &Call, gpu: &Gpu) -> Vec<Source>;

    fn workspace_bytes(&self, _: &Gpu) -> usize {
        0
    }

    /// # Safety
    /// `functions` must be those of [`OwnKernels::sources`] for `call`, whose memory and workspace
    /// must be allocated until they have run.
    unsafe fn queue(&self, functions: &[Function], call: &Call, run: &Run<'_>) -> Result<()>;
}

/// Where and on what a step runs.
pub(crate) struct Run<'a> {
    pub resolve: Resolve<'a>,
    pub workspace: Address,
    /// The record of the first index out of range.
    pub fault: Address,
    pub stream: &'a Stream,
}

/// The provider of `op`, or why it has none and must be expanded.
pub(crate) fn choose(op: &Library, site: &dyn Site) -> std::result::Result<Provider, String> {
    Ok(match op {
        Library::Attention(problem) => attention_passes(problem, site)?.forward,
        Library::AttentionGrad(problem) => attention_passes(problem, site)?.gradient,
        Library::Convolution(problem) => match site.cudnn_declines_convolution(problem) {
            Some(reason) => return Err(reason),
            None => Provider::CudnnConvolution(*problem),
        },
        Library::IndexAdd(add) => Provider::Own(Box::new(*add)),
        Library::PutRows(put) => Provider::Own(Box::new(*put)),
        Library::PagedAttention(op) => Provider::Own(Box::new(*op)),
        Library::PackedProduct(_) => unreachable!("it is launched as any product of few rows"),
        Library::GroupedProduct(op) => Provider::Own(Box::new(Grouped::product(*op, &site.gpu()))),
        Library::GroupedOuter(op) => Provider::Own(Box::new(Grouped::outer(*op, &site.gpu()))),
        Library::DeltaRule(rule) => {
            Provider::Own(Box::new(Chunked { rule: *rule, is_gradient: false }))
        }
        Library::DeltaRuleGrad(op) => {
            Provider::Own(Box::new(Chunked { rule: op.0, is_gradient: true }))
        }
        Library::DeltaSteps(op) => Provider::Own(Box::new(*op)),
        Library::Collective(_) => Provider::Peers,
        Library::Sort(sort) => Provider::Own(Box::new(*sort)),
        Library::Custom(kernel) => Provider::Own(Box::new(kernel.clone())),
    })
}

/// Chosen together, since they must draw the same dropout mask.
struct Passes {
    forward: Provider,
    gradient: Provider,
}

/// The `mma.sync` kernels take all that anything takes, and give way where another is faster.
fn attention_passes(
    problem: &AttentionProblem,
    site: &dyn Site,
) -> std::result::Result<Passes, String> {
    let gpu = site.gpu();
    if let Some(reason) = mma::decline(problem, &gpu) {
        return Err(reason);
    }
    let family = if hopper::suits(problem, &gpu) { Family::Hopper } else { Family::Mma };
    // Only cuDNN knows the mask that it has drawn, so under dropout it takes both passes or neither.
    let drops = problem.dropout_bits != 0;
    let is_slower = problem.head_size > 128 || (family == Family::Mma && problem.keys > 1024);
    let with_gradient = (drops || is_slower)
        && cudnn_scratch_bytes(problem) <= site.memory_bytes() / CUDNN_SCRATCH_SHARE;
    let by_cudnn = (with_gradient || !drops)
        && suits_cudnn(problem, &gpu)
        && site.cudnn_declines_attention(problem, with_gradient).is_none();
    let provider = |by_cudnn, is_gradient| match by_cudnn {
        true => Provider::CudnnAttention(*problem),
        false => Provider::Own(Box::new(OwnAttention::new(family, *problem, is_gradient, &gpu))),
    };
    Ok(Passes {
        forward: provider(by_cudnn, false),
        gradient: provider(by_cudnn && with_gradient, true),
    })
}

impl Run<'_> {
    pub fn address(&self, call: &Call, role: Role) -> Address {
        (self.resolve)(call.place(role))
    }

    /// # Safety
    /// `arguments` must be the parameters of each function, with memory that outlasts its launch.
    unsafe fn launch_each(&self, functions: &[Function], arguments: &[Address]) -> Result<()> {
        // SAFETY: the caller's promise.
        functions.iter().try_for_each(|one| unsafe { one.launch(arguments, self.stream) })
    }
}

impl OwnKernels for IndexAdd {
    fn sources(&self, call: &Call, _: &Gpu) -> Vec<Source> {
        kernels::index_add(self, call)
    }

    fn workspace_bytes(&self, _: &Gpu) -> usize {
        kernels::index_add_workspace(self)
    }

    unsafe fn queue(&self, functions: &[Function], call: &Call, run: &Run<'_>) -> Result<()> {
        let [target, indices, values] =
            [Role::Target, Role::Indices, Role::Values].map(|role| run.address(call, role));
        // SAFETY: these are the kernels' parameters, and the caller vouches for the memory.
        unsafe { run.launch_each(functions, &[target, indices, values, run.workspace]) }
    }
}

impl OwnKernels for PutRows {
    fn sources(&self, call: &Call, _: &Gpu) -> Vec<Source> {
        vec![kernels::put_rows(self, call)]
    }

    unsafe fn queue(&self, functions: &[Function], call: &Call, run: &Run<'_>) -> Result<()> {
        let mut arguments = Vec::from_iter(call.places().map(run.resolve));
        arguments.extend([self.rows as u64, self.count as u64, run.fault]);
        // SAFETY: these are the kernel's parameters, and the caller vouches for the memory.
        unsafe { run.launch_each(functions, &arguments) }
    }
}

impl OwnKernels for PagedAttention {
    fn sources(&self, _: &Call, gpu: &Gpu) -> Vec<Source> {
        paged::paged(self, gpu)
    }

    fn workspace_bytes(&self, gpu: &Gpu) -> usize {
        paged::paged_workspace(self, gpu)
    }

    unsafe fn queue(&self, functions: &[Function], call: &Call, run: &Run<'_>) -> Result<()> {
        use Role::*;
        let roles = [Queries, Cache, Pages, Lengths, Window, Scale, Cap, Sinks, Output];
        let mut fields = Vec::from(roles.map(|role| call.optional(role).map_or(0, run.resolve)));
        fields.extend([run.workspace, run.fault, self.pages as u64, self.width as u64]);
        // SAFETY: these are the kernels' arguments, and the caller vouches for the memory.
        functions.iter().try_for_each(|one| unsafe { one.launch_on_struct(&fields, run.stream) })
    }
}

impl OwnKernels for Sort {
    fn sources(&self, _: &Call, _: &Gpu) -> Vec<Source> {
        kernels::sort(self)
    }

    fn workspace_bytes(&self, _: &Gpu) -> usize {
        kernels::sort_workspace(self)
    }

    unsafe fn queue(&self, functions: &[Function], call: &Call, run: &Run<'_>) -> Result<()> {
        let [keys, positions] = [Role::Keys, Role::Indices].map(|role| run.address(call, role));
        // SAFETY: these are the kernels' parameters, and the caller vouches for the memory.
        unsafe { run.launch_each(functions, &[keys, positions, run.workspace]) }
    }
}

impl OwnKernels for Arc<CustomKernel> {
    fn sources(&self, _: &Call, _: &Gpu) -> Vec<Source> {
        vec![kernels::custom(self)]
    }

    unsafe fn queue(&self, functions: &[Function], call: &Call, run: &Run<'_>) -> Result<()> {
        let arrays = Vec::from_iter(call.places().map(run.resolve));
        // SAFETY: the kernel takes its arrays in this order, and the caller vouches for the memory.
        unsafe { run.launch_each(functions, &arrays) }
    }
}
