//! A plan whose steps are ready to run, one after another.

use std::sync::{Arc, Mutex};

use rushlight_ir::backend::{Bindings, Buffer, IndexFault, Program};
use rushlight_ir::library::{Call, Library};
use rushlight_ir::plan::Action;
use rushlight_ir::streams::{HostMarker, Span};
use rushlight_ir::{Error, Plan, Result};

use crate::buffers::address_of;
use crate::kernel::Kernels;
use crate::launch::{Launch, Run};
use crate::lock::lock;
use crate::memory::{Address, Block};
use crate::workers::Workers;
use crate::{attention, convolution, delta, matmul, moves, sort};

/// What a device shares with its programs.
pub struct Shared {
    pub workers: Workers,
    /// Its lock is held by all that uses the contents of a buffer, so no two of those overlap.
    pub fault: Mutex<Option<IndexFault>>,
}

pub struct CpuProgram {
    plan: Plan,
    launches: Vec<Launch>,
    /// An aligned copy of the scalar slots.
    scalars: Block,
    shared: Arc<Shared>,
}

impl CpuProgram {
    pub fn new(plan: Plan, shared: &Arc<Shared>) -> Result<CpuProgram> {
        let workers = &shared.workers;
        let mut kernels = Kernels::default();
        let launches = plan.steps.iter().map(|step| match step.action.clone() {
            Action::Kernel { kernel, places } => kernels.prepare(kernel, places, workers),
            Action::Twins { kernel, places } => {
                let twin = |places| kernels.prepare(kernel.clone(), places, workers);
                places.into_iter().map(twin).collect::<Result<_>>().map(last_first)
            }
            Action::Matmul(action) => matmul::prepare(action, workers),
            Action::Abreast(_) => unreachable!("the CPU takes one product at a time"),
            Action::Narrow(_) => unreachable!("the CPU takes no 8-bit factors"),
            Action::FusedMatmul(_) | Action::FusedLoss(_) => {
                unreachable!("the CPU fuses nothing into a matmul")
            }
            Action::Library(call) => prepare_library(*call, workers),
            Action::Copy { from, to, bytes } => Ok(moves::copy(from, to, bytes)),
            Action::Fill { to, bytes, byte } => Ok(moves::fill(to, bytes, byte)),
        });
        let launches: Vec<Launch> = launches.collect::<Result<_>>()?;
        let scalars = Block::new(plan.scalars * rushlight_ir::plan::SCALAR_SLOT_BYTES)?;
        Ok(CpuProgram { plan, launches, scalars, shared: Arc::clone(shared) })
    }
}

fn prepare_library(call: Call, workers: &Workers) -> Result<Launch> {
    match call.op {
        Library::Attention(problem) => attention::prepare_forward(problem, call, workers),
        Library::AttentionGrad(problem) => attention::prepare_backward(problem, call, workers),
        Library::Convolution(problem) => convolution::prepare(problem, call, workers),
        Library::IndexAdd(add) => Ok(moves::index_add(add, call, workers)),
        Library::PutRows(put) => Ok(moves::put_rows(put, call)),
        Library::PagedAttention(op) => attention::prepare_paged(op, call, workers),
        Library::PackedProduct(op) => matmul::prepare_packed(op, call, workers),
        Library::GroupedProduct(op) => matmul::prepare_grouped(op, call, workers),
        Library::GroupedOuter(op) => matmul::prepare_outer(op, call, workers),
        Library::DeltaSteps(op) => delta::prepare_steps(op, call, workers),
        Library::DeltaRule(_) | Library::DeltaRuleGrad(_) => {
            unreachable!("its fallback is recorded for the CPU")
        }
        Library::Sort(sort) => sort::prepare(sort, call, workers),
        // The run itself takes it to the other ranks.
        Library::Collective(_) => Ok(Launch::new(|_| None)),
        Library::Custom(_) => unreachable!("a kernel's fallback is recorded for the CPU"),
    }
}

/// Only tests plan twins for a CPU. In this order, two that depend on each other go wrong.
fn last_first(twins: Vec<Launch>) -> Launch {
    Launch::new(move |run| twins.iter().rev().fold(None, |fault, twin| twin.run(run).or(fault)))
}

impl Program for CpuProgram {
    fn plan(&self) -> &Plan {
        &self.plan
    }

    fn run(&mut self, bindings: &Bindings<'_>) -> Result<()> {
        self.run_steps(bindings, |launch| launch())
    }

    fn run_timed(&mut self, bindings: &Bindings<'_>) -> Result<Vec<Span>> {
        let mut spans = Vec::with_capacity(self.launches.len());
        self.run_steps(bindings, |launch| {
            let start = HostMarker::now();
            launch().map(|()| spans.push([start, HostMarker::now()]))
        })?;
        Ok(spans)
    }
}

impl CpuProgram {
    /// Runs each step inside a call of `around`.
    fn run_steps(
        &mut self,
        bindings: &Bindings<'_>,
        mut around: impl FnMut(&mut dyn FnMut() -> Result<()>) -> Result<()>,
    ) -> Result<()> {
        let fault = &mut *lock(&self.shared.fault);
        let slots = bindings.scalars.get(..self.plan.scalars).ok_or_else(too_few)?;
        bytemuck::cast_slice_mut(self.scalars.as_floats()).copy_from_slice(slots.as_flattened());
        let run = Run {
            workers: &self.shared.workers,
            inputs: addresses(bindings.inputs, self.plan.inputs.iter().map(|input| input.bytes))?,
            outputs: addresses(bindings.outputs, self.plan.outputs.iter().copied())?,
            arenas: addresses(bindings.arenas, self.plan.arenas.iter().copied())?,
            host: bindings.host.map(|it| address_of(it, self.plan.host_bytes)).transpose()?,
            scalars: self.scalars.touch(),
        };
        for (step, launch) in self.plan.steps.iter().zip(&self.launches) {
            around(&mut || match step.action.collective() {
                Some((op, places)) => moves::exchange(op, places, &run, bindings.peers()?),
                None => {
                    *fault = fault.or(launch.run(&run));
                    Ok(())
                }
            })?;
        }
        Ok(())
    }
}

fn addresses(buffers: &[Buffer], sizes: impl Iterator<Item = usize>) -> Result<Vec<Address>> {
    let address = |(index, bytes)| address_of(buffers.get(index).ok_or_else(too_few)?, bytes);
    sizes.enumerate().map(address).collect()
}

fn too_few() -> Error {
    Error::Failed("a run was given fewer buffers or scalars than its plan has".into())
}
