//! The steps of a plan, turned into kernels and library calls.

use std::ops::Range;
use std::sync::Arc;

use rushlight_ir::plan::{Action, Narrowing, Place, Step};
use rushlight_ir::{Plan, Result};

use crate::attention::{self, AttentionPlan};
use crate::convolution::ConvolutionPlan;
use crate::device::Shared;
use crate::driver::{Address, Stream};
use crate::kernels::{self, Gpu, Source};
use crate::matmul::{self, Bench, LibraryMatmul};
use crate::modules::Function;
use crate::threads::join;

/// The address of a place in the current run.
pub(crate) type Resolve<'a> = &'a dyn Fn(Place) -> Address;

/// What was prepared for a step.
pub(crate) enum Launch {
    /// Our own kernels. A copy or a fill has none.
    Kernels(Vec<Function>),
    Matmul(LibraryMatmul),
    Attention(Arc<AttentionPlan>),
    Convolution(Arc<ConvolutionPlan>, [Place; 3]),
}

/// Prepares each step of `plan`. The libraries choose their kernels while NVRTC compiles ours.
pub(crate) fn prepare(plan: &Plan, shared: &Shared) -> Result<Vec<Launch>> {
    let (by_library, ours) = join(|| library_launches(plan, shared), || own_launches(plan, shared));
    let launches = by_library?.into_iter().zip(ours?);
    Ok(launches.map(|(by_library, ours)| by_library.unwrap_or(ours)).collect())
}

fn library_launches(plan: &Plan, shared: &Shared) -> Result<Vec<Option<Launch>>> {
    let launch = |step: &Step| {
        Ok(Some(match &step.action {
            Action::Matmul(matmul) => match LibraryMatmul::new(matmul, &shared.cublas) {
                Ok(matmul) => Launch::Matmul(matmul),
                Err(reason) if matmul.scales.is_some() => return Err(reason),
                Err(reason) => {
                    let source = matmul::fallback(matmul, &reason, step.source);
                    Launch::Kernels(shared.modules.load(&[source])?)
                }
            },
            action if attention::goes_to_cudnn(action, &shared.context.card.gpu) => {
                Launch::Attention(shared.attention.plan(action)?)
            }
            Action::Convolution(pass) => {
                Launch::Convolution(shared.convolution.plan(&pass.problem)?, pass.places)
            }
            _ => return Ok(None),
        }))
    };
    plan.steps.iter().map(launch).collect()
}

fn own_launches(plan: &Plan, shared: &Shared) -> Result<Vec<Launch>> {
    let gpu = &shared.context.card.gpu;
    let sources: Vec<_> = plan.steps.iter().map(|step| generated(&step.action, gpu)).collect();
    let counts: Vec<_> = sources.iter().map(Vec::len).collect();
    let sources: Vec<_> = sources.into_iter().flatten().collect();
    let mut functions = shared.modules.load(&sources)?.into_iter();
    let launch = |count| Launch::Kernels(functions.by_ref().take(count).collect());
    Ok(counts.into_iter().map(launch).collect())
}

/// The kernels of an action that no library runs.
pub(crate) fn generated(action: &Action, gpu: &Gpu) -> Vec<Source> {
    match action {
        Action::Kernel { kernel, .. } => vec![kernels::fused(kernel, gpu)],
        Action::Twins { kernel, places } => vec![kernels::twins(kernel, places.len(), gpu)],
        Action::FusedMatmul(fused) => vec![kernels::fused_matmul(fused, gpu)],
        Action::AttentionGrad(grad) if !attention::goes_to_cudnn(action, gpu) => {
            kernels::attention_grad(grad, gpu)
        }
        Action::IndexAdd(add) => kernels::index_add(add, gpu),
        Action::Narrow(narrowing) => kernels::narrow(narrowing),
        Action::Sort(sort) => kernels::sort(sort),
        Action::Custom { kernel, .. } => vec![kernels::custom(kernel)],
        _ => Vec::new(),
    }
}

