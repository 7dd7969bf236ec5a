//! Evaluation: from recorded nodes to a run on the device.

mod ahead;
mod capture;
#[cfg(not(target_family = "wasm"))]
pub(crate) mod exchange;
mod health;
mod lanes;
mod memory;
pub(crate) mod node;
mod party;
mod peers;
mod plan_cache;
mod profiling;
pub(crate) mod recent;
mod recording;

use std::sync::Arc;

use rushlight_ir::backend::{Bindings, Buffer, Download, IndexFault};
use rushlight_ir::graph::Economy;
use rushlight_ir::plan::SCALAR_SLOT_BYTES;
use rushlight_ir::{self as ir, Backend, Graph};

pub(crate) use self::ahead::Ahead;
use self::capture::{Binding, Capture, Walk};
use self::health::Health;
pub(crate) use self::health::Mark;
#[cfg(not(target_family = "wasm"))]
pub(crate) use self::health::Reports;
pub(crate) use self::lanes::Lane;
use self::memory::{Hosted, Scratch};
use self::node::{Data, Stored};
use self::party::Party;
use self::peers::RunPeers;
use self::plan_cache::PlanCache;
pub(crate) use self::recording::Recording;
use crate::profile::{HostWork, Recorder};
use crate::variable::PendingWrite;
use crate::{Error, ErrorKind, Result, Tensor};

pub(crate) struct Engine {
    pub plans: PlanCache,
    pub scratch: Scratch,
    pub hosted: Hosted,
    pub economy: Economy,
    /// The most that the buffers on the device may take.
    pub buffer_limit: Option<usize>,
    pub health: Health,
    /// The failure of a flush that had no caller to tell.
    pub deferred: Option<Error>,
    /// The stream that work goes to, unless that is the main one.
    lane: Option<Arc<Lane>>,
    pub recorder: Option<Recorder>,
    pub compile_nanos: u64,
    pub backend: Arc<dyn Backend>,
}

impl Engine {
    pub fn new(backend: Box<dyn Backend>) -> Engine {
        let (plans, scratch, hosted, economy, health) = Default::default();
        Engine {
            plans,
            scratch,
            hosted,
            economy,
            buffer_limit: None,
            health,
            deferred: None,
            lane: None,
            recorder: None,
            compile_nanos: 0,
            backend: backend.into(),
        }
    }

    /// Evaluates `roots` and carries out `writes`. On an error before the launch, it abandons them.
    pub fn flush(&mut self, roots: &[&Tensor], writes: &[PendingWrite]) -> Result<()> {
        let began = if roots.is_empty() && writes.is_empty() { None } else { self.clock() };
        let result = self.try_flush(roots, writes);
        self.note(HostWork::Submit, began);
        if result.is_err() {
            writes.iter().for_each(PendingWrite::abandon);
        }
        result
    }

    fn try_flush(&mut self, roots: &[&Tensor], writes: &[PendingWrite]) -> Result<()> {
        let capture = self.capture(roots, writes)?;
        self.run(capture, writes)
    }

    /// Does all of a flush but its launch, and abandons its writes.
    pub fn rehearse(&mut self, roots: &[&Tensor], writes: &[PendingWrite]) -> Result<()> {
        let result = self.capture(roots, writes).and_then(|capture| {
            let Capture { mut graph, inputs, scalars, outputs, .. } = capture;
            let (inputs, _) = self.bind_all(&mut graph, &inputs)?;
            let outputs = outputs.iter().map(|output| Ok(self.home_for(output)?.buffer));
            let outputs: Vec<Buffer> = outputs.collect::<Result<_>>()?;
            self.select(graph).map_err(|error| self.error(error))?;
            let (arenas, host) = self.scratch_for_plan()?;
            let (inputs, outputs, arenas, host) = (&inputs, &outputs, &arenas, host.as_ref());
            let bindings =
                Bindings { inputs, outputs, arenas, host, scalars: &scalars, peers: None };
            self.plans.selected().warm_up(&bindings).map_err(|error| self.error(error))
        });
        writes.iter().for_each(PendingWrite::abandon);
        result
    }

    /// The graph that a flush would run. Its writes are abandoned.
    pub fn draft(&mut self, roots: &[&Tensor], writes: &[PendingWrite]) -> Result<Graph> {
        let result =
            self.capture(roots, writes).and_then(|Capture { mut graph, inputs, .. }| {
                self.bind_all(&mut graph, &inputs).map(|_| graph)
            });
        writes.iter().for_each(PendingWrite::abandon);
        result
    }

    fn capture(&mut self, roots: &[&Tensor], writes: &[PendingWrite]) -> Result<Capture> {
        if let Some(error) = self.deferred.take() {
            return Err(error);
        }
        self.health.take_reports();
        let mut walk = Walk::new(roots, writes);
        let uninitialized = walk.uninitialized();
        if !uninitialized.is_empty() {
            // First values get a plan of their own, so that a loop's first step is like the rest.
            drop(walk);
            let first_values: Vec<&Tensor> = uninitialized.iter().collect();
            self.run(Walk::new(&first_values, &[]).capture(&[]), &[])?;
            drop(uninitialized);
            walk = Walk::new(roots, writes);
        }
        Ok(walk.capture(writes))
    }

