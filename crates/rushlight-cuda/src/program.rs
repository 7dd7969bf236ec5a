//! A plan that is ready to run: where its regions lie in each run, and its graphs.

use std::sync::Arc;

use rushlight_ir::backend::{Bindings, Buffer, Program};
use rushlight_ir::plan::{BUFFER_ALIGNMENT, Place, Region, SCALAR_SLOT_BYTES};
use rushlight_ir::{Error, Plan, Result};

use crate::driver::{Address, Event, Stream};
use crate::launch::Launch;
use crate::memory::Allocation;
use crate::profile::Profile;
use crate::replay::Replays;
use crate::transfer::Transfers;

/// The largest buffer that is staged: copying it takes about as long as launching a kernel.
pub(crate) const STAGED_BUFFER_BYTES: usize = 4 << 20;
/// The most memory that one program keeps for staging.
const STAGING_BYTES: usize = 16 << 20;

/// An input, output or arena.
struct Slot {
    bytes: usize,
    /// Where it lies in the program's own memory, if it is staged. A batch or a loss has a new
    /// address in each run, and a graph needs the same ones every time.
    staged_at: Option<usize>,
}

pub(crate) struct CudaProgram {
    plan: Plan,
    launches: Vec<Launch>,
    /// The inputs, then the outputs, then the arenas.
    slots: Vec<Slot>,
    /// The scalar slots, then the staged buffers.
    own: Allocation,
    pub replays: Replays,
    /// If there is one, it runs the steps instead of a graph.
    profile: Option<Profile>,
    last_run: Event,
    transfers: Arc<Transfers>,
}

impl CudaProgram {
    pub fn new(
        plan: Plan,
        launches: Vec<Launch>,
        transfers: Arc<Transfers>,
    ) -> Result<CudaProgram> {
        let inputs = plan.inputs.iter().map(|input| (input.bytes, !input.is_variable));
        let outputs = plan.outputs.iter().map(|&bytes| (bytes, true));
        let arenas = plan.arenas.iter().map(|&bytes| (bytes, false));
        let mut end = (plan.scalars.max(1) * SCALAR_SLOT_BYTES).next_multiple_of(BUFFER_ALIGNMENT);
        let slot = |(bytes, moves): (usize, bool)| {
            let staged = moves && bytes <= STAGED_BUFFER_BYTES && end + bytes <= STAGING_BYTES;
            let staged_at = staged.then_some(end);
            if staged {
                end += bytes.next_multiple_of(BUFFER_ALIGNMENT);
            }
            Slot { bytes, staged_at }
        };
        let slots = inputs.chain(outputs).chain(arenas).map(slot).collect();
        let own = transfers.queue.allocate(end)?;
        let context = transfers.queue.context();
        let last_run = Event::sleeping(context)?;
        let profile = Profile::is_wanted().then(|| Profile::new(context, plan.steps.len()));
        let (profile, replays) = (profile.transpose()?, Replays::new());
        Ok(CudaProgram { plan, launches, slots, own, replays, profile, last_run, transfers })
    }

    /// The address of each slot's buffer.
    fn bound_addresses(&self, bindings: &Bindings<'_>) -> Result<Vec<Address>> {
        let (plan, Bindings { inputs, outputs, arenas, scalars }) = (&self.plan, *bindings);
        let wanted = [plan.inputs.len(), plan.outputs.len(), plan.arenas.len(), plan.scalars];
        if [inputs.len(), outputs.len(), arenas.len(), scalars.len()] != wanted {
            return Err(Error::Failed("a run was not given the buffers of its plan".into()));
        }
        let address = |(buffer, slot): (&Buffer, &Slot)| {
            Allocation::address_of(buffer, slot.bytes, &self.transfers.queue)
        };
        inputs.iter().chain(outputs).chain(arenas).zip(&self.slots).map(address).collect()
    }
}

impl Program for CudaProgram {
    fn plan(&self) -> &Plan {
        &self.plan
    }

    fn run(&mut self, bindings: &Bindings<'_>) -> Result<()> {
        let stream = &self.transfers.queue.stream;
        stream.context.bind()?;
        let bound = self.bound_addresses(bindings)?;
        let (plan, own, slots) = (&self.plan, self.own.address, &self.slots);
        let used_address = |(slot, &bound): (&Slot, _)| match slot.staged_at {
            Some(offset) => own + offset as u64,
            None => bound,
        };
        let used: Vec<Address> = slots.iter().zip(&bound).map(used_address).collect();
        let (first_output, first_arena) = (plan.inputs.len(), slots.len() - plan.arenas.len());
        let resolve = |Place { region, offset }| {
            let start = match region {
                Region::Input(index) => used[index],
                Region::Output(index) => used[first_output + index],
                Region::Arena(index) => used[first_arena + index],
                Region::Scalars => own,
            };
            start + offset as u64
        };
        let staged = |index: &usize| slots[*index].staged_at.is_some();
        // Even a run with no scalars takes its turn in the ring, which bounds the queue.
        let scalars = match bindings.scalars {
            [] => &[0; SCALAR_SLOT_BYTES],
            scalars => scalars.as_flattened(),
        };
        let fault = self.transfers.fault.address;
        let launch = |number: usize, stream: &Stream| {
            let step = &plan.steps[number];
            // SAFETY: a plan stays within its buffers, whose sizes were checked above.
            unsafe { self.launches[number].queue(step, &resolve, fault, stream) }
                .map_err(|error| Error::Failed(format!("{error}, in the work of {}", step.source)))
        };
        let launch_all =
            |stream: &Stream| (0..plan.steps.len()).try_for_each(|number| launch(number, stream));
        // SAFETY: every range lies in a live buffer that is freed in the stream's order.
        let mut queue_run = || unsafe {
            self.transfers.upload(own, scalars)?;
            for index in (0..first_output).filter(staged) {
                stream.copy(bound[index], used[index], slots[index].bytes)?;
            }
            if let Some(profile) = &mut self.profile {
                profile.run(stream, |number| launch(number, stream))?;
                if let Some(report) = profile.report(plan, &self.launches) {
                    eprint!("{report}");
                }
            } else if !plan.steps.is_empty() {
                self.replays.run(&used, stream, launch_all)?;
            }
            (first_output..first_arena)
                .filter(staged)
                .try_for_each(|index| stream.copy(used[index], bound[index], slots[index].bytes))
        };
        let queued = queue_run();
        queued.and(self.last_run.record(stream))
    }
}

impl Drop for CudaProgram {
    fn drop(&mut self) {
        // Queued runs still need the kernels that only this program may hold.
        self.transfers.queue.context().release(|| self.last_run.wait());
    }
}