/// The scratch memory of any action but those that have to ask cuDNN.
pub(crate) fn workspace_bytes(action: &Action, gpu: &Gpu) -> usize {
    match action {
        Action::Matmul(matmul) => matmul::workspace_bytes(matmul),
        Action::AttentionGrad(grad) => {
            kernels::attention_grad_workspace(&grad.forward.problem, gpu)
        }
        Action::IndexAdd(add) => kernels::index_add_workspace(add),
        Action::Narrow(_) => kernels::NARROW_WORKSPACE,
        Action::Sort(sort) => kernels::sort_workspace(sort),
        _ => 0,
    }
}

/// Times the matmuls' algorithms, which overwrites `memory`. A failure only leaves them slower.
pub(crate) fn tune(
    launches: &mut [Launch],
    memory: Range<Address>,
    shared: &Shared,
    stream: &Stream,
) {
    let bench = Bench { memory, stream, modules: &shared.modules };
    for launch in launches {
        if let Launch::Matmul(matmul) = launch
            && let Err(error) = matmul.tune(&shared.tuner, &bench)
        {
            log::debug!("a matmul keeps its first algorithm: {error}");
        }
    }
}

impl Launch {
    /// Queues `step`.
    ///
    /// # Safety
    /// This must have been prepared for `step`, whose memory must be allocated until it has run.
    pub unsafe fn queue(
        &self,
        step: &Step,
        resolve: Resolve,
        fault: Address,
        stream: &Stream,
    ) -> Result<()> {
        let workspace = step.workspace.map_or(0, |workspace| resolve(workspace.place));
        // SAFETY: each kernel gets the parameters that its generator documents, and the caller
        // vouches for the memory.
        unsafe {
            let functions = match self {
                Launch::Kernels(functions) => functions,
                Launch::Matmul(matmul) => return matmul.queue(resolve, workspace, stream),
                Launch::Convolution(plan, places) => {
                    return plan.queue(places.map(resolve), workspace, stream);
                }
                Launch::Attention(plan) => {
                    return plan.queue(&step.action, resolve, workspace, stream);
                }
            };
            let arguments = match step.action {
                Action::Copy { from, to, bytes } => {
                    return stream.copy(resolve(from), resolve(to), bytes);
                }
                Action::Fill { to, bytes, byte } => return stream.fill(resolve(to), bytes, byte),
                Action::FusedMatmul(ref fused) => {
                    return matmul::queue_fused(&functions[0], fused, resolve, fault, stream);
                }
                Action::AttentionGrad(ref grad) => {
                    return attention::queue_own_grad(functions, grad, resolve, workspace, stream);
                }
                Action::Twins { ref places, .. } => {
                    let table: Vec<Address> =
                        places.iter().flatten().copied().map(resolve).collect();
                    let arguments = [table.as_ptr().cast(), std::ptr::from_ref(&fault).cast()];
                    return functions[0].launch_with(arguments.into_iter(), stream);
                }
                Action::Kernel { ref places, .. } => {
                    places.iter().copied().map(resolve).chain([fault]).collect()
                }
                Action::IndexAdd(ref add) => {
                    vec![resolve(add.target), resolve(add.indices), resolve(add.values), workspace]
                }
                Action::Narrow(Narrowing { from, scale, copies, .. }) => {
                    let [straight, turned] = copies.map(|copy| copy.map_or(0, resolve));
                    vec![resolve(from), workspace, resolve(scale), straight, turned]
                }
                Action::Sort(sort) => vec![resolve(sort.keys), resolve(sort.positions), workspace],
                Action::Custom { ref places, .. } => places.iter().copied().map(resolve).collect(),
                Action::Matmul(ref matmul) => matmul::addresses(matmul, resolve).to_vec(),
                Action::Attention(_) | Action::Convolution(_) => Vec::new(),
            };
            functions.iter().try_for_each(|function| function.launch(&arguments, stream))
        }
    }
}