    fn run(&mut self, capture: Capture, writes: &[PendingWrite]) -> Result<()> {
        let Capture { mut graph, inputs, scalars, outputs, party } = capture;
        if outputs.is_empty() && writes.is_empty() {
            return Ok(());
        }
        let (inputs, inherited) = self.bind_all(&mut graph, &inputs)?;
        let may_fault = party.is_some() || graph.nodes.iter().any(|node| node.op.checks_indices());
        let stored: Vec<Stored> =
            outputs.iter().map(|t| self.home_for(t)).collect::<Result<_>>()?;
        self.select(graph).map_err(|error| self.error(error))?;
        let buffers: Vec<Buffer> = stored.iter().map(|stored| stored.buffer.clone()).collect();
        let (result, run) = self.run_selected([&inputs, &buffers], &scalars, party.as_ref())?;
        // A run that cannot fault is as sound as its inputs, so a bad index spares a new model.
        let run = if may_fault || result.is_err() { run } else { inherited };
        for (tensor, stored) in outputs.iter().zip(stored) {
            tensor.0.set_stored(Stored { run, ..stored });
        }
        writes.iter().for_each(|write| write.commit(run));
        result
    }

    /// How the launch of the selected plan went, and the run's number. After an outer error, no
    /// buffer has changed.
    fn run_selected(
        &mut self,
        [inputs, outputs]: [&[Buffer]; 2],
        scalars: &[[u8; SCALAR_SLOT_BYTES]],
        party: Option<&Party>,
    ) -> Result<(Result<()>, u64)> {
        if let Some(party) = party {
            self.compare_plans(party)?;
        }
        let (arenas, host) = self.scratch_for_plan()?;
        let run = self.health.next_run();
        let of_run = party.and_then(|party| RunPeers::of(party, run));
        let peers = of_run.as_ref().map(|peers| peers as _);
        let bindings =
            Bindings { inputs, outputs, arenas: &arenas, host: host.as_ref(), scalars, peers };
        let result = self.launch(&bindings).map_err(|error| {
            let of_ranks = of_run.as_ref().and_then(|peers| peers.failure.take());
            of_ranks.unwrap_or_else(|| self.error(error))
        });
        match &result {
            Err(error) if error.kind() == ErrorKind::OutOfMemory => return Err(error.clone()),
            Err(error) => self.health.launch_failed(run, error.clone()),
            Ok(()) => {}
        }
        Ok((result, run))
    }

    /// The buffers of `inputs`, and the latest run that any depends on. `graph` learns where they lie.
    fn bind_all(&mut self, graph: &mut Graph, inputs: &[Binding]) -> Result<(Vec<Buffer>, u64)> {
        let inputs: Vec<Stored> = inputs.iter().map(|b| self.bind(b)).collect::<Result<_>>()?;
        let inherited = inputs.iter().map(|input| input.run).max().unwrap_or(0);
        let buffers = Vec::from_iter(inputs.into_iter().map(|input| input.buffer));
        graph.economy = self.economy;
        self.hosted.mark(graph, &buffers);
        Ok((buffers, inherited))
    }

    fn bind(&mut self, binding: &Binding) -> Result<Stored> {
        match binding {
            Binding::Overwritten(buffer) => {
                Ok(Stored { buffer: buffer.clone(), run: 0, is_variable: true })
            }
            Binding::Tensor(tensor) => self.stored(tensor),
        }
    }

    /// The device memory of a tensor that has data, if it can be trusted.
    fn stored(&mut self, tensor: &Tensor) -> Result<Stored> {
        let data = tensor.0.state().data.clone();
        match data {
            Some(Data::Stored(stored)) => self.health.check(stored.run).map(|()| stored),
            Some(Data::Host(bytes)) => {
                let buffer = self.allocate(bytes.len())?;
                self.upload(&buffer, &bytes)?;
                let stored = Stored { buffer, run: 0, is_variable: false };
                tensor.0.set_stored(stored.clone());
                Ok(stored)
            }
            _ => unreachable!("only evaluated tensors are bound"),
        }
    }

    fn home_for(&mut self, output: &Tensor) -> Result<Stored> {
        let data = output.0.state().data.clone();
        Ok(match data {
            Some(Data::Reserved(buffer)) => Stored { buffer, run: 0, is_variable: true },
            _ => Stored { buffer: self.allocate(output.0.bytes())?, run: 0, is_variable: false },
        })
    }

    pub fn upload(&mut self, buffer: &Buffer, bytes: &[u8]) -> Result<()> {
        self.upload_at(buffer, 0, bytes)
    }

    pub fn upload_at(&mut self, buffer: &Buffer, offset: usize, bytes: &[u8]) -> Result<()> {
        let queued = self.copy("upload", bytes.len(), |it| it.upload(buffer, offset, bytes));
        queued.map_err(|error| self.error(error))
    }

    /// Queues a copy of an evaluated tensor to the host.
    pub fn download(&mut self, tensor: &Tensor) -> Result<Box<dyn Download>> {
        self.health.take_reports();
        let stored = self.stored(tensor)?;
        let bytes = tensor.0.bytes();
        let queued = self.copy("read", bytes, |backend| backend.download(&stored.buffer, bytes));
        queued.map_err(|error| self.error(error))
    }

    /// Takes note of what a download that was queued at `mark` found.
    pub fn settle(&mut self, mark: Mark, fault: Option<IndexFault>) -> Result<()> {
        self.health.check_transfers(mark)?;
        let Some(IndexFault { index, limit }) = fault else {
            self.health.was_clean_at(mark);
            return Ok(());
        };
        let message =
            format!("the index or label {index} is out of range: it must be in 0..{limit}");
        let error = Error::new(ErrorKind::IndexOutOfRange, message);
        if self.health.had_fault_at(mark, error.clone()) {
            self.backend.clear_fault().map_err(|error| self.error(error))?;
        }
        Err(error)
    }

    pub fn error(&self, error: ir::Error) -> Error {
        Error::from_backend(&self.backend.info().id, error)
    }
}
