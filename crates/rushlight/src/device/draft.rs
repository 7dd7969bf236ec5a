//! Learning what a step would need before its model has any memory.

use std::fmt;

use rushlight_ir::{self as ir, Graph, Plan};

use super::{Device, Shared};
use crate::engine::Ahead;
use crate::variable::PendingWrite;
use crate::{Error, Result, StepOutput};

/// A step that was recorded, and neither compiled nor run.
pub struct Draft(Graph);

/// A [`Draft`] with a device's plan for it.
pub struct PlannedStep {
    graph: Graph,
    /// Or the size of its arena, if the device plans none that large.
    plan: Result<Plan, usize>,
}

impl PlannedStep {
    /// The scratch memory that it needs on the device, which all steps share.
    pub fn scratch_bytes(&self) -> u64 {
        self.plan.as_ref().map_or_else(|&bytes| bytes, |plan| plan.arenas.iter().sum()) as u64
    }

    /// The same on the host.
    pub fn host_bytes(&self) -> u64 {
        self.plan.as_ref().map_or(0, |plan| plan.host_bytes as u64)
    }

    /// The bytes that this rank sends to other ranks, and receives, if they form a ring.
    pub fn traffic_bytes(&self) -> u64 {
        self.plan.iter().flat_map(Plan::collectives).map(|op| op.traffic()).sum()
    }

    /// The size of the tensors that it is given and that it returns, which are no variables.
    pub fn passing_bytes(&self) -> u64 {
        let given = self.graph.inputs.iter().filter(|it| !it.is_variable).map(|it| it.bytes);
        let results = self.graph.outputs.iter().map(|&id| &self.graph.nodes[id]);
        let results = results.map(|node| node.numel() * node.dtype.size());
        given.chain(results).fold(0, usize::saturating_add) as u64
    }
}

impl Device {
    /// A device that passes for this one, but only counts its memory and runs nothing. A model of any
    /// size is built on it in moments, and its steps are [drafted](Self::draft) there.
    ///
    /// ```
    /// use rushlight::prelude::*;
    ///
    /// let device = Device::cpu()?;
    /// let stand_in = device.stand_in();
    /// let layer = Linear::new(100_000, 100_000, &stand_in)?;
    /// let forward = || layer.forward(&Tensor::ones([8, 100_000], DType::F32, &stand_in)).relu().sum();
    /// let step = device.plan(stand_in.draft(forward)?)?;
    /// assert!(stand_in.stats().live_bytes() > 40_000_000_000 && step.scratch_bytes() >= 3_200_000);
    /// # Ok::<(), rushlight::Error>(())
    /// ```
    pub fn stand_in(&self) -> Device {
        let engine = self.engine();
        let mut shared = Shared::new(ir::dry::stand_in(engine.backend.as_ref()), Vec::new());
        shared.is_stand_in = true;
        let stand_in = Device(shared.into());
        stand_in.engine().economy = engine.economy;
        stand_in
    }

    /// Whether it came from [`stand_in`](Self::stand_in), so that its tensors have no values.
    pub fn is_stand_in(&self) -> bool {
        self.0.is_stand_in
    }

    /// Records a step as [`Device::rehearse`] does, and compiles nothing.
    pub fn draft<T: StepOutput>(&self, record: impl FnOnce() -> T) -> Result<Draft> {
        self.pretend(record, |roots| self.engine().draft(roots, &PendingWrite::drain(self)))
            .map(Draft)
    }

    /// Plans a draft of this device or of its stand-in. Several threads may do so at once.
    pub fn plan(&self, Draft(graph): Draft) -> Result<PlannedStep> {
        let backend = self.engine().backend.clone();
        let plan = match backend.plan(&graph) {
            Ok(plan) => Ok(plan),
            Err(ir::Error::OutOfMemory { requested, .. }) => Err(requested),
            Err(error) => return Err(Error::from_backend(self.info().id(), error)),
        };
        Ok(PlannedStep { graph, plan })
    }

    /// Keeps the plans for when equal steps come, in the place of any that it was given before. With
    /// CUDA, their kernels compile in the background meanwhile.
    pub fn compile_ahead(&self, steps: Vec<PlannedStep>) {
        let plans = steps.into_iter().filter_map(|step| Some((step.graph, step.plan.ok()?)));
        let mut engine = self.engine();
        engine.plans.ahead = Ahead::start(plans.collect(), &engine.backend);
    }
}

impl fmt::Debug for Draft {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Draft({} nodes)", self.0.nodes.len())
    }
}

impl fmt::Debug for PlannedStep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PlannedStep({} bytes of scratch)", self.scratch_bytes())
    }
}
