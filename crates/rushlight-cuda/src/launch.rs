//! The steps of a plan, turned into kernels and library calls.

use std::ops::Range;
use std::sync::Arc;

use rushlight_ir::convolution::Role;
use rushlight_ir::library::{Call, Library};
use rushlight_ir::plan::{Action, Narrowing, Place, Step};
use rushlight_ir::{Error, Plan, Result};

use crate::attention::AttentionPlan;
use crate::convolution::ConvolutionPlan;
use crate::driver::{Address, Stream};
use crate::kernels::{self, FewRows, Source};
use crate::matmul::{self, Bench, LibraryMatmul};
use crate::modules::Function;
use crate::own_kernels::OwnKernels;
use crate::provider::{self, Provider, Site};
use crate::run::{Resolve, Run};
use crate::shared::Shared;
use crate::threads::join;

/// The first CUDA whose graphs keep the overlap of chained kernels.
pub(crate) const FIRST_TO_CHAIN: (u32, u32) = (12, 3);

/// What was prepared for a step.
pub(crate) enum Launch {
    /// Our own kernels. A copy, a fill or a collective has none.
    Kernels(Vec<Function>),
    Matmul(LibraryMatmul),
    FewRows(Function, Vec<FewRows>),
    Own(Box<dyn OwnKernels>, Vec<Function>, Box<Call>),
    Attention(Arc<AttentionPlan>, Box<Call>),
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
            action if FewRows::of(action, &shared.gpu()).is_some() => return Ok(None),
            Action::Matmul(matmul) => match LibraryMatmul::new(matmul, &shared.cublas) {
                Ok(matmul) => Launch::Matmul(matmul),
                Err(reason) if matmul.scales.is_some() => return Err(reason),
                Err(reason) => {
                    let source = matmul::fallback(matmul, &reason, step.source);
                    Launch::Kernels(shared.modules.load(&[source])?)
                }
            },
            Action::Library(call) => match provider_of(call, shared)? {
                Provider::CudnnAttention(problem) => {
                    Launch::Attention(shared.attention.plan(problem, call)?, call.clone())
                }
                Provider::CudnnConvolution(problem) => {
                    let roles = [Role::Input, Role::Weight, Role::Output];
                    let places = roles.map(|role| call.place(role.into()));
                    Launch::Convolution(shared.convolution.plan(&problem)?, places)
                }
                Provider::Own(_) | Provider::Peers => return Ok(None),
            },
            _ => return Ok(None),
        }))
    };
    plan.steps.iter().map(launch).collect()
}

fn own_launches(plan: &Plan, shared: &Shared) -> Result<Vec<Launch>> {
    let sources = sources_of(plan, shared, shared.context.card.driver_version)?;
    let counts: Vec<_> = sources.iter().map(Vec::len).collect();
    let sources: Vec<_> = sources.into_iter().flatten().collect();
    let mut functions = shared.modules.load(&sources)?.into_iter();
    let launch = |(step, count): (&Step, usize)| {
        let mut functions = Vec::from_iter(functions.by_ref().take(count));
        if let Some(products) = FewRows::all_of(&step.action, &shared.gpu()) {
            return Ok(Launch::FewRows(functions.remove(0), products));
        }
        if let Action::Library(call) = &step.action
            && let Provider::Own(own) = provider_of(call, shared)?
        {
            return Ok(Launch::Own(own, functions, call.clone()));
        }
        Ok(Launch::Kernels(functions))
    };
    plan.steps.iter().zip(counts).map(launch).collect()
}

/// Only a plan that was not compiled for this site can hold an op that has no provider.
fn provider_of(call: &Call, site: &dyn Site) -> Result<Provider> {
    provider::choose(&call.op, site).map_err(Error::Unsupported)
}

/// The kernels of each step. Those of a decoding step are so short that they are chained, where the
/// GPU and a `driver`'s graphs can do that.
pub(crate) fn sources_of(
    plan: &Plan,
    site: &dyn Site,
    driver: (u32, u32),
) -> Result<Vec<Vec<Source>>> {
    let decodes = |step: &Step| matches!(&step.action, Action::Library(call) if matches!(call.op, Library::PagedAttention(_)));
    let chains = site.gpu().compute_capability >= (9, 0)
        && driver >= FIRST_TO_CHAIN
        && plan.inputs.iter().all(|input| !input.on_host)
        && plan.collectives().next().is_none()
        && plan.steps.iter().any(decodes);
    // Each run starts with a copy, which waits for all earlier runs, so only this plan's writes count.
    let written = chains.then(|| plan.written_regions());
    let is_written = |place: Place| written.as_ref().is_none_or(|all| all.contains(&place.region));
    let of_step = |step: &Step| {
        let sources = match FewRows::all_of(&step.action, &site.gpu()) {
            Some(products) => vec![kernels::few_rows(&products, &is_written, &site.gpu())],
            None => generated(&step.action, site)?,
        };
        Ok(if chains { sources.into_iter().map(Source::chained).collect() } else { sources })
    };
    plan.steps.iter().map(of_step).collect()
}

