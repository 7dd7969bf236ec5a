//! A plan that is ready to run: where its regions lie in each run, and its graphs.

use std::sync::Arc;

use rushlight_ir::backend::{Bindings, Buffer, Program};
use rushlight_ir::graph::Write;
use rushlight_ir::lanes::Turn;
use rushlight_ir::plan::{Action, BUFFER_ALIGNMENT, Place, Region, SCALAR_SLOT_BYTES};
use rushlight_ir::streams::{Marker, Span};
use rushlight_ir::{Error, Plan, Result};

use crate::collectives::Collectives;
use crate::driver::{Address, Event, Stream};
use crate::lanes;
use crate::launch::{self, Launch};
use crate::memory::{Allocation, in_order};
use crate::ordering::{Access, Point};
use crate::replay::Replays;
use crate::shared::Shared;
use crate::transfer::Transfers;

/// The largest buffer that is staged: copying it takes about as long as launching a kernel.
pub(crate) const STAGED_BUFFER_BYTES: usize = 4 << 20;
/// The most memory that one program keeps for staging.
const STAGING_BYTES: usize = 16 << 20;

/// An input, output or arena.
struct Slot {
    bytes: usize,
    access: Access,
    /// Where it lies in the program's own memory, if it is staged. A batch or a loss has a new
    /// address in each run, and a graph needs the same ones every time.
    staged_at: Option<usize>,
}

/// Where the regions of one run lie.
struct Addresses {
    /// Each slot's, which are all that a graph depends on.
    used: Vec<Address>,
    own: Address,
    guesses: Address,
    first_output: usize,
    first_arena: usize,
}

impl Addresses {
    fn of(&self, Place { region, offset }: Place) -> Address {
        let start = match region {
            Region::Input(index) => self.used[index],
            Region::Output(index) => self.used[self.first_output + index],
            Region::Arena(index) => self.used[self.first_arena + index],
            Region::Host => self.used[self.used.len() - 1],
            Region::Scalars => self.own,
            Region::Guesses => self.guesses,
        };
        start + offset as u64
    }
}

pub(crate) struct CudaProgram {
    plan: Plan,
    launches: Vec<Launch>,
    /// The inputs, the outputs, the arenas, and any scratch memory on the host.
    slots: Vec<Slot>,
    /// The scalar slots, the guesses, then the staged buffers. Every run writes it, so no two overlap.
    own: Allocation,
    /// Those of a plan with collectives, which no graph can hold.
    turns_among_ranks: Option<Vec<Turn>>,
    pub replays: Replays,
    has_run: bool,
    is_tuned: bool,
    shared: &'static Shared,
    transfers: Arc<Transfers>,
}

impl CudaProgram {
    pub fn new(
        plan: Plan,
        launches: Vec<Launch>,
        shared: &'static Shared,
        transfers: Arc<Transfers>,
    ) -> Result<CudaProgram> {
        let inputs = plan.inputs.iter().map(|input| (input.bytes, !input.is_variable));
        let outputs = plan.outputs.iter().map(|&bytes| (bytes, true));
        let on_host = (plan.host_bytes > 0).then_some(&plan.host_bytes);
        let arenas = plan.arenas.iter().chain(on_host).map(|&bytes| (bytes, false));
        let mut end = (scalar_bytes(&plan) + plan.guess_bytes).next_multiple_of(BUFFER_ALIGNMENT);
        let slot = |(bytes, moves): (usize, bool)| {
            let staged = moves && bytes <= STAGED_BUFFER_BYTES && end + bytes <= STAGING_BYTES;
            let staged_at = staged.then_some(end);
            if staged {
                end += bytes.next_multiple_of(BUFFER_ALIGNMENT);
            }
            Slot { bytes, access: Access::Write, staged_at }
        };
        let slots = inputs.chain(outputs).chain(arenas).map(slot).collect();
        let own = transfers.queue.allocate(end)?;
        let turns_among_ranks =
            if plan.collectives().next().is_some() { Some(plan.turns()) } else { None };
        Ok(CudaProgram {
            plan,
            launches,
            slots,
            own,
            turns_among_ranks,
            replays: Replays::new(),
            has_run: false,
            is_tuned: false,
            shared,
            transfers,
        })
    }

