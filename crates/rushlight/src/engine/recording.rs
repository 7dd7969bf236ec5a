//! A captured step that runs again without being recorded.

use std::any::Any;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use rushlight_ir::Graph;
use rushlight_ir::backend::Buffer;
use rushlight_ir::plan::SCALAR_SLOT_BYTES;

use super::Engine;
use super::capture::{Binding, Capture};
use super::node::Stored;
use super::party::Party;
use crate::variable::PendingWrite;
use crate::{DType, Device, Result, Tensor, Variable};

/// It holds no tensor, since a held value of a variable would be copied out by each later write.
pub(crate) struct Recording {
    graph: Graph,
    /// Its number in the cache of plans.
    plan: Option<u64>,
    inputs: Vec<Source>,
    scalars: Vec<[u8; SCALAR_SLOT_BYTES]>,
    written: Vec<Variable>,
    party: Option<Party>,
    /// How often the device's variables had moved when it was recorded.
    moves: usize,
    /// The result's place among the outputs, its shape and its type.
    result: (usize, Vec<usize>, DType),
}

enum Source {
    Given,
    Constant(Buffer),
    /// Weak, so that the memory goes with the variable.
    Variable(Weak<dyn Any + Send + Sync>),
}

impl Recording {
    /// The buffer of each input but the given one, unless a variable may have moved.
    pub fn buffers(&self, device: &Device) -> Option<Vec<Option<Buffer>>> {
        let buffer = |source: &Source| match source {
            Source::Given => Some(None),
            Source::Constant(buffer) => Some(Some(buffer.clone())),
            Source::Variable(buffer) => buffer.upgrade().map(Some),
        };
        if self.moves != device.shared().moves.load(Relaxed) {
            return None;
        }
        self.inputs.iter().map(buffer).collect()
    }

    /// Whether nobody would notice the values that it overwrites going.
    pub fn may_overwrite(&self) -> bool {
        self.written.iter().all(Variable::is_unseen)
    }
}

impl Engine {
    /// Captures the work behind `result`, which must be unevaluated, and abandons its writes.
    pub fn record(
        &mut self,
        given: &Tensor,
        result: &Tensor,
        writes: &[PendingWrite],
    ) -> Result<Recording> {
        let captured = self.capture(&[result], writes);
        writes.iter().for_each(PendingWrite::abandon);
        let Capture { mut graph, inputs, scalars, outputs, party } = captured?;
        self.bind_all(&mut graph, &inputs)?;
        let source = |binding: &Binding| {
            if matches!(binding, Binding::Tensor(tensor) if Arc::ptr_eq(&tensor.0, &given.0)) {
                return Ok(Source::Given);
            }
            let Stored { buffer, is_variable, .. } = self.bind(binding)?;
            Ok(if is_variable {
                Source::Variable(Arc::downgrade(&buffer))
            } else {
                Source::Constant(buffer)
            })
        };
        let inputs = inputs.iter().map(source).collect::<Result<_>>()?;
        let place = outputs.iter().position(|output| Arc::ptr_eq(&output.0, &result.0));
        let result = (place.expect("a root is an output"), result.shape().into(), result.dtype());
        let written = writes.iter().map(|it| it.variable.clone()).collect();
        let moves = given.device().shared().moves.load(Relaxed);
        Ok(Recording { graph, plan: None, inputs, scalars, written, party, moves, result })
    }

    /// `buffers` are those of the recording.
    pub fn replay(
        &mut self,
        recording: &mut Recording,
        buffers: Vec<Option<Buffer>>,
        given: &Tensor,
    ) -> Result<Tensor> {
        let Recording {
            graph, plan, scalars, written, party, result: (place, shape, dtype), ..
        } = recording;
        for variable in &*written {
            self.stored(&variable.tensor())?;
        }
        let own = self.stored(given)?.buffer;
        let inputs =
            Vec::from_iter(buffers.into_iter().map(|it| it.unwrap_or_else(|| own.clone())));
        let outputs = graph.outputs.iter().map(|&id| &graph.nodes[id]);
        let outputs = outputs.map(|node| self.allocate(node.numel() * node.dtype.size()));
        let outputs: Vec<Buffer> = outputs.collect::<Result<_>>()?;
        if !plan.is_some_and(|number| self.plans.select_again(number)) {
            self.select(graph.clone()).map_err(|error| self.error(error))?;
            *plan = Some(self.plans.selected_entry().0);
        }
        let (launched, run) = self.run_selected([&inputs, &outputs], scalars, party.as_ref())?;
        written.iter().for_each(|variable| variable.was_overwritten(run));
        let stored = Stored { buffer: outputs[*place].clone(), run, is_variable: false };
        launched.map(|()| Tensor::of_stored(stored, shape, *dtype, given.device()))
    }
}
