//! The steps of a plan, turned into kernels and library calls.

use std::sync::Arc;

use rushlight_ir::plan::{Action, Place, Step};
use rushlight_ir::{Plan, Result};

use crate::attention::AttentionPlan;
use crate::device::Shared;
use crate::driver::{Address, Stream};
use crate::kernels::{self, Gpu, Source};
use crate::matmul::{self, LibraryMatmul};
use crate::modules::Function;

/// The address of a place in the current run.
pub(crate) type Resolve<'a> = &'a dyn Fn(Place) -> Address;

/// What was prepared for a step.
pub(crate) enum Launch {
    /// Our own kernels. A copy or a fill has none.
    Kernels(Vec<Function>),
    Matmul(LibraryMatmul),
    Attention(Arc<AttentionPlan>),
}

/// Prepares each step of `plan`.
pub(crate) fn prepare(plan: &Plan, shared: &Shared) -> Result<Vec<Launch>> {
    let (mut sources, mut prepared) = (Vec::new(), Vec::new());
    for step in &plan.steps {
        let first = sources.len();
        let mut library = None;
        match &step.action {
            Action::Matmul(matmul) => match LibraryMatmul::new(matmul, &shared.cublas) {
                Ok(matmul) => library = Some(Launch::Matmul(matmul)),
                Err(reason) => sources.push(matmul::fallback(matmul, &reason, step.source)),
            },
            action @ (Action::Attention(_) | Action::AttentionGrad(_)) => {
                library = Some(Launch::Attention(shared.attention.plan(action)?));
            }
            action => sources.extend(generated(action, &shared.context.card.gpu)),
        }
        prepared.push((library, sources.len() - first));
    }
    let mut functions = shared.modules.load(&sources)?.into_iter();
    let launch = |(library, kernels): (Option<Launch>, usize)| {
        library.unwrap_or_else(|| Launch::Kernels(functions.by_ref().take(kernels).collect()))
    };
    Ok(prepared.into_iter().map(launch).collect())
}

/// The kernels of an action that no library runs.
pub(crate) fn generated(action: &Action, gpu: &Gpu) -> Vec<Source> {
    match action {
        Action::Kernel { kernel, .. } => vec![kernels::fused(kernel, gpu)],
        Action::IndexAdd(add) => kernels::index_add(add, gpu),
        _ => Vec::new(),
    }
}

/// The scratch memory of any action but attention, which has to ask cuDNN.
pub(crate) fn workspace_bytes(action: &Action) -> usize {
    match action {
        Action::Matmul(matmul) => matmul::workspace_bytes(matmul),
        Action::IndexAdd(add) => kernels::index_add_workspace(add),
        _ => 0,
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
                Launch::Attention(plan) => {
                    return plan.queue(&step.action, resolve, workspace, stream);
                }
            };
            let arguments = match step.action {
                Action::Copy { from, to, bytes } => {
                    return stream.copy(resolve(from), resolve(to), bytes);
                }
                Action::Fill { to, bytes, byte } => return stream.fill(resolve(to), bytes, byte),
                Action::Kernel { ref places, .. } => {
                    places.iter().copied().map(resolve).chain([fault]).collect()
                }
                Action::IndexAdd(ref add) => {
                    vec![resolve(add.target), resolve(add.indices), resolve(add.values), workspace]
                }
                Action::Matmul(ref matmul) => matmul::addresses(matmul, resolve).to_vec(),
                Action::Attention(_) | Action::AttentionGrad(_) => Vec::new(),
            };
            functions.iter().try_for_each(|function| function.launch(&arguments, stream))
        }
    }
}
