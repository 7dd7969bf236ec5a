//! A plan that is ready to run: where its regions lie in each run, and its graphs.

use std::ops::Range;
use std::sync::Arc;

use rushlight_ir::backend::{Bindings, Buffer, Program};
use rushlight_ir::graph::Write;
use rushlight_ir::plan::{Action, BUFFER_ALIGNMENT, Place, Region, SCALAR_SLOT_BYTES};
use rushlight_ir::streams::{Marker, Span};
use rushlight_ir::{Error, Plan, Result};

use crate::device::Shared;
use crate::driver::{Address, Stream};
use crate::lanes;
use crate::launch::{self, Launch};
use crate::memory::Allocation;
use crate::ordering::{Access, Point, in_order};
use crate::replay::Replays;
use crate::threads::lock;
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

/// A point in a run at which an input is finished, and other streams may take it.
struct Release {
    input: usize,
    /// How many steps come before it.
    steps: usize,
    /// The graphs of the steps since the release before.
    replays: Replays,
}

/// Where the regions of one run lie.
struct Addresses {
    /// Each slot's, which are all that a graph depends on.
    used: Vec<Address>,
    own: Address,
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
        };
        start + offset as u64
    }
}

pub(crate) struct CudaProgram {
    plan: Plan,
    launches: Vec<Launch>,
    /// The inputs, the outputs, the arenas, and any scratch memory on the host.
    slots: Vec<Slot>,
    /// The scalar slots, then the staged buffers. Every run writes it, so no two overlap.
    own: Allocation,
    releases: Vec<Release>,
    /// The graphs of the steps after the last release.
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
        let on_host = Some(&plan.host_bytes).filter(|&&bytes| bytes > 0);
        let arenas = plan.arenas.iter().chain(on_host).map(|&bytes| (bytes, false));
        let mut end = (plan.scalars.max(1) * SCALAR_SLOT_BYTES).next_multiple_of(BUFFER_ALIGNMENT);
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
        let (releases, replays) = (Vec::new(), Replays::new());
        Ok(CudaProgram {
            plan,
            launches,
            slots,
            own,
            releases,
            replays,
            has_run: false,
            is_tuned: false,
            shared,
            transfers,
        })
    }

    /// Lets other streams take each of these variables as soon as a run is done with it.
    pub fn releases_early(&mut self, inputs: &[usize]) {
        let release = |(input, steps)| Release { input, steps, replays: Replays::new() };
        self.releases = self.plan.finishing_order(inputs).into_iter().map(release).collect();
    }

    /// Lets other streams read the inputs that are not among `writes` during a run.
    pub fn writes_only(&mut self, writes: &[Write]) {
        self.slots[..self.plan.inputs.len()].iter_mut().for_each(|slot| slot.access = Access::Read);
        writes.iter().for_each(|write| self.slots[write.input].access = Access::Write);
    }

    /// Each slot's buffer, and what a run does with it.
    fn uses<'a>(&self, bindings: &Bindings<'a>) -> Result<Vec<(&'a Allocation, Access)>> {
        let (plan, Bindings { inputs, outputs, arenas, host, scalars }) = (&self.plan, *bindings);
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
        let Some((arena, &bytes)) = arenas.first().zip(self.plan.arenas.first()) else {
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
            first_output: self.plan.inputs.len(),
            first_arena: self.plan.inputs.len() + self.plan.outputs.len(),
        }
    }

    /// With `marks`, launches the steps one by one, with a timed marker before each and after the last.
    fn queue(
        &mut self,
        bindings: &Bindings<'_>,
        mut marks: Option<&mut Vec<Arc<dyn Marker>>>,
    ) -> Result<()> {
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
        let &Addresses { ref used, own, first_output, first_arena } = &addresses;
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
        let mut run_steps = |steps: Range<usize>, replays: &mut Replays| match &mut marks {
            _ if steps.is_empty() => Ok(()),
            Some(marks) => {
                if marks.is_empty() {
                    marks.push(Point::record(stream, true)?);
                }
                for number in steps {
                    launch(number, stream)?;
                    marks.push(Point::record(stream, true)?);
                }
                Ok(())
            }
            None => {
                let in_turn = |stream: &Stream| steps.clone().try_for_each(|it| launch(it, stream));
                let in_lanes = |stream: &Stream| {
                    let turns = plan.turns(&plan.steps[steps.clone()]);
                    lanes::queue(&turns, stream, |it, stream| launch(steps.start + it, stream))
                };
                replays.run(used, stream, in_turn, in_lanes)
            }
        };
        let mut released = Vec::new();
        // SAFETY: every range lies in a live buffer that is freed after this use.
        let queue_run = || unsafe {
            self.transfers.upload(own, scalars, stream)?;
            for index in (0..first_output).filter(staged) {
                stream.copy(bound[index], used[index], slots[index].bytes)?;
            }
            let mut done = 0;
            for Release { input, steps, replays } in &mut self.releases {
                run_steps(std::mem::replace(&mut done, *steps)..*steps, replays)?;
                released.push((*input, Point::record(stream, false)?));
            }
            run_steps(done..plan.steps.len(), &mut self.replays)?;
            (first_output..first_arena)
                .filter(staged)
                .try_for_each(|index| stream.copy(used[index], bound[index], slots[index].bytes))
        };
        in_order(stream, &uses, queue_run)?;
        for (input, point) in released {
            lock(&uses[input].0.uses).add(Access::Write, &point);
        }
        Ok(())
    }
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
        // Other streams wait for points within a run that has releases, and each part has its own graph.
        if self.releases.is_empty() && !plan.steps.is_empty() {
            self.replays.capture_ahead(&addresses.used, context, |stream| {
                let resolve = |place| addresses.of(place);
                // SAFETY: nothing runs now, and the graph is launched only by a run with these addresses.
                lanes::queue(&plan.turns(&plan.steps), stream, |step, stream| unsafe {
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
        let mut marks = Vec::new();
        self.queue(bindings, Some(&mut marks))?;
        Ok(marks.windows(2).map(|pair| [pair[0].clone(), pair[1].clone()]).collect())
    }

    fn detail(&self, step: usize) -> Option<String> {
        match (&self.plan.steps[step].action, &self.launches[step]) {
            (
                Action::Kernel { .. } | Action::Twins { .. } | Action::FusedMatmul(_),
                Launch::Kernels(functions),
            ) => Some(functions[0].to_string()),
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