    /// Lets other streams read the inputs that are not among `writes` during a run.
    pub fn writes_only(&mut self, writes: &[Write]) {
        for slot in &mut self.slots[..self.plan.inputs.len()] {
            slot.access = Access::Read;
        }
        for write in writes {
            self.slots[write.input].access = Access::Write;
        }
    }

    /// Each slot's buffer, and what a run does with it.
    fn uses<'a>(&self, bindings: &Bindings<'a>) -> Result<Vec<(&'a Allocation, Access)>> {
        let (plan, Bindings { inputs, outputs, arenas, host, scalars, .. }) =
            (&self.plan, *bindings);
        let wanted = [plan.inputs.len(), plan.outputs.len(), plan.arenas.len(), plan.scalars];
        if [inputs.len(), outputs.len(), arenas.len(), scalars.len()] != wanted
            || host.is_some() != (plan.host_bytes > 0)
        {
            return Err(Error::Failed("a run was not given the buffers of its plan".into()));
        }
        let used = |(buffer, slot): (&'a Buffer, &Slot)| {
            Ok((Allocation::of(buffer, slot.bytes, &self.transfers.queue)?, slot.access))
        };
        inputs.iter().chain(outputs).chain(arenas).chain(host).zip(&self.slots).map(used).collect()
    }

    /// Between runs, an arena holds nothing.
    fn tune(&mut self, arenas: &[Buffer]) -> Result<()> {
        let (Some(arena), Some(&bytes)) = (arenas.first(), self.plan.arenas.first()) else {
            return Ok(());
        };
        if std::mem::replace(&mut self.is_tuned, true) {
            return Ok(());
        }
        let stream = &self.transfers.queue.stream();
        stream.context.bind()?;
        let arena = Allocation::of(arena, bytes, &self.transfers.queue)?;
        in_order(stream, &[(arena, Access::Write)], || {
            let memory = arena.address..arena.address + bytes as u64;
            launch::tune(&mut self.launches, memory, self.shared, stream);
            Ok(())
        })
        .map(drop)
    }

    /// Where a run finds its regions, given where each slot's buffer lies.
    fn addresses(&self, bound: &[Address]) -> Addresses {
        let own = self.own.address;
        let used = |(slot, &bound): (&Slot, _)| slot.staged_at.map_or(bound, |at| own + at as u64);
        Addresses {
            used: self.slots.iter().zip(bound).map(used).collect(),
            own,
            guesses: own + scalar_bytes(&self.plan) as u64,
            first_output: self.plan.inputs.len(),
            first_arena: self.plan.inputs.len() + self.plan.outputs.len(),
        }
    }

    /// With `spans`, launches the steps one by one, between timed markers.
    fn queue(&mut self, bindings: &Bindings<'_>, mut spans: Option<&mut Vec<Span>>) -> Result<()> {
        let stream = &self.transfers.queue.stream();
        stream.context.bind()?;
        let mut uses = self.uses(bindings)?;
        // Only a plan that comes back repays tuning.
        if std::mem::replace(&mut self.has_run, true) {
            self.tune(bindings.arenas)?;
        }
        let bound: Vec<Address> = uses.iter().map(|(buffer, _)| buffer.address).collect();
        uses.extend([(&self.own, Access::Write), (&self.transfers.fault, Access::Read)]);
        let addresses = self.addresses(&bound);
        let &Addresses { ref used, own, first_output, first_arena, .. } = &addresses;
        let (plan, slots, resolve) = (&self.plan, &self.slots, |place| addresses.of(place));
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
        let mut run_steps = || match (&self.turns_among_ranks, &mut spans) {
            _ if plan.steps.is_empty() => Ok(()),
            (Some(turns), spans) => {
                let collectives = Collectives::new(bindings.peers()?, &self.transfers);
                let launch = |step: usize, lane: &Stream| match plan.steps[step].action.collective()
                {
                    // SAFETY: both places lie within the plan's buffers, which outlast the run.
                    Some((op, places)) => unsafe { collectives.queue(op, places.map(resolve)) },
                    None => launch(step, lane),
                };
                lanes::queue(turns, [stream, &collectives.stream], |step, lane| {
                    let Some(spans) = spans else { return launch(step, lane) };
                    let start = timed_point(lane, stream)?;
                    launch(step, lane)?;
                    spans.push([start, timed_point(lane, stream)?]);
                    Ok(())
                })
            }
            (None, Some(spans)) => {
                let mut start = timed_point(stream, stream)?;
                for step in 0..plan.steps.len() {
                    launch(step, stream)?;
                    let end = timed_point(stream, stream)?;
                    spans.push([std::mem::replace(&mut start, end.clone()), end]);
                }
                Ok(())
            }
            (None, None) => {
                let in_turn =
                    |stream: &Stream| (0..plan.steps.len()).try_for_each(|it| launch(it, stream));
                let in_lanes = |stream: &Stream| lanes::queue(&plan.turns(), [stream; 2], launch);
                self.replays.run(used, stream, in_turn, in_lanes)
            }
        };
        // SAFETY: every range lies in a live buffer that is freed after this use.
        let queue_run = || unsafe {
            self.transfers.upload(own, scalars, stream)?;
            for index in (0..first_output).filter(staged) {
                stream.copy(bound[index], used[index], slots[index].bytes)?;
            }
            run_steps()?;
            (first_output..first_arena)
                .filter(staged)
                .try_for_each(|index| stream.copy(used[index], bound[index], slots[index].bytes))
        };
        in_order(stream, &uses, queue_run).map(drop)
    }
}

