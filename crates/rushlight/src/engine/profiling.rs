//! The places at which the engine tells a profiler what it does. With none, each costs a branch.

use rushlight_ir::backend::Bindings;
use rushlight_ir::streams::host_nanos;
use rushlight_ir::{self as ir, Graph};

use super::Engine;
use crate::profile::{HostWork, Recorder, Run};

impl Engine {
    fn recorder(&mut self) -> Option<&mut Recorder> {
        self.recorder.as_mut().filter(|recorder| !recorder.is_full())
    }

    /// The time, for [`Engine::note`], if a profiler wants it.
    pub fn clock(&mut self) -> Option<u64> {
        if self.recorder().is_some() { host_nanos() } else { None }
    }

    /// Notes that this thread has been at `work` since `began`.
    pub fn note(&mut self, work: HostWork, began: Option<u64>) {
        if let Some(recorder) = self.recorder() {
            recorder.host(work, began);
        }
    }

    pub(super) fn select(&mut self, graph: Graph) -> ir::Result<()> {
        let (began, misses) = (host_nanos(), self.plans.misses);
        self.plans.select(graph, self.backend.as_ref())?;
        if self.plans.misses > misses {
            self.compile_nanos += began.zip(host_nanos()).map_or(0, |(start, end)| end - start);
            self.note(HostWork::Compile, began);
        }
        Ok(())
    }

    /// Runs the selected plan.
    pub(super) fn launch(&mut self, bindings: &Bindings<'_>) -> ir::Result<()> {
        let Some(recorder) = self.recorder.as_mut().filter(|recorder| !recorder.is_full()) else {
            return self.plans.selected().run(bindings);
        };
        let submitted = host_nanos();
        let spans = self.plans.selected().run_timed(bindings)?;
        let (key, graph, program) = self.plans.selected_entry();
        let outside_arenas = self.backend.memory().live.saturating_sub(self.scratch.device_bytes());
        let run = Run { key, graph, program, inputs: bindings.inputs, outside_arenas };
        recorder.run(self.lane.as_deref(), submitted, &run, spans);
        Ok(())
    }

    /// Lets `queue` queue a copy between the host and the device.
    pub(super) fn copy<T>(
        &mut self,
        name: &str,
        bytes: usize,
        queue: impl FnOnce(&dyn ir::Backend) -> ir::Result<T>,
    ) -> ir::Result<T> {
        let backend = self.backend.as_ref();
        let Some(recorder) = self.recorder.as_mut().filter(|recorder| !recorder.is_full()) else {
            return queue(backend);
        };
        let (submitted, start) = (host_nanos(), backend.mark(true)?);
        let queued = queue(backend)?;
        recorder.copy(self.lane.as_deref(), submitted, name, bytes, [start, backend.mark(true)?]);
        Ok(queued)
    }
}