/// The kernels of an action that no library runs, and that is no product of few rows.
pub(crate) fn generated(action: &Action, site: &dyn Site) -> Result<Vec<Source>> {
    let gpu = &site.gpu();
    Ok(match action {
        Action::Kernel { kernel, .. } => vec![kernels::fused(kernel, gpu)],
        Action::Twins { kernel, places } => vec![kernels::twins(kernel, places.len(), gpu)],
        Action::FusedMatmul(fused) => vec![kernels::fused_matmul(fused, gpu)],
        Action::FusedLoss(fused) => kernels::fused_loss(fused, gpu),
        Action::Narrow(narrowing) => kernels::narrow(narrowing, gpu),
        Action::Library(call) => match provider_of(call, site)? {
            Provider::Own(own) => own.sources(call, gpu),
            Provider::CudnnAttention(_) | Provider::CudnnConvolution(_) | Provider::Peers => {
                Vec::new()
            }
        },
        Action::Matmul(_) | Action::Abreast(_) | Action::Copy { .. } | Action::Fill { .. } => {
            Vec::new()
        }
    })
}

/// The scratch memory of an action. Without a GPU's `libraries`, what they would run gets none.
pub(crate) fn workspace_bytes(
    action: &Action,
    site: &dyn Site,
    libraries: Option<&Shared>,
) -> Result<usize> {
    Ok(match action {
        _ if FewRows::of(action, &site.gpu()).is_some() => 0,
        Action::Matmul(matmul) if libraries.is_some() => matmul::workspace_bytes(matmul),
        Action::FusedLoss(fused) => kernels::fused_loss_workspace_bytes(fused),
        Action::Narrow(narrowing) => kernels::narrow_workspace_bytes(narrowing),
        Action::Library(call) => match (provider_of(call, site)?, libraries) {
            (Provider::Own(own), _) => own.workspace_bytes(&site.gpu()),
            (Provider::CudnnAttention(problem), Some(shared)) => {
                shared.attention.plan(problem, call)?.workspace_bytes()
            }
            (Provider::CudnnConvolution(problem), Some(shared)) => {
                shared.convolution.plan(&problem)?.workspace_bytes()
            }
            (Provider::Peers, _) | (_, None) => 0,
        },
        _ => 0,
    })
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
        let run = Run { resolve, workspace, fault, stream };
        // SAFETY: each kernel gets the parameters that its generator documents, and the caller
        // vouches for the memory.
        unsafe {
            let functions = match self {
                Launch::Kernels(functions) => functions,
                Launch::Matmul(matmul) => return matmul.queue(resolve, workspace, stream),
                Launch::FewRows(function, products) => {
                    let places = products.iter().flat_map(|product| product.places);
                    let table = Vec::from_iter(places.map(|place| place.map_or(0, resolve)));
                    return function.launch_on_struct(&table, stream);
                }
                Launch::Convolution(plan, places) => {
                    return plan.queue(places.map(resolve), workspace, stream);
                }
                Launch::Attention(plan, call) => return plan.queue(call, &run),
                Launch::Own(own, functions, call) => return own.queue(functions, call, &run),
            };
            let arguments = match step.action {
                Action::Copy { from, to, bytes } => {
                    return stream.copy(resolve(from), resolve(to), bytes);
                }
                Action::Fill { to, bytes, byte } => return stream.fill(resolve(to), bytes, byte),
                Action::FusedMatmul(ref fused) => {
                    return matmul::queue_fused(&functions[0], fused, &run);
                }
                Action::FusedLoss(ref fused) => return matmul::queue_loss(functions, fused, &run),
                Action::Twins { ref places, .. } => {
                    let table: Vec<Address> =
                        places.iter().flatten().copied().map(resolve).collect();
                    let arguments = [table.as_ptr().cast(), std::ptr::from_ref(&fault).cast()];
                    return functions[0].launch_with(arguments.into_iter(), stream);
                }
                Action::Kernel { ref places, .. } => {
                    places.iter().copied().map(resolve).chain([fault]).collect()
                }
                Action::Narrow(Narrowing { from, scaling, copies, .. }) => {
                    let parts = scaling.and_then(|it| it.largest).map_or(workspace, resolve);
                    let scale = scaling.map_or(0, |it| resolve(it.scale));
                    let [straight, turned] = copies.map(|copy| copy.map_or(0, resolve));
                    let guess = scaling.and_then(|it| it.guess);
                    let [used, next] = guess.map_or([0; 2], |it| [it.used, it.next].map(resolve));
                    vec![resolve(from), parts, scale, straight, turned, used, next]
                }
                Action::Matmul(ref matmul) => matmul::addresses(matmul, resolve).to_vec(),
                Action::Library(_) | Action::Abreast(_) => {
                    unreachable!("these have launches of their own")
                }
            };
            functions.iter().try_for_each(|function| function.launch(&arguments, stream))
        }
    }
}