fn scalar_bytes(plan: &Plan) -> usize {
    plan.scalars.max(1) * SCALAR_SLOT_BYTES
}

/// The end of the work on one `lane` of a run on `main`.
fn timed_point(lane: &Stream, main: &Arc<Stream>) -> Result<Arc<dyn Marker>> {
    let event = Event::timed(main.context)?;
    event.record(lane)?;
    Ok(Arc::new(Point { stream: main.clone(), event }))
}

impl Program for CudaProgram {
    fn plan(&self) -> &Plan {
        &self.plan
    }

    fn run(&mut self, bindings: &Bindings<'_>) -> Result<()> {
        self.queue(bindings, None)
    }

    fn warm_up(&mut self, bindings: &Bindings<'_>) -> Result<()> {
        self.tune(bindings.arenas)?;
        let bound = Vec::from_iter(self.uses(bindings)?.iter().map(|(buffer, _)| buffer.address));
        let addresses = self.addresses(&bound);
        let (plan, fault) = (&self.plan, self.transfers.fault.address);
        let context = self.transfers.queue.stream().context;
        context.bind()?;
        if self.turns_among_ranks.is_none() && !plan.steps.is_empty() {
            self.replays.capture_ahead(&addresses.used, context, |stream| {
                let resolve = |place| addresses.of(place);
                // SAFETY: nothing runs now, and the graph is launched only by a run with these addresses.
                lanes::queue(&plan.turns(), [stream; 2], |step, stream| unsafe {
                    self.launches[step].queue(&plan.steps[step], &resolve, fault, stream)
                })
            });
        }
        Ok(())
    }

    fn forgo_tuning(&mut self) {
        self.is_tuned = true;
    }

    fn run_timed(&mut self, bindings: &Bindings<'_>) -> Result<Vec<Span>> {
        let mut spans = Vec::new();
        self.queue(bindings, Some(&mut spans)).map(|()| spans)
    }

    fn detail(&self, step: usize) -> Option<String> {
        match (&self.plan.steps[step].action, &self.launches[step]) {
            (
                Action::Kernel { .. } | Action::Twins { .. } | Action::FusedMatmul(_),
                Launch::Kernels(functions),
            ) => Some(functions[0].to_string()),
            (Action::FusedLoss(_), Launch::Kernels(functions)) => Some(functions[1].to_string()),
            (_, Launch::FewRows(function, _)) => Some(function.to_string()),
            (Action::Matmul(_), Launch::Kernels(_)) => Some("without cuBLASLt".into()),
            _ => None,
        }
    }
}

impl Drop for CudaProgram {
    fn drop(&mut self) {
        // Queued runs still need the kernels that only this program may hold.
        self.transfers.queue.context().release(|| self.own.wait_until_unused());
    }
}
