//! The one place that decides what runs a library op, on a real GPU and in plans without one.

use rushlight_ir::convolution::ConvolutionProblem;
use rushlight_ir::library::{AttentionProblem, Library};

use crate::attention::{Family, OwnAttention, cudnn_scratch_bytes, suits_cudnn};
use crate::kernels::Gpu;
use crate::kernels::attention::{hopper, mma};
use crate::kernels::delta::Chunked;
use crate::kernels::grouped::Grouped;
use crate::own_kernels::OwnKernels;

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
    let provider = |by_cudnn: bool, is_gradient| {
        if by_cudnn {
            Provider::CudnnAttention(*problem)
        } else {
            Provider::Own(Box::new(OwnAttention::new(family, *problem, is_gradient, &gpu)))
        }
    };
    Ok(Passes {
        forward: provider(by_cudnn, false),
        gradient: provider(by_cudnn && with_gradient, true),
    })
}
